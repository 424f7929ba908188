"""Splits a long reduction in two: ranges of the row give partial results, which a second loop nest combines.

This gives threads work when there are few outputs, and lets a column sum read memory nearly in order. The ranges
depend on sizes alone, so the result is the same with any number of threads.
"""

import dataclasses
from collections.abc import Callable

from firesteel.core import ir
from firesteel.core.code import OUT_OF_MEMORY
from firesteel.devices.cpu.kernels import nest, tiles
from firesteel.devices.cpu.kernels import plan as planning
from firesteel.devices.cpu.kernels.body import BodyEmitter
from firesteel.devices.cpu.kernels.memory import KernelFrame
from firesteel.devices.cpu.values import I8, I32, I64, PTR, VOID, IRValue, ceil_div

_MOST_RANGES = 128
_ENOUGH_ROWS = 64
_STACK_BYTES = 2**14


def pays(kernel: ir.Kernel, plan: planning.LoopPlan) -> bool:
    passes = [position for position, block in enumerate(kernel.blocks) if block.inner]
    if len(passes) != 1 or kernel.ordered or not kernel.inner or planning.work(kernel) == 0:
        return False
    if any(each.op == "scan" for each in kernel.instructions):
        return False
    if any(each.op in planning.WRITES for block in kernel.blocks[: passes[0]] for each in block.body):
        return False
    symbolic = not all(isinstance(extent, int) for extent in kernel.inner)
    if _along_columns(kernel, plan):
        return planning.estimate(kernel.inner[:1]) >= 128 and (symbolic or planning.work(kernel) >= 2**16)
    row_work = planning.estimate(kernel.inner) * planning.weight(kernel, inner=True)
    return planning.estimate(kernel.outer) < _ENOUGH_ROWS and (symbolic or row_work >= 2 * nest.THREAD_WORK)


def _along_columns(kernel: ir.Kernel, plan: planning.LoopPlan) -> bool:
    return plan.vector is not None and plan.vector < len(kernel.outer)


def emit(frame: KernelFrame, kernel: ir.Kernel, plan: planning.LoopPlan) -> None:
    builder = frame.builder
    frame = dataclasses.replace(frame, buffers=[*frame.buffers], scalars=[*frame.scalars])

    def as_size(value: IRValue) -> ir.KernelSize:
        if value.constant is not None:
            return int(value.constant)
        frame.scalars.append(value)
        return ir.Scalar(len(frame.scalars) - 1)

    length = frame.size(kernel.inner[0])
    unit = 4096 if plan.vector == len(kernel.outer) else 32 if _along_columns(kernel, plan) else 1
    if plan.staged and len(kernel.outer) in (plan.vector, plan.across):
        unit = tiles.SIDE
    window = builder.max(ceil_div(length, unit * _MOST_RANGES), 1) * unit
    ranges, outputs = ceil_div(length, window), frame.product(kernel.outer)
    reduces = {number: each for number, each in enumerate(kernel.instructions) if each.op == "reduce"}
    each_size = ranges * outputs * 8
    size = each_size * len(reduces) + 8
    on_stack = size.constant is not None and size.constant <= _STACK_BYTES
    memory = builder.allocate(I8, int(size.constant or 0)) if on_stack else builder.call("malloc", PTR, size)
    if not on_stack:
        with builder.when(memory.eq(0)):
            builder.ret(builder.const(I32, OUT_OF_MEMORY))
    partials = {number: len(kernel.buffers) + position for position, number in enumerate(reduces)}
    starts = [builder.offset(memory, I8, each_size * position) for position in range(len(reduces))]
    frame.buffers += starts
    if frame.bounds is not None:
        frame.bounds = [*frame.bounds, *((start.to(I64), start.to(I64) + each_size) for start in starts)]

    dense = tuple(as_size(frame.product(kernel.outer[loop + 1 :])) for loop in range(len(kernel.outer)))
    extended = dataclasses.replace(kernel, buffers=(*kernel.buffers, *(each.dtype for each in reduces.values())))
    first = _partial_kernel(extended, partials, as_size(ranges), (as_size(outputs), *dense))
    second = _combining_kernel(extended, partials, as_size(ranges), (*dense, as_size(outputs)))
    shared = len(first.instructions) - len(partials)
    bundles = tuple(bundle for bundle in plan.bundles if max(bundle.numbers) < shared)
    vector, across = (None if loop is None else loop + 1 for loop in (plan.vector, plan.across))
    shifted = dataclasses.replace(plan, vector=vector, across=across, bundles=bundles)
    nest.emit(BodyEmitter(frame, first, shifted, window))
    nest.emit(BodyEmitter(frame, second, planning.choose(second, builder.target)))
    if not on_stack:
        builder.call("free", VOID, memory)


def _with_strides(instruction: ir.Instruction, change: Callable[[tuple], tuple]) -> ir.Instruction:
    index = planning.affine_of(instruction)
    if index is None:
        return instruction
    index = index._replace(strides=change(index.strides))
    return instruction._replace(attr=instruction.attr._replace(index=index) if instruction.op != "index" else index)


def _partial_kernel(kernel: ir.Kernel, partials: dict[int, int], ranges: ir.KernelSize, strides: tuple) -> ir.Kernel:
    """The blocks up to the pass, under a new outermost loop over ranges, and then stores of what it reduced."""
    end = next(position for position, block in enumerate(kernel.blocks) if block.inner) + 1
    blocks = [
        block._replace(body=tuple(_with_strides(each, lambda old: (0, *old)) for each in block.body))
        for block in kernel.blocks[:end]
    ]
    index = ir.Affine(strides + (0,) * len(kernel.inner))
    stores = [ir.Instruction("store", kernel.buffers[b], (n,), ir.Access(b, index)) for n, b in partials.items()]
    return dataclasses.replace(kernel, outer=(ranges, *kernel.outer), blocks=(*blocks, ir.Block(False, tuple(stores))))


def _combining_kernel(kernel: ir.Kernel, partials: dict[int, int], ranges: ir.KernelSize, strides: tuple) -> ir.Kernel:
    """The same outer blocks, around a pass that reduces the partial results."""
    renumbered: dict[int, int] = {}
    blocks, old, new = [], 0, 0

    def moved_to(number: int | None) -> int | None:
        return None if number is None else renumbered[number]

    for block in kernel.blocks:
        body = []
        for instruction in block.body:
            if old in partials:
                body.append(ir.Instruction("load", instruction.dtype, (), ir.Access(partials[old], ir.Affine(strides))))
                body.append(instruction._replace(args=(new + len(body) - 1,)))
            elif not block.inner:
                attr = instruction.attr
                if isinstance(attr, ir.Access):
                    attr = attr._replace(shift=moved_to(attr.shift), mask=moved_to(attr.mask))
                moved = instruction._replace(args=tuple(renumbered[arg] for arg in instruction.args), attr=attr)
                body.append(_with_strides(moved, lambda kept: (*kept[: len(kernel.outer)], 0)))
            renumbered[old] = new + len(body) - 1
            old += 1
        blocks.append(block._replace(body=tuple(body)))
        new += len(body)
    return dataclasses.replace(kernel, inner=(ranges,), blocks=tuple(blocks))
