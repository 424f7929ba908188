"""Matches two-dimensional float32 convolutions without groups. Images and results are channels-last."""

import math

import torch
from torch import fx

from firesteel.core.ir import Routine
from firesteel.devices.cpu.gemm import blocked, matmul, native, patches, winograd
from firesteel.devices.cpu.gemm.blocked import Factor
from firesteel.devices.cpu.gemm.epilogues import Epilogue, Output, Term
from firesteel.devices.cpu.gemm.matmul import Side, packer
from firesteel.devices.cpu.gemm.native import RoutineCall, TensorArgument, compiled
from firesteel.devices.cpu.gemm.nodes import arguments_of, is_plain, same_sizes
from firesteel.devices.cpu.gemm.packing import Matrix, Strided
from firesteel.devices.cpu.gemm.patches import Axis, Convolution, Geometry
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.values import ceil_div
from firesteel.loops.device import Match, Operand
from firesteel.torch_private.global_state import reduces_float32

_CHANNELS_LAST = (0, 2, 3, 1)
_LEAST_FILTERS = 16
"""With fewer, most of a tile's columns would be wasted."""


def match(node: fx.Node) -> Match | None:
    image, weight, bias, stride, padding, dilation, transposed, _, groups = arguments_of(node)
    tensors = [image, weight] if bias is None else [image, weight, bias]
    if transposed or groups != 1 or not all(is_plain(t) and t.meta["val"].dtype == torch.float32 for t in tensors):
        return None
    shape = weight.meta["val"].shape
    if len(shape) != 4 or image.meta["val"].dim() != 4 or reduces_float32("conv"):
        return None
    if not all(isinstance(number, int) for number in (*shape, *stride, *padding, *dilation)):
        return None
    if shape[0] < _LEAST_FILTERS or 0 in shape or (bias and not same_sizes(bias.meta["val"].numel(), shape[0])):
        return None
    operands = [Operand(image, order=_CHANNELS_LAST), Operand(weight, order=(0, 1, 2, 3))]
    operands += [] if bias is None else [Operand(bias, unit=0)]
    options = tuple((numbers[0], numbers[-1]) for numbers in (stride, padding, dilation))
    return Match("convolution", tuple(operands), options, orders=(_CHANNELS_LAST,))


def _suits_winograd(geometry: Geometry, filters: int) -> bool:
    """Whether it saves time, once the evaluation of patches and filters and the outputs past the edge are counted."""
    axes = geometry.down, geometry.across
    if any((axis.taps, axis.stride, axis.dilation) != (winograd.TAPS, 1, 1) for axis in axes):
        return False
    if any(count < 32 or count % winograd.CHANNEL_MULTIPLE for count in (geometry.channels, filters)):
        return False
    images, *sides = (size if isinstance(size, int) else 16 for size in (geometry.images, *(a.outputs for a in axes)))
    count = images * math.prod(ceil_div(side, winograd.OUTPUTS) for side in sides)
    return winograd.PATCH**2 * (count + 6) * 1.5 < winograd.TAPS**2 * images * math.prod(sides)


def bind(routine: Routine, tiling: Tiling) -> RoutineCall:
    target, (image, weight, *bias), (result,) = tiling.target, routine.operands, routine.results
    filters, channels, *window = map(int, weight.sizes)  # type: ignore[arg-type]
    axes = map(Axis._make, zip(image.sizes[2:], result.sizes[2:], window, *routine.options))
    geometry, taps = Geometry(image.sizes[0], channels, *axes), math.prod(window)

    pixels = Side(Matrix(Strided(TensorArgument(0), image.offset, 0, channels, 1)), torch.float32, along_depth=True)
    weights = Matrix(Strided(TensorArgument(1), weight.offset, 0, channels * taps, 1))
    right = Factor(weights, packer(tiling, torch.float32, True, True, 0, taps), native.ELEMENT)
    added = Strided(TensorArgument(2), bias[0].offset, 0, 0, 1) if bias else Strided()
    output = Output(Strided(TensorArgument(len(routine.operands)), result.offset, 0, filters, 1), added)
    store = Epilogue(torch.float32, Term(torch.float32, True) if bias else None)
    gemm = matmul.blocked_gemm(tiling, (1, 0, filters, channels * taps), pixels, right, output, store)
    if taps > 1 or routine.options[:2] != ((1, 1), (0, 0)):
        left = Factor(pixels.matrix, compiled(patches.emit_pack_patches, target), native.ELEMENT)
        gemm = gemm._replace(left=left, left_is_packed=0, depth_multiple=taps * min(channels, 8))

    direct = Convolution(geometry, compiled(blocked.emit_gemm, target, tiling), gemm)
    convolve = compiled(patches.emit_convolution, target)
    if not _suits_winograd(geometry, filters):
        return RoutineCall(convolve, native.flatten(direct))
    record = winograd.Winograd(packer(tiling, torch.float32, True, True), convolve, direct)
    return RoutineCall(compiled(winograd.emit_winograd, target, tiling), native.flatten(record))
