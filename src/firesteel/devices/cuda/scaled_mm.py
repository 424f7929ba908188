"""Matches float8 GEMMs for cuBLAS. Other GEMMs and convolutions are left to PyTorch."""

import torch
from torch import fx

from firesteel.core import ir
from firesteel.core.code import SCALE_BLOCK, GpuTarget, LibraryCall
from firesteel.core.registry import lookup
from firesteel.loops.device import Match, Operand
from firesteel.torch_private.schemas import positional

_ROW_MAJOR, _COLUMN_MAJOR = (0, 1), (1, 0)
_FLOAT8_UNIT, _BLOCK_SCALES = 89, 90
_RESULT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def match(node: fx.Node, target: GpuTarget) -> Match | None:
    """Asking for the hardware's layouts lets the kernels that cast the operands write those directly."""
    routine = lookup(node.target).routine
    if routine not in ("scaled_gemm", "block_scaled_gemm"):
        return None
    a, b, scale_a, scale_b, *rest = positional(node.target, node.args, node.kwargs)[0]
    formats = {a.meta["val"].dtype, b.meta["val"].dtype}
    if formats - {torch.float8_e5m2} != {torch.float8_e4m3fn} or node.meta["val"].dtype not in _RESULT_TYPES:
        return None
    operands = [Operand(a, _ROW_MAJOR), Operand(b, _COLUMN_MAJOR)]
    if routine == "block_scaled_gemm":
        if rest[0] != SCALE_BLOCK or target.capability != _BLOCK_SCALES or not _has_block_scales():
            return None
        widths = [each.meta["val"].shape[1] for each in (b, scale_b)]
        square = all(isinstance(width, int) for width in widths) and widths[0] != widths[1]
        operands += [Operand(scale_a, _COLUMN_MAJOR), Operand(scale_b, _COLUMN_MAJOR if square else _ROW_MAJOR)]
        return Match("block_scaled_mm", tuple(operands), native=False, library=True)
    bias, scale_result, fast = rest[0], rest[1], len(rest) > 3 and rest[3]
    shapes = [scale.meta["val"].shape for scale in (scale_a, scale_b)]
    if scale_result is not None or not (
        all(map(_is_one, (*shapes[0][1:], *shapes[1][:1]))) and len(shapes[0]) == len(shapes[1])
    ):
        return None
    vectors = [scale_a, scale_b, *([] if bias is None else [bias])]
    operands += [Operand(vector, tuple(range(vector.meta["val"].dim()))) for vector in vectors]
    return Match("scaled_mm", tuple(operands), (bool(fast),), native=False, library=True)


def _is_one(size: object) -> bool:
    return isinstance(size, int) and size == 1


def _has_block_scales() -> bool:
    """cuBLAS has them from CUDA 12.9. A build without CUDA gets here only to check this back end."""
    return torch.version.cuda is None or tuple(map(int, torch.version.cuda.split(".")[:2])) >= (12, 9)


def function(routine: ir.Routine, target: GpuTarget) -> LibraryCall:
    options = routine.results[0].dtype, len(routine.operands)
    if routine.name == "scaled_mm" and target.capability < _FLOAT8_UNIT:
        return LibraryCall("emulated_scaled_mm", options)
    return LibraryCall(routine.name, (*options, *routine.options))
