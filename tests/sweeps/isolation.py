"""Runs checks in child processes, so that a crash in generated code is one failure and not the end of a sweep."""

import multiprocessing
from multiprocessing.connection import wait

BATCH = 500
"""How many checks one process runs, which bounds the machine code that it piles up."""


def _work(check, items, pipe):
    for item in items:
        pipe.send(check(item))


def outcomes(check, items, jobs=1, patience=600):
    """Yields `(item, check(item))`, or `(item, "crash: ...")` if the process died or took `patience` seconds."""
    context = multiprocessing.get_context("fork")
    items = list(items)
    size = max(1, min(BATCH, -(-len(items) // jobs)))
    batches = [items[start : start + size] for start in range(0, len(items), size)]
    running = {}
    try:
        while batches or running:
            while batches and len(running) < jobs:
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(check, batches[0], sender), daemon=True)
                process.start()
                sender.close()
                running[receiver] = process, batches.pop(0)
            ready = wait(list(running), patience)
            for process, _ in () if ready else running.values():
                process.kill()
            for receiver in ready:
                process, batch = running[receiver]
                try:
                    outcome = receiver.recv()
                    yield batch.pop(0), outcome
                except EOFError:
                    process.join()
                    del running[receiver]
                    if batch:
                        yield batch[0], f"crash: the process ended with status {process.exitcode}"
                    batches[:0] = [batch[1:]] if batch[1:] else []
    finally:
        for process, _ in running.values():
            process.kill()
