"""What forward-mode autodiff asks of the dispatcher: duals, and tangents that are known to be zero.

PyTorch gives an operand without a tangent a ZeroTensor. A few kernels skip such an operand, so that it makes no NaN
of an infinity beside it. Here a ZeroTensor is a tensor of zeros that the tape remembers, and the same kernels skip it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.core.layout import dense_strides
from firesteel.core.registry import define, recording
from firesteel.core.size import identity
from firesteel.torch_private.rewriting import Operator
from firesteel.tracing.recording.dispatch import OperatorDispatcher
from firesteel.tracing.recording.memory import value_of
from firesteel.tracing.recording.natives import handles
from firesteel.tracing.recording.recorder import Recorder

aten = torch.ops.aten


@handles("_make_dual")
def _make_dual(rec: Recorder, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
    rec.tape.has_duals = True
    return function(*args, **kwargs)


@recording(aten._make_dual.default, aten._fw_primal.default)
def _primal(d: OperatorDispatcher, tensor: torch.Tensor, *tangent_and_level: object) -> object:
    return d.record(aten.alias.default, tensor)


def _same_extent(d: OperatorDispatcher, op: Operator, args: Sequence[torch.Tensor], kwargs: object) -> bool:
    """Where it is not known, PyTorch copies the tangent into its primal's layout."""
    a, b = (value_of(tensor).storage.root.spec for tensor in args)
    return bool(identity(a.offset + a.span) == identity(b.offset + b.span))


define(aten._has_same_storage_numel.default, answer=_same_extent)


@recording(aten._new_zeros_with_same_feature_meta.default)
def _zeros_laid_out_as(
    d: OperatorDispatcher, tangent: torch.Tensor, primal: torch.Tensor, *, self_num_batch_dims: int = 0
) -> object:
    """Zeros with the layout of `primal`, once for each index of the leading dimensions of `tangent`."""
    spec, batch = value_of(primal).spec, tangent.shape[:self_num_batch_dims]
    root, options = value_of(primal).storage.root.spec, {"dtype": spec.dtype, "device": spec.device}
    if spec.is_contiguous and identity(spec.offset) == 0:
        return d.record(aten.zeros.default, [*batch, *spec.sizes], **options)
    extent = (root.offset + root.span) * root.dtype.itemsize // spec.dtype.itemsize
    strides = [*dense_strides([*batch, extent])[:-1], *spec.strides]
    memory = d.record(aten.zeros.default, [*batch, extent], **options)
    return d.record(aten.as_strided.default, memory, [*batch, *spec.sizes], strides, spec.offset)


@recording(aten._efficientzerotensor.default)
def _zero_tensor(d: OperatorDispatcher, *args: Any, **kwargs: Any) -> object:
    made = d.record(aten.zeros.default, *args, **kwargs)
    d.tape.zeros.add(value_of(made).storage.node)
    return made


def _is_zero(d: OperatorDispatcher, operand: object) -> bool:
    return bool(d.tape.zeros) and isinstance(operand, torch.Tensor) and value_of(operand).storage.node in d.tape.zeros


def _zero_result(d: OperatorDispatcher, op: Operator, *args: object) -> object:
    result = d.tape.call(op, *map(d.read, args)).result
    return _zero_tensor(d, result.sizes, dtype=result.dtype, device=result.device)


@recording(aten.mul.Tensor, aten.mul.Scalar)
def _multiply(d: OperatorDispatcher, a: object, b: object) -> object:
    return _zero_result(d, aten.mul.Tensor, a, b) if _is_zero(d, a) or _is_zero(d, b) else NotImplemented


@recording(aten.div.Tensor, aten.div.Scalar)
def _divide(d: OperatorDispatcher, a: object, b: object) -> object:
    return _zero_result(d, aten.div.Tensor, a, b) if _is_zero(d, a) and not _is_zero(d, b) else NotImplemented


@recording(aten.add.Tensor, aten.sub.Tensor)
def _add(d: OperatorDispatcher, a: object, b: object, **alpha: object) -> object:
    return _zero_result(d, aten.add.Tensor, a, b) if _is_zero(d, a) and _is_zero(d, b) else NotImplemented


@recording(aten.mm.default)
def _matrix_product(d: OperatorDispatcher, a: torch.Tensor, b: torch.Tensor) -> object:
    """Eager multiplies by the zeros, so a row with an infinity or a NaN gives NaN. A sum finds the same rows."""
    if _is_zero(d, a) == _is_zero(d, b):
        return NotImplemented
    sizes = d.tape.call(aten.mm.default, d.read(a), d.read(b)).result.sizes
    other, dim = (b, 0) if _is_zero(d, a) else (a, 1)
    sums = d.tape.call(aten.sum.dim_IntList, d.tape.call(aten.mul.Scalar, d.read(other), 0), [dim], True)
    whole = d.tape.call(aten.expand.default, sums, sizes)
    return d.fakes_for(d.tape.call(aten.clone.default, whole, memory_format=torch.contiguous_format))
