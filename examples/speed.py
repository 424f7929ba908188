"""Times eager and compiled code for the examples beside this file."""

import time

import torch

import firesteel


def compare(eager, compiled, rounds):
    """Calls the two in turns, prints their best times, and returns the last result of each."""
    seconds, results = ([], []), [None, None]
    for _ in range(1 + rounds):
        for side, call in enumerate((eager, compiled)):
            start = time.perf_counter()
            results[side] = call()
            seconds[side].append(time.perf_counter() - start)
    show(min(seconds[0][1:]), min(seconds[1][1:]), first=seconds[1][0])
    return results


def show(eager, compiled, first):
    stats = firesteel.stats()
    print(f"eager {1e3 * eager:.1f} ms, firesteel {1e3 * compiled:.1f} ms: {eager / compiled:.2f}x", end=" ")
    print(f"on {torch.get_num_threads()} threads; the first compiled call took {first:.1f} s")
    print(f"{stats.compilations} compilations, {len(stats.graph_breaks)} graph breaks", end=", ")
    print(f"{stats.uncompiled_calls} uncompiled calls")
