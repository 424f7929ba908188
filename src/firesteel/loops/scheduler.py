"""From a graph to a schedule: translate, inline, fuse, emit."""

import itertools
from collections.abc import Sequence

from torch import fx

from firesteel.loops import ir
from firesteel.loops.calls import Claimed, ScalarArguments, Statement
from firesteel.loops.emission import emit_kernel
from firesteel.loops.fusion import fuse
from firesteel.loops.groups import Group
from firesteel.loops.inlining import inline
from firesteel.loops.nests import build_nests
from firesteel.loops.schedule import NativeStep, PythonStep, Schedule, Storage
from firesteel.loops.sizes import hint, span
from firesteel.loops.symbols import Symbols
from firesteel.loops.tensors import Buffer
from firesteel.loops.translation import Translation

_OPERATORS_IN_NAME = 4


def schedule_graph(module: fx.GraphModule, outer: Symbols | None = None) -> Schedule:
    """`module` is in the functional form of `graphs`. `outer` is given for a subgraph of `cond` or `while_loop`."""
    translation = Translation(module, schedule_graph, outer)
    hosts = {place for place, device in translation.devices.items() if device is not None and device.host}
    work = fuse(inline(translation.items, translation.updates), hosts.__contains__)
    needed = {buffer for each in work for buffer in _reads_from_memory(each)}
    names = (f"p{number}" for number in itertools.count())
    steps: list[NativeStep | PythonStep] = []
    used: dict[Buffer, None] = {}
    for each in work:
        if isinstance(each, Statement):
            used.update(dict.fromkeys(each.reads))
            if each.lines:
                steps.append(PythonStep(tuple(each.lines), tuple(buffer.name for buffer in each.reads + each.writes)))
        elif isinstance(each, Claimed):
            scalars = ScalarArguments()
            used.update(dict.fromkeys(each.reads + each.writes))
            steps.append(_native(each.routine(scalars), each.reads + each.writes, scalars, (each.operator,)))
        else:
            for nest in build_nests(each, needed.__contains__, names):
                scalars = ScalarArguments()
                kernel, buffers = emit_kernel(nest, scalars)
                used.update(dict.fromkeys(buffers))
                steps.append(_native(kernel, buffers, scalars, nest.operators))
    return Schedule(
        inputs=(*translation.inputs, *translation.symbols.borrowed),
        storages=tuple(_storage(buffer) for buffer in used if not buffer.external),
        steps=tuple(steps),
        constants=tuple(translation.constants),
        bound=tuple(translation.bound),
        functions=tuple(translation.functions),
        subgraphs=tuple(translation.subgraphs),
        library_ops=tuple(sorted(translation.library_ops)),
    )


def _reads_from_memory(work: Group | Statement | Claimed) -> Sequence[Buffer]:
    if not isinstance(work, Group):
        return work.reads
    written = {each.store.buffer for each in work.members}
    return [place.buffer for each in work.members for place in each.loads if place.buffer not in written]


def _native(
    code: ir.Kernel | ir.Routine, buffers: Sequence[Buffer], scalars: ScalarArguments, operators: tuple[str, ...]
) -> NativeStep:
    words = list(dict.fromkeys(name.split(".")[1].strip("_") for name in operators))
    name = "_".join(words[-_OPERATORS_IN_NAME:])
    return NativeStep(
        name, str(buffers[0].device), code, tuple(each.name for each in buffers), scalars.texts, operators
    )


def _storage(buffer: Buffer) -> Storage:
    nbytes = span(buffer.sizes, buffer.strides) * ir.ITEM_SIZES[buffer.dtype]
    return Storage(
        buffer.name,
        buffer.dtype,
        str(buffer.device),
        repr(buffer.sizes),
        repr(buffer.strides),
        nbytes if isinstance(nbytes, int) else repr(nbytes),
        hint(nbytes),
    )
