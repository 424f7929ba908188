"""Turns a kernel of `firesteel.loops.ir` into machine code."""

import weakref
from contextlib import ExitStack

from firesteel.cpu import jit
from firesteel.cpu.builder import Builder, Module
from firesteel.cpu.kernels import nest, split
from firesteel.cpu.kernels import plan as planning
from firesteel.cpu.kernels.body import Body
from firesteel.cpu.kernels.memory import Frame
from firesteel.cpu.targets import Target
from firesteel.cpu.values import F64, I32, I64, PTR
from firesteel.loops import ir

_TINY_WORK = 2**12

_compiled: "weakref.WeakValueDictionary[tuple[str, Target, bool], jit.Routine]" = weakref.WeakValueDictionary()


def compile_kernel(kernel: ir.Kernel, target: Target, *, check_bounds: bool = False) -> jit.Routine:
    """A routine whose slots are the buffers, the scalars and, to check bounds, each buffer's first and end address."""
    key = kernel.text, target, check_bounds
    routine = _compiled.get(key)
    if routine is None:
        static = all(isinstance(extent, int) for extent in kernel.outer + kernel.inner)
        optimise = not static or planning.work(kernel) > _TINY_WORK
        module = kernel_module(kernel, target, check_bounds=check_bounds)
        routine = _compiled[key] = jit.compile_module(module, optimise=optimise).routine("kernel")
    return routine


def kernel_module(kernel: ir.Kernel, target: Target, *, check_bounds: bool = False) -> Module:
    module = Module(target)
    with module.routine("kernel") as builder:
        frame = _frame(builder, kernel, 0, len(kernel.buffers))
        if check_bounds:
            first = len(kernel.buffers) + len(kernel.scalars)
            slots = range(first, first + 2 * len(kernel.buffers), 2)
            frame.bounds = [(builder.slot(slot), builder.slot(slot + 1)) for slot in slots]
        plan = planning.choose(kernel, target)
        if split.pays(kernel, plan):
            split.emit(frame, kernel, plan)
        else:
            nest.emit(Body(frame, kernel, plan))
        builder.ret(builder.load(I32, frame.status))
    return module


def compile_box(kernel: ir.Kernel, target: Target, *, buffers: int, scalars: int) -> jit.Routine:
    """`i32 box(ptr slots, i64 row, i64 row_end, i64 column, i64 column_end)`: part of a pointwise kernel, serially.

    Columns are the last outer loop, and rows all the others, flattened. `buffers` and `scalars` are the slots at which
    the kernel's own start.
    """
    module = Module(target)
    with module.function("box", [PTR, I64, I64, I64, I64], I32) as builder:
        _, row, row_end, column, column_end = builder.arguments
        frame, last = _frame(builder, kernel, buffers, scalars), len(kernel.outer) - 1
        body = Body(frame, kernel, planning.Plan(last, planning.lanes_for(kernel, last, target)))
        with builder.when((row < row_end) & (column < column_end)), ExitStack() as loops:
            body.hoist()
            extents = [frame.size(extent) for extent in kernel.outer[:-1]]
            for loop, index in enumerate(loops.enter_context(nest.flat_loop(builder, extents, row, row_end))):
                loops.enter_context(body.at(loop, index))
            body.hoist()
            body.sweep(last, column, column_end, body.iteration, aligned=False)
        builder.ret(builder.load(I32, frame.status))
    return jit.compile_module(module).routine("box")


def _frame(builder: Builder, kernel: ir.Kernel, buffers: int, scalars: int) -> Frame:
    return Frame(
        builder,
        [builder.slot(buffers + n, PTR) for n in range(len(kernel.buffers))],
        [builder.slot(scalars + n, F64 if dtype == "float64" else I64) for n, dtype in enumerate(kernel.scalars)],
        builder.variable(0, I32).address,
    )
