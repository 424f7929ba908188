"""The outer loops of a kernel: cut into tasks, which threads share."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

from firesteel.devices.cpu.builder import Builder
from firesteel.devices.cpu.kernels import plan as planning
from firesteel.devices.cpu.kernels import tiles
from firesteel.devices.cpu.kernels.body import BodyEmitter
from firesteel.devices.cpu.values import IRValue, ceil_div

THREAD_WORK = 2**17
"""The least work, in elements times instructions, that pays for waking another thread."""

_COLD_COPY = 12
"""How much longer than its instructions a copy of varying length takes. It is mostly of a cache that has grown, such as
a decoder's keys, which the weights have pushed out to memory since the last call."""


def _tile_sizes(body: BodyEmitter) -> dict[int, int]:
    """The loops of which one task covers a range."""
    kernel, plan = body.kernel, body.plan
    if plan.vector is None or plan.vector >= len(kernel.outer):
        return {}
    if plan.across is not None and not kernel.inner:
        return {plan.across: tiles.SIDE, plan.vector: tiles.SIDE}
    return {plan.vector: plan.lanes if kernel.inner else 256 if kernel.ordered else 2048}


def emit(body: BodyEmitter) -> None:
    """A task is one index, or one tile, of every outer loop but the ordered ones, which it runs in full."""
    builder, frame, kernel = body.builder, body.frame, body.kernel
    if 0 in kernel.outer:
        return
    sizes = _tile_sizes(body)
    extents = [frame.size(extent) for extent in kernel.outer]
    counts = {loop: ceil_div(extents[loop], sizes.get(loop, 1)) for loop in range(len(extents))}
    shared = [loop for loop, count in counts.items() if loop not in kernel.ordered and count.constant != 1]
    tasks = builder.value(1)
    for loop in shared:
        tasks = tasks * counts[loop]

    iterations, row = frame.product(kernel.outer), frame.product(kernel.inner)
    if body.window is not None:
        row = frame.product(kernel.inner[1:]) * body.window
    work = iterations * (row * planning.weight(kernel, inner=True) + planning.weight(kernel, inner=False))
    if work.constant is None and all(each.op in ("load", "store") for each in kernel.instructions):
        work = work * _COLD_COPY
    with nullcontext() if iterations.constant else builder.when(iterations > 0), ExitStack() as nest:
        begin, end = builder.value(0), tasks
        if shared and (work.constant is None or work.constant >= 2 * THREAD_WORK):
            threads = builder.max(work // THREAD_WORK, 1)
            begin, end = nest.enter_context(builder.parallel(tasks, ceil_div(tasks, threads)))
        if body.plan.streamed and frame.bounds is None:
            body.streaming = builder.value(planning.cache_bytes(builder.thread_count())) < planning.footprint(kernel)
            nest.callback(builder.fence)
        body.hoist()
        indices = dict(zip(shared, nest.enter_context(flat_loop(builder, [counts[n] for n in shared], begin, end))))
        ranges = {}
        for loop in range(len(extents)):
            index = indices.get(loop, builder.value(0))
            if loop in sizes:
                ranges[loop] = index * sizes[loop], builder.min((index + 1) * sizes[loop], extents[loop])
            elif loop not in kernel.ordered:
                nest.enter_context(body.at(loop, index))
        for loop in sorted(kernel.ordered):
            nest.enter_context(body.at(loop, nest.enter_context(builder.loop(0, extents[loop]))))
        if body.plan.across in ranges:
            nest.enter_context(tiles.staged(body, ranges, body.plan.staged))
            nest.enter_context(body.at(body.plan.across, nest.enter_context(builder.loop(*ranges[body.plan.across]))))
        if body.plan.vector in ranges:
            body.prefetch_looked_up(*ranges[body.plan.vector])
            body.hoist()
            body.sweep(body.plan.vector, *ranges[body.plan.vector], body.iteration)
        else:
            body.iteration()


@contextmanager
def flat_loop(builder: Builder, extents: Sequence[IRValue], begin: IRValue, end: IRValue) -> Iterator[list[IRValue]]:
    """The indices of iterations `begin` to `end` of a nest with no empty loop. Only a carry costs divisions."""
    if not extents:
        yield []
    elif len(extents) == 1:
        with builder.loop(begin, end) as index:
            yield [index]
    else:
        last = extents[-1]
        with builder.loop(begin // last, ceil_div(end, last)) as line:
            leading, rest = [], line
            for extent in reversed(extents[1:-1]):
                leading.append(builder.binary("urem", rest, extent))
                rest = builder.binary("udiv", rest, extent)
            with builder.loop(builder.max(begin - line * last, 0), builder.min(end - line * last, last)) as index:
                yield [rest, *reversed(leading), index]
