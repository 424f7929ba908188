"""A weight that is stored in one byte a value, and passes for the tensor that it was made from.

It keeps that tensor's dtype, since models cast their activations to their weights' dtypes. Products and embeddings
read the bytes where they lie. Any other operator gets a dequantised copy.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from firesteel.float8.casts import WHOLE, Cast, ScaledMatrix, quantize, spread
from firesteel.float8.module import autocast_input
from firesteel.float8.products import widen
from firesteel.float8.weight_products import weight_product
from firesteel.torch_private.float8 import (
    OpOverload,
    tree_map_only,
    without_subclass_overrides,
    wrapper_like,
    written_arguments,
)

aten = torch.ops.aten
Block = tuple[int, ...]  # For each dimension, how many indices share a scale, or `WHOLE`.


class Float8Weight(Tensor):
    """Stands for `_data * _scale`, where `_scale` has a float32 for each block."""

    _data: Tensor
    _scale: Tensor
    _block: Block
    _dtype: torch.dtype
    _emulate: bool
    _is_part: bool  # A slice or a reshape. It may share scales with other values, so it cannot be written.

    def __new__(
        cls, data: Tensor, scale: Tensor, block: Block, dtype: torch.dtype, emulate: bool, is_part: bool = False
    ) -> Self:
        self = wrapper_like(cls, data, dtype)
        vars(self).update(_data=data, _scale=scale, _block=block, _dtype=dtype, _emulate=emulate, _is_part=is_part)
        return self

    def dequantize(self) -> Tensor:
        return (widen(self._data) * _scale_per_value(self)).to(self._dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        scales = "x".join(map(str, self._scale.shape))
        return f"Float8Weight({self.dequantize()}, dtype={self._dtype}, stored as {self._data.dtype}, {scales} scales)"

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        # As bytes, since plain pickle cannot load a float8 tensor.
        stored = self._data.view(torch.uint8), self._data.dtype, isinstance(self, torch.nn.Parameter)
        return _restore, (*stored, self._scale, *self.__tensor_flatten__()[1])

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Block, torch.dtype, bool, bool]]:
        return ["_data", "_scale"], (self._block, self._dtype, self._emulate, self._is_part)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, size: object, stride: object) -> "Float8Weight":
        return Float8Weight(inner["_data"], inner["_scale"], *context)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        """The usual calls are answered here, where a compiler sees the two plain tensors and nothing of this one."""
        handler = _FUNCTIONS.get(function)
        if handler is not None and (result := handler(*args, **(kwargs or {}))) is not None:
            return result
        with without_subclass_overrides():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in _OPERATORS and (result := _OPERATORS[op](*args, **kwargs)) is not None:
            return result
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # Inference mode leaves these whole.
            return result
        if any(isinstance(tensor, cls) for tensor in written_arguments(op, args, kwargs)):
            raise RuntimeError(f"{op} cannot change a weight that is stored in float8: use copy_ on the whole of it")
        if op.is_view:
            return _part(op, *args, **kwargs)
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return op(*args, **kwargs)


def _restore(data: Tensor, stored_as: torch.dtype, is_parameter: bool, scale: Tensor, *context: Any) -> Tensor:
    """Saved files name this function, so it keeps its name, place and parameters."""
    weight = Float8Weight(data.view(stored_as), scale, *context)
    return torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight


def quantized(values: Tensor, block: Block, stored_as: torch.dtype, rounding: str = "none") -> tuple[Tensor, Tensor]:
    """The data and scales for a matrix or a stack of matrices."""
    if values.dim() > 2:
        data, scales = zip(*(quantized(matrix, block[1:], stored_as, rounding) for matrix in values))
        return torch.stack(data), torch.stack(scales)
    rows, columns = block
    if rows == WHOLE and columns != WHOLE:
        turned = quantized(values.t(), (columns, rows), stored_as, rounding)
        return turned[0].t().contiguous(), turned[1].t().contiguous()
    cast = Cast(stored_as, (rows, WHOLE if columns >= values.shape[1] else columns), rounding)
    if rows > 1 and cast.block[1] == WHOLE:
        cast = Cast(stored_as, (rows, values.shape[1]), rounding)
    matrix = quantize(values, cast)
    assert matrix.factor is not None
    return matrix.data.contiguous(), torch.atleast_2d(matrix.factor).contiguous()


def _scale_per_value(weight: Float8Weight) -> Tensor:
    """The scales, in a shape that broadcasts against the data."""
    scale = weight._scale
    for dim, extent in enumerate(weight._block):
        scale = spread(scale, dim, extent, weight._data.shape[dim])
    return scale


def _view_of(source: Float8Weight, data: Tensor, scale: Tensor, block: Block, is_part: bool = False) -> Float8Weight:
    with torch.inference_mode(source.is_inference()):  # PyTorch gives a view the version counter of its base.
        return Float8Weight(data, scale, block, source._dtype, source._emulate, source._is_part or is_part)


def _alias(weight: Float8Weight) -> Float8Weight:
    return _view_of(weight, weight._data, weight._scale, weight._block)


def _permute(weight: Float8Weight, dims: Sequence[int]) -> Float8Weight:
    block = tuple(weight._block[dim] for dim in dims)
    return _view_of(weight, weight._data.permute(*dims), weight._scale.permute(*dims), block)


def _transpose(weight: Float8Weight, first: int = 0, second: int = -1) -> Float8Weight:
    dims = list(range(weight.dim()))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return _permute(weight, dims)


def _part(op: OpOverload, weight: Float8Weight, *args: object, **kwargs: object) -> object:
    """Any other view is taken of the data, and of the scales spread to the data's shape."""
    if op in (aten.view.dtype, aten.as_strided.default):
        return op(weight.dequantize(), *args, **kwargs)
    scales = _scale_per_value(weight).expand(weight.shape)
    scales = scales.contiguous() if op is aten.view.default else scales

    def join(data: Tensor, scale: Tensor) -> Float8Weight:
        block = tuple(WHOLE if stride == 0 else 1 for stride in scale.stride())
        once = tuple(slice(None if extent else 1) for extent in block)
        return _view_of(weight, data, scale[once], block, is_part=True)

    data, scales = op(weight._data, *args, **kwargs), op(scales, *args, **kwargs)
    return join(data, scales) if isinstance(data, Tensor) else list(map(join, data, scales))


def _converted(
    weight: Float8Weight, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> Float8Weight | None:
    """A new floating dtype changes only what the weight passes for."""
    if dtype is not None and (not dtype.is_floating_point or dtype.itemsize == 1):
        return None
    data, scale = (part.to(device or part.device, copy=True) for part in (weight._data, weight._scale))
    return Float8Weight(data, scale, weight._block, dtype or weight._dtype, weight._emulate, weight._is_part)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    if not isinstance(target, Float8Weight) or target._is_part:
        return None
    if isinstance(source, Float8Weight) and layout_of(source) == layout_of(target):
        data, scale = source._data, source._scale
    else:
        values = source.dequantize() if isinstance(source, Float8Weight) else source
        data, scale = quantized(values.expand(target.shape), target._block, target._data.dtype)
    target._data.copy_(data)
    target._scale.copy_(scale)
    return target


def layout_of(weight: Float8Weight) -> tuple[object, ...]:
    return weight._data.shape, weight._data.dtype, weight._block


def _product(x: Tensor, weight: Tensor, transposed: bool, bias: Tensor | None) -> Tensor | None:
    """`x @ weight + bias`, or None for a call that is unusual or wrong."""
    if not isinstance(weight, Float8Weight) or isinstance(x, Float8Weight) or len(weight._block) != 2 or not x.dim():
        return None
    rows, columns = weight._block
    if transposed:
        matrix = ScaledMatrix(weight._data, weight._scale, (rows, columns))
    else:
        matrix = ScaledMatrix(weight._data.t(), weight._scale.t(), (columns, rows))
    outputs, inputs = matrix.data.shape
    if x.shape[-1] != inputs:
        return None
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        x = autocast_input(x)
        with torch.autocast(device, enabled=False):
            result = weight_product(x.reshape(-1, inputs), matrix, weight._emulate)
    elif x.dtype is weight._dtype:
        result = weight_product(x.reshape(-1, inputs), matrix, weight._emulate)
    else:
        return None
    return (result if bias is None else result + bias).to(x.dtype).view(*x.shape[:-1], outputs)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return _product(input, weight, True, bias)


def _addmm(input: Tensor | None, mat1: Tensor, mat2: Tensor, **unusual: object) -> Tensor | None:
    return None if unusual or mat1.dim() != 2 else _product(mat1, mat2, False, input)


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: object = None, max_norm: object = None, *_: object, **__: object
) -> Tensor | None:
    if not isinstance(weight, Float8Weight) or max_norm is not None:
        return None
    values, scale, (rows, columns) = F.embedding(input, weight._data).float(), weight._scale, weight._block
    scale = scale[0] if rows == WHOLE else F.embedding(input if rows == 1 else input // rows, scale)
    return (values * spread(scale, -1, columns, values.shape[-1])).to(weight._dtype)


_FUNCTIONS: dict[object, Callable[..., Tensor | None]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    torch.addmm: _addmm,
}
_OPERATORS: dict[OpOverload, Callable[..., Tensor | None]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.clone.default: _converted,
    aten._to_copy.default: _converted,
    aten.copy_.default: _copy,
    aten.mm.default: lambda x, weight: _addmm(None, x, weight),
    aten.addmm.default: _addmm,
    aten.embedding.default: lambda weight, indices, *_: _embedding(indices, weight),
}

torch.serialization.add_safe_globals([_restore])
