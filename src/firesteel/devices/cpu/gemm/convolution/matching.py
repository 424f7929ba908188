"""Which convolutions have a routine, and the operands that it wants."""

import math
from collections.abc import Sequence

import torch
from torch import fx

from firesteel.core.nodes import argument, is_frozen, node_argument
from firesteel.core.size import hint
from firesteel.devices.cpu.gemm.convolution import planning
from firesteel.devices.cpu.gemm.convolution.planning import LayerShape
from firesteel.devices.cpu.gemm.nodes import arguments_of, is_plain, same_sizes
from firesteel.devices.cpu.gemm.tiling import tiling_for
from firesteel.devices.cpu.targets import Target
from firesteel.loops.device import Match, Operand, Prepack
from firesteel.torch_private.global_state import reduces_float32

FORWARD, GRADIENT, PREPACK = "convolution", "convolution_weight_gradient", "convolution_prepack"

_MOST_TAPS = 1024
_LEAST_IN_GROUP = 4  # filters; with fewer, most of a vector would be wasted


def _dtypes(target: Target) -> list[torch.dtype]:
    """Narrow floats are computed as float32, unless the processor has instructions for them that PyTorch uses."""
    has_float16 = target.is_arm or "avx512fp16" in target.features
    return [torch.float32] + [torch.bfloat16] * (not target.has_bfloat16_dot) + [torch.float16] * (not has_float16)


def _shape(
    node: fx.Node, tensors: Sequence[fx.Node], target: Target, transposed: bool, result: torch.Tensor
) -> LayerShape | None:
    """Of the convolution with the node's weight that gives `result`. That of a gradient runs the other way."""
    weight, groups = argument(node, "weight").meta["val"], argument(node, "groups")
    rank = weight.dim() - 2
    if not all(is_plain(each) and each.meta["val"].dtype == weight.dtype for each in tensors):
        return None
    if weight.dtype not in _dtypes(target) or reduces_float32("conv") or not 1 <= rank <= 3 or result.dim() != rank + 2:
        return None
    options = [
        (*numbers, *numbers, *numbers)[:rank]
        for numbers in (argument(node, name) for name in ("stride", "padding", "dilation"))
    ]
    if not all(isinstance(number, int) for numbers in (weight.shape, [groups], *options) for number in numbers):
        return None
    outer, inner, *window = weight.shape
    if 0 in weight.shape or math.prod(window) > _MOST_TAPS:
        return None
    channels, filters = (outer // groups, inner) if transposed else (inner, outer // groups)
    likely = tuple(hint(size) for size in (result.shape[0], *result.shape[2:]))
    strides, paddings, dilations = options
    shape = LayerShape(transposed, groups, channels, filters, (*window,), strides, paddings, dilations, likely)
    return shape if groups == 1 or shape.is_depthwise or filters >= _LEAST_IN_GROUP else None


def _without_padding(image: fx.Node, shape: LayerShape) -> tuple[fx.Node, LayerShape]:
    """Zeros that were put around the image are more padding, and need no memory."""
    if shape.transposed or image.target is not torch.ops.aten.constant_pad_nd.default:
        return image, shape
    source, pads, value = arguments_of(image)
    rank, is_zero = len(shape.window), isinstance(value, int | float) and value == 0
    if not (is_zero and is_plain(source) and all(isinstance(pad, int) and pad >= 0 for pad in pads)) or any(
        pads[2 * rank :]
    ):
        return image, shape
    before = [*pads[::2], *[0] * rank][:rank]
    paddings = tuple(own + more for own, more in zip(shape.paddings, reversed(before)))
    return source, shape._replace(paddings=paddings)


def _channels_last(shape: LayerShape) -> tuple[int, ...]:
    return 0, *range(2, 2 + len(shape.window)), 1


def _operand(node: fx.Node, order: tuple[int, ...]) -> Operand:
    return Operand(node, order=order, dtype="float32")


def _forward(image: fx.Node, weight: fx.Node, bias: fx.Node | None, shape: LayerShape, target: Target) -> Match:
    padded, (image, shape) = image, _without_padding(image, shape)
    order = _channels_last(shape)
    taps = _operand(weight, tuple(sorted(order)))
    if shape.is_depthwise:
        taps = _operand(weight, (*order[1:], 0))
    elif is_frozen(weight):
        shape = shape._replace(packed=True)
        elements = planning.packed_elements(shape, tiling_for(target))
        taps = taps._replace(prepack=Prepack(PREPACK, tuple(shape), "float32", elements))
    operands = _operand(image, order), taps, *([] if bias is None else [_operand(bias, (0,))])
    band = planning.band_role(shape, tiling_for(target), torch.get_num_threads())
    if band == "pixel" and not same_sizes(padded.meta["val"].shape, image.meta["val"].shape):
        band = "first"
    return Match(FORWARD, operands, tuple(shape), orders=(order,), store=True, dtype="float32", band=band)


def match(node: fx.Node, target: Target) -> Match | None:
    image, weight, bias, *_ = arguments_of(node)
    tensors = [image, weight] if bias is None else [image, weight, bias]
    shape = _shape(node, tensors, target, argument(node, "transposed"), node.meta["val"])
    if shape is None or (bias and not same_sizes([*bias.meta["val"].shape], [shape.groups * shape.filters])):
        return None
    return _forward(image, weight, bias, shape, target)


def match_backward(node: fx.Node, target: Target) -> Match | None:
    """For one gradient at a time, which is what the operator's decomposition leaves."""
    grad, image, weight = tensors = [node_argument(node, position) for position in range(3)]
    wanted, transposed = [*argument(node, "output_mask")], argument(node, "transposed")
    if wanted != [value is not None for value in node.meta["val"]]:
        return None
    if wanted == [True, False, False]:
        shape = _shape(node, tensors, target, not transposed, image.meta["val"])
        return shape and _forward(grad, weight, None, shape, target)
    # The weight of a transposed convolution is that of the ordinary one which runs the other way.
    image, grad = (grad, image) if transposed else (image, grad)
    shape = _shape(node, tensors, target, False, grad.meta["val"])
    if shape is None or wanted != [False, True, False]:
        return None
    (image, shape), order = _without_padding(image, shape), _channels_last(shape)
    operands = _operand(image, order), _operand(grad, order)
    return Match(GRADIENT, operands, tuple(shape), orders=(tuple(sorted(order)),), dtype="float32")
