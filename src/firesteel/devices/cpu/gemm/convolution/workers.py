"""Shares tasks among workers that keep their working memory, and what they have packed in it, from task to task."""

from collections.abc import Iterator
from contextlib import contextmanager

from firesteel.devices.cpu.builder import Builder
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.native import LINE, STATUS, at
from firesteel.devices.cpu.values import I64, PTR, Index, IRValue

WORKER = "worker"
PARAMETERS = [PTR, PTR, I64, I64, I64]
"""Of a worker: the routine's slots, the queues, and the numbers of tasks, of workers and of this worker."""

_MOST_WORKERS = 256
_MOST_HELPED = 4


def repaid_by(work: IRValue) -> IRValue:
    """How many workers to use for so many multiply-adds."""
    return work.builder.min(native.threads_for(work.builder, work), _MOST_WORKERS)


def count(builder: Builder) -> IRValue:
    """In a worker, how many there are."""
    return builder.arguments[3]


def run(builder: Builder, slots: IRValue, tasks: IRValue, workers: IRValue) -> IRValue:
    """Calls the module's `WORKER` on that many threads. Returns an error code."""
    queues, status = builder.allocate(I64, _MOST_WORKERS * LINE // 8), native.write(builder, (0,))
    with builder.loop(0, workers) as worker:
        builder.store(tasks * worker // workers, at(queues, LINE, worker))
    with builder.when(workers.eq(1) & (tasks > 0)):
        builder.store(builder.call(WORKER, STATUS, slots, queues, tasks, 1, 0).to(I64), status)
    with (
        builder.when((workers > 1) & (tasks > 0)),
        builder.parallel(workers) as numbers,
        builder.loop(*numbers) as worker,
    ):
        builder.atomic("or", status, builder.call(WORKER, STATUS, slots, queues, tasks, workers, worker).to(I64))
    return builder.load(I64, status).to(STATUS)


@contextmanager
def each_task(builder: Builder) -> Iterator[IRValue]:
    """In a worker, loops over its own range of tasks in order, and then over what its neighbours have left."""
    _, queues, tasks, workers, own = builder.arguments
    task = builder.variable(0)
    with builder.loop(own, own + builder.min(workers, _MOST_HELPED)) as turn:
        owner = turn % workers
        end = tasks * (owner + 1) // workers

        def take() -> IRValue:
            task.set(builder.atomic("add", at(queues, LINE, owner), builder.value(1)))
            return task.get() < end

        with builder.repeat_while(take):
            yield task.get()


class Held:
    """Which piece of work's data an area of working memory holds."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._piece = builder, builder.variable(-1)

    @contextmanager
    def unless(self, piece: Index) -> Iterator[None]:
        """Runs the block, which fills the area, unless it holds that piece already."""
        with self._builder.when(self._piece.get().ne(piece)):
            self._piece.set(piece)
            yield
