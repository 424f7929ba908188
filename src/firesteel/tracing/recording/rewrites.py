"""Operators that are not recorded as they come: a rule returns the result, or NotImplemented for the usual way."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.core.layout import Spec, dense_strides
from firesteel.core.registry import define, recording
from firesteel.core.size import SYMBOLIC, TracedSize, identity
from firesteel.core.trees import mapped
from firesteel.torch_private import fakes
from firesteel.torch_private.rewriting import Operator
from firesteel.tracing.recording import miniature
from firesteel.tracing.recording.dispatch import OperatorDispatcher
from firesteel.tracing.recording.errors import Unsupported
from firesteel.tracing.recording.functional_twins import in_grad_mode
from firesteel.tracing.recording.memory import TracedStorage, check_overlap, has_value, value_of

aten = torch.ops.aten

Rule = Callable[..., Any]


def _ask_pytorch(dispatcher: OperatorDispatcher, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return dispatcher.mode.by_pytorch(op, args, kwargs)


def _answer(question: Callable[..., Any]) -> Rule:
    return lambda dispatcher, op, args, kwargs: question(*args)


def _run(dispatcher: OperatorDispatcher, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with fakes.plain_kernels():
        return op(*args, **kwargs)


# Operators that compute nothing, and so are answered without being recorded.
define(torch.ops.prim.device.default, answer=_answer(lambda tensor: tensor.device))
define(torch.ops.prim.layout.default, answer=lambda *_: torch.strided)
define(aten.is_pinned.default, answer=lambda *_: False)
define(aten.is_same_size.default, answer=_answer(lambda a, b: a.shape == b.shape))
define(aten.sym_size.int, answer=_answer(torch.Tensor.size))
define(aten.sym_stride.int, answer=_answer(torch.Tensor.stride))
# C++ that has no use for symbols asks these, which fixes the sizes. It may do so from inside a transform.
define(aten.size.default, answer=_answer(lambda tensor: tuple(map(int, tensor.shape))))
define(aten.stride.default, answer=_answer(lambda tensor: tuple(map(int, tensor.stride()))))
define(aten._fused_sdp_choice.default, answer=_ask_pytorch)
define(torch.ops.profiler._record_function_enter_new.default, answer=_run)
define(torch.ops.profiler._record_function_exit._RecordFunction, answer=_run)


@recording(aten.lift_fresh.default, aten.lift_fresh_copy.default)
def _constant(d: OperatorDispatcher, tensor: torch.Tensor) -> object:
    if has_value(tensor):
        return NotImplemented
    with fakes.plain_kernels():
        data = tensor.clone()
    return d.fakes_for(d.tape.call(aten.clone.default, d.tape.constant(data, Spec.of(data))))


@recording(aten._unsafe_view.default, aten._reshape_alias.default)
def _plain_view(d: OperatorDispatcher, tensor: torch.Tensor, size: Sequence[TracedSize], stride: Any = None) -> object:
    return d.record(aten.view.default, tensor, size)


@recording(aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
def _plain_split(d: OperatorDispatcher, tensor: torch.Tensor, sizes: Sequence[TracedSize], dim: int = 0) -> object:
    return d.record(aten.split_with_sizes.default if isinstance(sizes, list) else aten.split.Tensor, tensor, sizes, dim)


@recording(aten.detach_.default)
def _no_data(d: OperatorDispatcher, tensor: torch.Tensor) -> object:
    return tensor


@recording(aten.copy_.default)
def _copy(d: OperatorDispatcher, target: torch.Tensor, source: Any, non_blocking: bool = False) -> object:
    spec = value_of(target).spec
    if not isinstance(source, torch.Tensor):
        return _fill(d, target, source)
    check_overlap(target, source)
    new = d.read(source)
    if [*map(identity, new.result.sizes)] != [*map(identity, spec.sizes)]:
        new = d.tape.call(aten.expand.default, new, spec.sizes)
    if new.result.dtype != spec.dtype or new.result.device != spec.device:
        return d.store(target, d.tape.call(aten._to_copy.default, new, dtype=spec.dtype, device=spec.device))
    return d.store(target, d.tape.call(aten.clone.default, new))


@recording(aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
def _fill(d: OperatorDispatcher, target: torch.Tensor, value: Any = 0) -> object:
    """Unlike other writes, eager lets these go to an expanded tensor."""
    whole = target
    for dim, step in enumerate(value_of(target).spec.strides):
        if identity(step) == 0:
            target = d.record(aten.slice.Tensor, target, dim, 0, 1)
    spec = value_of(target).spec
    if not isinstance(value, torch.Tensor):
        d.store(target, d.tape.call(aten.full.default, spec.sizes, value, dtype=spec.dtype, device=spec.device))
    elif value.dim() == 0:
        _copy(d, target, d.record(aten.clone.default, value))
    else:
        raise RuntimeError(
            f"fill_ only supports 0-dimension value tensor but got tensor with {value.dim()} dimensions."
        )
    return whole


@recording(aten.polygamma_.default)
def _polygamma(d: OperatorDispatcher, target: torch.Tensor, n: int) -> object:
    return d.store(target, d.tape.call(aten.polygamma.default, n, d.read(target)))


@recording(aten.resize_.default)
def _resize(
    d: OperatorDispatcher,
    tensor: torch.Tensor,
    size: Sequence[TracedSize],
    *,
    memory_format: torch.memory_format | None = None,
) -> object:
    value = value_of(tensor)
    if [*map(identity, size)] == [*map(identity, value.spec.sizes)] and memory_format is None:
        return tensor
    if value.spec.is_empty and value.storage.root.spec.is_empty:
        options = {"dtype": tensor.dtype, "device": tensor.device, "memory_format": memory_format}
        return d.rebind(tensor, TracedStorage(d.tape.call(aten.empty.memory_format, size, **options)).root)
    if memory_format not in (None, torch.contiguous_format):
        return NotImplemented
    return d.rebind(tensor, value_of(d.record(aten.as_strided.default, tensor, size, dense_strides(size))))


@recording(aten.resize_as_.default)
def _resize_as(
    d: OperatorDispatcher,
    tensor: torch.Tensor,
    other: torch.Tensor,
    *,
    memory_format: torch.memory_format | None = None,
) -> object:
    return _resize(d, tensor, other.shape, memory_format=memory_format)


@recording(aten.set_.source_Tensor)
def _set(d: OperatorDispatcher, tensor: torch.Tensor, source: torch.Tensor) -> object:
    value = value_of(source)
    return d.rebind(tensor, value.view(value.spec))


@recording(aten.native_batch_norm.default)
def _batch_norm(
    d: OperatorDispatcher,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor | None,
    var: torch.Tensor | None,
    training: bool,
    *rest: Any,
) -> object:
    """Its schema hides that it writes the running statistics."""
    if not training or mean is None:
        return NotImplemented
    return d.record(aten._native_batch_norm_legit.default, x, weight, bias, mean, var, training, *rest)


@recording(aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)
def _library_batch_norm(d: OperatorDispatcher, x: torch.Tensor, *args: Any) -> object:
    results = d.record(aten.native_batch_norm.default, x, *args)
    return (*results, d.record(aten.empty.memory_format, [0], dtype=torch.uint8, device=x.device))


@recording(aten.cudnn_batch_norm_backward.default)
def _library_batch_norm_backward(d: OperatorDispatcher, x: torch.Tensor, grad: torch.Tensor, *args: Any) -> object:
    *statistics, eps, _ = args
    return d.record(aten.native_batch_norm_backward.default, grad, x, *statistics, True, eps, [True, True, True])


@recording(aten.mkldnn_rnn_layer.default)
def _rnn_layer(d: OperatorDispatcher, *args: Any) -> object:
    """Only in grad mode does it make a workspace for backward, of a size that only the kernel knows."""
    if not torch.is_grad_enabled():
        return NotImplemented
    op, nodes = in_grad_mode(aten.mkldnn_rnn_layer.default), mapped(d.read, args)
    fixed = mapped(lambda a: value_of(a).spec.specialised() if isinstance(a, torch.Tensor) else a, args)
    try:
        return d.fakes_for(d.tape.append(op, nodes, {}, miniature.run_on_blanks(op, fixed, {})))
    except miniature.NoAnswer:
        raise Unsupported("unsupported-operator", "an LSTM layer is too large to size its workspace") from None


@recording(aten._assert_scalar.default)
def _assert_scalar(d: OperatorDispatcher, condition: Any, message: str) -> None:
    if isinstance(condition, SYMBOLIC):
        d.tape.symbols.check(d.tape.symbols.arithmetic(bool, condition), message)
    elif not condition:
        raise RuntimeError(message)


@recording(aten._assert_tensor_metadata.default)
def _assert_metadata(d: OperatorDispatcher, *args: Any, **kwargs: Any) -> None:
    d.mode.by_pytorch(aten._assert_tensor_metadata.default, args, kwargs)


@recording(aten._assert_async.default, aten._assert_async.msg)
def _assert_tensor(d: OperatorDispatcher, tensor: torch.Tensor, message: str = "assertion failed") -> None:
    d.tape.append(aten._assert_async.msg, (d.read(tensor), message), {}, None, effect=True)


@recording(aten._linalg_check_errors.default)
def _check_linalg(d: OperatorDispatcher, *args: Any, **kwargs: Any) -> None:
    d.tape.append(aten._linalg_check_errors.default, mapped(d.read, args), kwargs, None, effect=True)
