"""Packs a GEMM's frozen right operand once, into panels that each run through its whole depth."""

from typing import NamedTuple

import torch

from firesteel.core.ir import KernelLayout, Routine
from firesteel.devices.cpu.builder import Module
from firesteel.devices.cpu.gemm import native, packing
from firesteel.devices.cpu.gemm.blocked import Factor
from firesteel.devices.cpu.gemm.native import ELEMENT, ENTRY, PAD, Field, RoutineCall, TensorArgument, at, compiled
from firesteel.devices.cpu.gemm.packing import Matrix, Packing, Strided
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import I32, PTR, ceil_div, round_up
from firesteel.loops.device import Prepack

NAME = "pack_panels"


class _Panels(NamedTuple):
    source: Matrix
    pack: Field
    packed: Field
    pitch: Field
    columns: Field
    depth: Field


def _pitch(tiling: Tiling, depth: int) -> int:
    return round_up(depth, PAD) * tiling.columns + PAD


def prepack(tiling: Tiling, depth: int, columns: int, along_depth: bool) -> Prepack:
    """For a float32 operand of `depth` by `columns`, with unit stride along one of them."""
    return Prepack(NAME, (along_depth,), "float32", ceil_div(columns, tiling.columns) * _pitch(tiling, depth))


def factor(tiling: Tiling, position: int, layout: KernelLayout, depth: int) -> Factor:
    """The right operand of a blocked GEMM, from the operand at `position` that `prepack` has made."""
    panels = Strided(TensorArgument(position), layout.offset, 0, _pitch(tiling, depth), tiling.columns)
    return Factor(Matrix(panels), 0, ELEMENT)


def bind(routine: Routine, tiling: Tiling) -> RoutineCall:
    (source,), (along_depth,) = routine.operands, routine.options
    (depth, columns), (depth_stride, line_stride) = source.sizes, source.strides
    assert isinstance(depth, int)
    matrix = Matrix(Strided(TensorArgument(0), source.offset, 0, line_stride, depth_stride))
    pack = compiled(packing.emit_pack, tiling.target, tiling, Packing(torch.float32, True, bool(along_depth)))
    record = _Panels(matrix, pack, TensorArgument(1), _pitch(tiling, depth), columns, depth)
    return RoutineCall(compiled(_emit_panels, tiling.target, tiling), native.flatten(record))


def _emit_panels(module: Module, tiling: Tiling) -> None:
    with module.function(ENTRY, [PTR], I32) as builder:
        slots = builder.arguments[0]
        job = native.read(builder, _Panels, slots)
        grain = ceil_div(builder.value(native.WORK_PER_THREAD), job.pitch)
        with builder.parallel(ceil_div(job.columns, tiling.columns), grain) as (begin, end):
            first = begin * tiling.columns
            lines = builder.min(end * tiling.columns, job.columns) - first
            packed = at(job.packed, ELEMENT, begin * job.pitch)
            native.invoke(builder, job.pack, slots, packed, job.pitch, 0, first, lines, 0, job.depth)
