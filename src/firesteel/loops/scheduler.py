"""From a graph to a schedule: translate, inline, fuse, emit."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import fx

from firesteel.core import ir
from firesteel.core.emitter import tuple_text
from firesteel.core.graphs import OperatorUse
from firesteel.core.layout import is_dense, span
from firesteel.core.loop_body.tensors import Buffer, Loop
from firesteel.core.size import hint
from firesteel.loops.calls import RoutineStep, ScalarArguments, Statement, conform_text
from firesteel.loops.chains import ChainStep, emit_chain, join_chains
from firesteel.loops.device import DeviceFinder
from firesteel.loops.emission import emit_kernel
from firesteel.loops.fusion import fuse
from firesteel.loops.inlining import inline
from firesteel.loops.nests import Nest, build_nests
from firesteel.loops.reuse import overwrite_dead_operands, rebase
from firesteel.loops.routine_fusion import Work, emit_routine, fuse_into_routines, reads_of
from firesteel.loops.schedule import NativeStep, PythonStep, Schedule, Storage
from firesteel.loops.state import Item
from firesteel.loops.symbols import SymbolScope
from firesteel.loops.translation import Translation

_OPERATORS_IN_NAME = 4


class _Launch(NamedTuple):
    code: ir.Kernel | ir.Routine
    buffers: list[Buffer]
    starts: list[int]
    scalars: ScalarArguments
    operators: tuple[OperatorUse, ...]


def schedule_graph(
    module: fx.GraphModule,
    find_device: DeviceFinder,
    outer: SymbolScope | None = None,
    fused_random: bool = False,
) -> Schedule:
    """`module` is in the functional form of `graphs`. `outer` is given for a subgraph of `cond` or `while_loop`."""
    schedule_subgraph = functools.partial(schedule_graph, fused_random=fused_random)
    translation = Translation(module, find_device, schedule_subgraph, outer, fused_random)
    translation.borrows_inputs = module.meta.get("borrows_inputs", False)
    if not translation.once:
        return _schedule(translation, translation.items, (*translation.inputs, *translation.symbols.borrowed))
    once, each_call = (
        [item for item in translation.items if (item in translation.once) is way] for way in (True, False)
    )
    written = {buffer for item in once for buffer in ([item.target] if isinstance(item, Loop) else item.writes)}
    prepared = list(dict.fromkeys(buffer for buffer in _reads(each_call) if buffer in written))
    names, needed = [buffer.name for buffer in prepared], {buffer.name for buffer in _reads(once)}
    frozen = {position: name for position, name in enumerate(translation.inputs) if name in needed}
    translation.viewed.update(prepared)
    prepare = _schedule(translation, [*once, Statement([f"return {tuple_text(names)}"], prepared)], [*frozen.values()])
    for buffer in prepared:
        buffer.external = True
    schedule = _schedule(translation, each_call, (*translation.inputs, *names))
    return schedule._replace(prepare=prepare._replace(journalled=False, subgraphs=()), frozen=tuple(frozen))


def _reads(items: Sequence[Item]) -> Iterator[Buffer]:
    for item in items:
        yield from (read.view.buffer for read in item.reads) if isinstance(item, Loop) else item.reads


def _schedule(translation: Translation, items: Sequence[Item], inputs: Sequence[str]) -> Schedule:
    hosts = {place for place, device in translation.devices.items() if device is not None and device.host}
    homes: dict[Buffer, Buffer] = {}
    work = fuse_into_routines(fuse(inline(items, translation.updates), hosts.__contains__))
    emitted = _emit(join_chains(work), homes)
    for operand in reversed(homes):
        homes[operand] = homes.get(homes[operand], homes[operand])
    addressed = translation.viewed.union(*[each.buffers for each in emitted if isinstance(each, _Launch)])
    read = addressed.union(*[each.reads for each in emitted if isinstance(each, Statement)])
    steps: list[NativeStep | PythonStep] = []
    used: dict[Buffer, None] = {}
    for each in emitted:
        if isinstance(each, Statement):
            buffers = each.reads + each.writes + each.conformed
            lines = each.lines + [
                conform_text(buffer, buffer in addressed) for buffer in each.conformed if buffer in read
            ]
            steps.append(PythonStep(tuple(lines), tuple(buffer.name for buffer in buffers)))
        else:
            buffers = [homes.get(buffer, buffer) for buffer in each.buffers]
            steps.append(_native_step(each, buffers))
        used.update(dict.fromkeys(buffers))
    sizes = {buffer.name: buffer.likely_bytes for buffer in used}
    own = [buffer for buffer in used if not buffer.external and buffer not in translation.grown]
    return Schedule(
        inputs=tuple(inputs),
        input_bytes=tuple(0 if translation.borrows_inputs else sizes.get(name, 0) for name in inputs),
        storages=tuple(_storage(buffer, buffer in translation.escaping) for buffer in own),
        steps=tuple(steps),
        constants=tuple(translation.constants),
        bound=tuple(translation.bound),
        functions=tuple(translation.functions),
        subgraphs=tuple(translation.subgraphs),
        messages=tuple(translation.messages),
        library_ops=tuple(sorted(translation.library_ops)),
        journalled=translation.journalled,
    )


def _emit(work: Sequence[Work], homes: dict[Buffer, Buffer]) -> list[Statement | _Launch]:
    last_read = {buffer: place for place, each in enumerate(work) for buffer in reads_of(each)}
    seen_by_python = {buffer for each in work if isinstance(each, Statement) for buffer in each.reads}
    names = (f"p{number}" for number in itertools.count())
    emitted: list[Statement | _Launch] = []
    for place, each in enumerate(work):

        def is_dead(buffer: Buffer, now: int = place) -> bool:
            private = not buffer.external and buffer not in seen_by_python
            return private and last_read.get(buffer) == now and is_dense(buffer.sizes, buffer.strides)

        if isinstance(each, Statement):
            emitted += [each] if each.lines or each.conformed else []
        elif isinstance(each, RoutineStep):
            scalars = ScalarArguments()
            options = scalars, each.results[0].buffer in last_read, homes
            routine, buffers = (
                emit_chain(each, *options) if isinstance(each, ChainStep) else emit_routine(each, *options)
            )
            emitted.append(_Launch(routine, buffers, [0] * len(buffers), scalars, each.operators))
        else:
            for nest in build_nests(each, last_read.__contains__, names):
                if (in_place := overwrite_dead_operands(nest, is_dead, homes)) is not None:
                    emitted.append(_kernel_launch(in_place, each.host))
    return emitted


def _kernel_launch(nest: Nest, host: bool) -> _Launch:
    nest, starts = rebase(nest) if host else (nest, {})
    scalars = ScalarArguments()
    kernel, buffers = emit_kernel(nest, scalars)
    return _Launch(kernel, buffers, [starts.get(buffer, 0) for buffer in buffers], scalars, nest.operators)


def _native_step(launch: _Launch, buffers: Sequence[Buffer]) -> NativeStep:
    words = list(dict.fromkeys(use.name.split(".")[1].strip("_") for use in launch.operators))
    name, device = "_".join(words[-_OPERATORS_IN_NAME:]), str(buffers[0].device)
    names = tuple(buffer.name for buffer in buffers)
    offsets = tuple(start * ir.ITEM_SIZES[buffer.dtype] for start, buffer in zip(launch.starts, buffers))
    return NativeStep(name, device, launch.code, names, offsets, launch.scalars.texts, launch.operators)


def _storage(buffer: Buffer, escapes: bool) -> Storage:
    nbytes = span(buffer.sizes, buffer.strides) * ir.ITEM_SIZES[buffer.dtype]
    return Storage(
        buffer.name,
        buffer.dtype,
        str(buffer.device),
        repr(buffer.sizes),
        repr(buffer.strides),
        nbytes if isinstance(nbytes, int) else repr(nbytes),
        hint(nbytes),
        escapes,
    )
