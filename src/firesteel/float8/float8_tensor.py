"""A tensor that is stored in float8 with a scale, and passes for one of higher precision."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from firesteel.float8.casts import FORMAT_MAX, WHOLE, ScaledMatrix, amax_of, scale_and_cast
from firesteel.float8.products import product
from firesteel.torch_private.float8 import OpOverload, no_torch_function, wrapper_like

aten = torch.ops.aten


class Float8Tensor(Tensor):
    """Stands for `_data / _scale`, and reports the dtype of the tensor that it was made from.

    It can be viewed, transposed, copied, summed and multiplied by a matrix. For anything else, call
    `to_original_precision()`. Gradients pass through both conversions unchanged.
    """

    _data: Tensor
    _scale: Tensor
    _orig_dtype: torch.dtype
    _emulate: bool

    __torch_function__ = no_torch_function

    def __new__(cls, data: Tensor, scale: Tensor, orig_dtype: torch.dtype, emulate: bool = False) -> Self:
        self = wrapper_like(cls, data, orig_dtype)
        self._data = data
        self._scale = scale
        self._orig_dtype = orig_dtype
        self._emulate = emulate
        return self

    @staticmethod
    def to_float8(
        tensor: Tensor,
        scale: Tensor,
        float8_dtype: torch.dtype,
        amax_buffer: Tensor | None = None,
        emulate: bool = False,
    ) -> "Float8Tensor":
        """Cast `tensor * scale`, saturating finite values. `amax_buffer`, if given, receives the largest magnitude."""
        if float8_dtype not in FORMAT_MAX:
            raise ValueError(f"float8_dtype must be a float8 dtype, not {float8_dtype}")
        if amax_buffer is not None:
            amax_buffer.copy_(amax_of(tensor.detach()))
        scale = scale.detach().float()
        if scale.numel() == 1:
            scale = scale.reshape(())
        elif scale.dim() != tensor.dim():
            scale = scale[(None,) * (tensor.dim() - scale.dim())]
        return ToFloat8.apply(tensor, scale.clone(), float8_dtype, emulate)

    def to_original_precision(self) -> Tensor:
        return _FromFloat8.apply(self)

    def __repr__(self) -> str:  # type: ignore[override]
        with torch.no_grad():
            return f"Float8Tensor({dequantize(self)}, float8_dtype={self._data.dtype}, scale={self._scale})"

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        # As bytes, since plain pickle cannot load a float8 tensor.
        data = self._data
        settings = (data.dtype, self._orig_dtype, self._emulate, self.requires_grad)
        return _restore, (data.view(torch.uint8), self._scale, *settings)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.dtype, bool]]:
        return ["_data", "_scale"], (self._orig_dtype, self._emulate)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[torch.dtype, bool], outer_size: object, outer_stride: object
    ) -> "Float8Tensor":
        return Float8Tensor(inner["_data"], inner["_scale"], *context)

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        handler = _HANDLERS.get(op)
        if handler is None:
            raise NotImplementedError(f"a Float8Tensor does not support {op}: call to_original_precision() first")
        return handler(op, *args, **(kwargs or {}))


def _restore(
    data: Tensor, scale: Tensor, dtype: torch.dtype, orig_dtype: torch.dtype, emulate: bool, requires_grad: bool
) -> Float8Tensor:
    """Saved files name this function, so it keeps its name, place and parameters."""
    tensor = Float8Tensor(data.view(dtype), scale, orig_dtype, emulate)
    tensor.requires_grad_(requires_grad)
    return tensor


class ToFloat8(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scale: Tensor, dtype: torch.dtype, emulate: bool) -> Float8Tensor:
        return Float8Tensor(scale_and_cast(tensor, scale, dtype), scale, tensor.dtype, emulate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad, None, None, None


class _FromFloat8(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Float8Tensor) -> Tensor:
        return dequantize(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def dequantize(tensor: Tensor) -> Tensor:
    """The values that a Float8Tensor stands for; any other tensor as it is."""
    if not isinstance(tensor, Float8Tensor):
        return tensor
    return (tensor._data.float() / tensor._scale).to(tensor._orig_dtype).reshape(tensor.shape)


def _like(source: Float8Tensor, data: Tensor, scale: Tensor) -> Float8Tensor:
    return Float8Tensor(data, scale, source._orig_dtype, source._emulate)


def _alias(op: OpOverload, tensor: Float8Tensor) -> Float8Tensor:
    return _like(tensor, op(tensor._data), tensor._scale)


def _view(op: OpOverload, tensor: Float8Tensor, *args: object, **kwargs: object) -> Tensor | list[Float8Tensor]:
    if tensor._scale.numel() != 1:
        raise NotImplementedError(f"{op} needs a Float8Tensor with one scale: call to_original_precision() first")
    data = op(tensor._data, *args, **kwargs)
    if isinstance(data, Tensor):
        return _like(tensor, data, tensor._scale)
    return [_like(tensor, part, tensor._scale) for part in data]


def _permute(op: OpOverload, tensor: Float8Tensor, *args: object) -> Float8Tensor:
    scale = tensor._scale
    return _like(tensor, op(tensor._data, *args), scale if scale.numel() == 1 else op(scale, *args))


def _clone(op: OpOverload, tensor: Float8Tensor, **kwargs: object) -> Float8Tensor:
    return _like(tensor, op(tensor._data, **kwargs), tensor._scale.clone())


def _convert(op: OpOverload, tensor: Float8Tensor, dtype: torch.dtype | None = None, **kwargs: object) -> Tensor:
    """A new floating dtype changes only what the tensor passes for, as autocast expects."""
    if dtype is not None and (not dtype.is_floating_point or dtype in FORMAT_MAX):
        return op(dequantize(tensor), dtype=dtype, **kwargs)
    data = op(tensor._data, **kwargs)
    return Float8Tensor(data, tensor._scale.to(data.device, copy=True), dtype or tensor._orig_dtype, tensor._emulate)


def _copy(op: OpOverload, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, Float8Tensor):
        return op(target, dequantize(source), non_blocking)
    # Views share their base's scale, so replacing it through one would rescale values that are not being written.
    op(target._data, scale_and_cast(dequantize(source), target._scale, target._data.dtype), non_blocking)
    return target


def _dequantized(op: OpOverload, *args: Tensor, **kwargs: object) -> object:
    return op(*map(dequantize, args), **kwargs)


def _as_operand(matrix: Tensor) -> ScaledMatrix | None:
    """The matrix as an operand, if it is float8 and its scales are constant along its rows."""
    if not isinstance(matrix, Float8Tensor):
        return None
    if matrix._scale.numel() == 1:
        return ScaledMatrix(matrix._data, matrix._scale.reciprocal().reshape(()))
    return ScaledMatrix(matrix._data, matrix._scale.reciprocal(), (1, WHOLE)) if matrix._scale.shape[1] == 1 else None


def _mm(op: OpOverload, a: Tensor, b: Tensor) -> Tensor:
    if isinstance(a, Float8Tensor) and isinstance(b, Float8Tensor):
        if (left := _as_operand(a)) is not None and (right := _as_operand(b.t())) is not None:
            return product(left, right, a.dtype, emulate=a._emulate or b._emulate)
    return torch.mm(dequantize(a), dequantize(b))


def _addmm(op: OpOverload, bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    result = _mm(op, a, b) if alpha == 1 else _mm(op, a, b) * alpha
    return torch.add(result, dequantize(bias), alpha=beta) if beta else result


_VIEWS = (
    *(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.as_strided.default),
    *(aten.slice.Tensor, aten.select.int, aten.split.Tensor, aten.expand.default),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
_HANDLERS: dict[OpOverload, Callable[..., object]] = {
    **dict.fromkeys(_VIEWS, _view),
    **dict.fromkeys((aten.detach.default, aten.alias.default), _alias),
    **dict.fromkeys((aten.t.default, aten.transpose.int, aten.permute.default), _permute),
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList, aten.equal.default), _dequantized),
    aten.clone.default: _clone,
    aten._to_copy.default: _convert,
    aten.copy_.default: _copy,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
}

torch.serialization.add_safe_globals([_restore])
