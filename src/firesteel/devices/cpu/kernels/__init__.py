"""Turns a kernel of `firesteel.core.ir` into machine code."""

import weakref

from firesteel.core import ir
from firesteel.core.code import EntryPoint
from firesteel.devices.cpu import jit
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.kernels import nest, split, unrolling
from firesteel.devices.cpu.kernels import plan as planning
from firesteel.devices.cpu.kernels.body import BodyEmitter
from firesteel.devices.cpu.kernels.memory import KernelFrame
from firesteel.devices.cpu.targets import Target
from firesteel.devices.cpu.values import F64, I32, I64, PTR

_TINY_WORK = 2**12
_WORTH_UNROLLING = 2**13

_compiled: "weakref.WeakValueDictionary[tuple[str, Target, bool], EntryPoint]" = weakref.WeakValueDictionary()


def compile_kernel(kernel: ir.Kernel, target: Target, *, check_bounds: bool = False) -> EntryPoint:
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
        frame = _frame(builder, kernel)
        if check_bounds:
            first = len(kernel.buffers) + len(kernel.scalars)
            slots = range(first, first + 2 * len(kernel.buffers), 2)
            frame.bounds = [(builder.slot(slot), builder.slot(slot + 1)) for slot in slots]
        kernel, plan = cheapest_form(kernel, target)
        if split.pays(kernel, plan):
            split.emit(frame, kernel, plan)
        else:
            nest.emit(BodyEmitter(frame, kernel, plan))
        builder.ret(builder.load(I32, frame.status))
    return module


def cheapest_form(kernel: ir.Kernel, target: Target) -> tuple[ir.Kernel, planning.LoopPlan]:
    """An unrolled form takes longer to compile, and so has to be clearly faster."""
    plan = planning.choose(kernel, target)
    if planning.is_plain(kernel, plan, target) or plan.cost < _WORTH_UNROLLING:
        return kernel, plan
    forms = [(form, planning.choose(form, target)) for form in unrolling.unrolled_forms(kernel)]
    return min([(kernel, plan), *forms], key=lambda pair: pair[1].cost * (1 if pair[0] is kernel else 1.25))


def _frame(builder: Builder, kernel: ir.Kernel) -> KernelFrame:
    buffers = len(kernel.buffers)
    return KernelFrame(
        builder,
        [builder.slot(n, PTR) for n in range(buffers)],
        [builder.slot(buffers + n, F64 if dtype == "float64" else I64) for n, dtype in enumerate(kernel.scalars)],
        builder.variable(0, I32).address,
    )
