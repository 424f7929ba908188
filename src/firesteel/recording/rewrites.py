"""Operators that are not recorded as they come: a rule returns the result, or NotImplemented for the usual way."""

import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from firesteel.recording import miniature
from firesteel.recording.errors import Unsupported
from firesteel.recording.memory import Storage, check_overlap, has_value, value_of
from firesteel.recording.operators import in_grad_mode
from firesteel.recording.specs import SYMBOLIC, Spec, dense_strides, identity, mapped
from firesteel.torch_private import fakes

if TYPE_CHECKING:
    from firesteel.recording.dispatch import Dispatcher

aten = torch.ops.aten

Rule = Callable[..., Any]
REWRITES: dict[Any, Rule] = {}


def _rewrites(*ops: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        REWRITES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _ask_meta(dispatcher: "Dispatcher", op: Any, args: Any, kwargs: Any) -> Any:
    return dispatcher.mode.by_meta_kernel(op, args, kwargs)


def _ask_pytorch(dispatcher: "Dispatcher", op: Any, args: Any, kwargs: Any) -> Any:
    return dispatcher.mode.by_pytorch(op, args, kwargs)


def _run(dispatcher: "Dispatcher", op: Any, args: Any, kwargs: Any) -> Any:
    with fakes.plain_kernels():
        return op(*args, **kwargs)


# Operators that compute nothing, and so are answered without being recorded.
QUERIES: dict[Any, Rule] = {
    torch.ops.prim.device.default: lambda dispatcher, op, args, kwargs: args[0].device,
    torch.ops.prim.layout.default: lambda *_: torch.strided,
    aten.is_pinned.default: lambda *_: False,
    aten.is_same_size.default: lambda dispatcher, op, args, kwargs: args[0].shape == args[1].shape,
    aten.sym_size.int: lambda dispatcher, op, args, kwargs: args[0].size(args[1]),
    aten.sym_stride.int: lambda dispatcher, op, args, kwargs: args[0].stride(args[1]),
    aten._has_same_storage_numel.default: _ask_meta,
    aten._fused_sdp_choice.default: _ask_pytorch,
    torch.ops.profiler._record_function_enter_new.default: _run,
    torch.ops.profiler._record_function_exit._RecordFunction: _run,
}


@_rewrites(aten.lift_fresh.default, aten.lift_fresh_copy.default)
def _constant(d: "Dispatcher", tensor: torch.Tensor) -> Any:
    if has_value(tensor):
        return NotImplemented
    with fakes.plain_kernels():
        data = tensor.clone()
    return d.fakes_for(d.tape.call(aten.clone.default, d.tape.constant(data, Spec.of(data))))


@_rewrites(aten._unsafe_view.default, aten._reshape_alias.default)
def _plain_view(d: "Dispatcher", tensor: torch.Tensor, size: Any, stride: Any = None) -> Any:
    return d.record(aten.view.default, tensor, size)


@_rewrites(aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
def _plain_split(d: "Dispatcher", tensor: torch.Tensor, sizes: Any, dim: int = 0) -> Any:
    return d.record(aten.split_with_sizes.default if isinstance(sizes, list) else aten.split.Tensor, tensor, sizes, dim)


@_rewrites(aten._efficientzerotensor.default)
def _plain_zeros(d: "Dispatcher", *args: Any, **kwargs: Any) -> Any:
    return d.record(aten.zeros.default, *args, **kwargs)


@_rewrites(aten.detach_.default)
def _no_data(d: "Dispatcher", tensor: torch.Tensor) -> Any:
    return tensor


@_rewrites(aten.copy_.default)
def _copy(d: "Dispatcher", target: torch.Tensor, source: Any, non_blocking: bool = False) -> Any:
    spec = value_of(target).spec
    if not isinstance(source, torch.Tensor):
        return _fill(d, target, source)
    check_overlap(target, source)
    new = d.read(source)
    if [*map(identity, new.result.size)] != [*map(identity, spec.size)]:
        new = d.tape.call(aten.expand.default, new, spec.size)
    if new.result.dtype != spec.dtype or new.result.device != spec.device:
        return d.store(target, d.tape.call(aten._to_copy.default, new, dtype=spec.dtype, device=spec.device))
    return d.store(target, d.tape.call(aten.clone.default, new))


@_rewrites(aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
def _fill(d: "Dispatcher", target: torch.Tensor, value: Any = 0) -> Any:
    """Unlike other writes, eager lets these go to an expanded tensor."""
    whole = target
    for dim, step in enumerate(value_of(target).spec.stride):
        if identity(step) == 0:
            target = d.record(aten.slice.Tensor, target, dim, 0, 1)
    spec = value_of(target).spec
    if not isinstance(value, torch.Tensor):
        d.store(target, d.tape.call(aten.full.default, spec.size, value, dtype=spec.dtype, device=spec.device))
    elif value.dim() == 0:
        _copy(d, target, d.record(aten.clone.default, value))
    else:
        raise RuntimeError(
            f"fill_ only supports 0-dimension value tensor but got tensor with {value.dim()} dimensions."
        )
    return whole


@_rewrites(aten.bernoulli_.float)
def _bernoulli(d: "Dispatcher", target: torch.Tensor, p: float = 0.5, *, generator: Any = None) -> Any:
    return NotImplemented if generator else d.store(target, d.tape.call(aten.bernoulli.p, d.read(target), p))


@_rewrites(aten.polygamma_.default)
def _polygamma(d: "Dispatcher", target: torch.Tensor, n: int) -> Any:
    return d.store(target, d.tape.call(aten.polygamma.default, n, d.read(target)))


@_rewrites(aten.resize_.default)
def _resize(d: "Dispatcher", tensor: torch.Tensor, size: Any, *, memory_format: Any = None) -> Any:
    value = value_of(tensor)
    if [*map(identity, size)] == [*map(identity, value.spec.size)] and memory_format is None:
        return tensor
    if value.spec.is_empty and value.storage.root.spec.is_empty:
        options = {"dtype": tensor.dtype, "device": tensor.device, "memory_format": memory_format}
        return d.rebind(tensor, Storage(d.tape.call(aten.empty.memory_format, size, **options)).root)
    if memory_format not in (None, torch.contiguous_format):
        return NotImplemented
    return d.rebind(tensor, value_of(d.record(aten.as_strided.default, tensor, size, dense_strides(size))))


@_rewrites(aten.resize_as_.default)
def _resize_as(d: "Dispatcher", tensor: torch.Tensor, other: torch.Tensor, *, memory_format: Any = None) -> Any:
    return _resize(d, tensor, other.shape, memory_format=memory_format)


@_rewrites(aten.set_.source_Tensor)
def _set(d: "Dispatcher", tensor: torch.Tensor, source: torch.Tensor) -> Any:
    value = value_of(source)
    return d.rebind(tensor, value.view(value.spec))


@_rewrites(aten.native_batch_norm.default)
def _batch_norm(
    d: "Dispatcher", x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *rest: Any
) -> Any:
    """Its schema hides that it writes the running statistics."""
    if not training or mean is None:
        return NotImplemented
    return d.record(aten._native_batch_norm_legit.default, x, weight, bias, mean, var, training, *rest)


@_rewrites(aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)
def _library_batch_norm(d: "Dispatcher", x: Any, *args: Any) -> Any:
    results = d.record(aten.native_batch_norm.default, x, *args)
    return (*results, d.record(aten.empty.memory_format, [0], dtype=torch.uint8, device=x.device))


@_rewrites(aten.cudnn_batch_norm_backward.default)
def _library_batch_norm_backward(d: "Dispatcher", x: Any, grad: Any, *args: Any) -> Any:
    *statistics, eps, _ = args
    return d.record(aten.native_batch_norm_backward.default, grad, x, *statistics, True, eps, [True, True, True])


@_rewrites(aten.mkldnn_rnn_layer.default)
def _rnn_layer(d: "Dispatcher", *args: Any) -> Any:
    """Only in grad mode does it make a workspace for backward, of a size that only the kernel knows."""
    if not torch.is_grad_enabled():
        return NotImplemented
    op, nodes = in_grad_mode(aten.mkldnn_rnn_layer.default), mapped(d.read, args)
    fixed = mapped(lambda a: value_of(a).spec.specialised() if isinstance(a, torch.Tensor) else a, args)
    try:
        return d.fakes_for(d.tape.append(op, nodes, {}, miniature.run_on_blanks(op, fixed, {})))
    except miniature.NoAnswer:
        raise Unsupported("unsupported-operator", "an LSTM layer is too large to size its workspace") from None


@_rewrites(aten._local_scalar_dense.default)
def _item(d: "Dispatcher", tensor: torch.Tensor) -> Any:
    node = d.read(tensor)
    if (known := d.evaluate(node)) is not None:
        with fakes.plain_kernels():
            return known.item()
    if tensor.dtype.is_complex:
        raise Unsupported("unsupported-operator", "item() of a complex tensor depends on data")
    return d.tape.call_once(aten._local_scalar_dense.default, node).result


@_rewrites(aten.equal.default, aten.allclose.default, aten.is_set_to.default)
def _python_bool(d: "Dispatcher", *args: Any, **kwargs: Any) -> Any:
    raise Unsupported("data-dependent-branch", "comparing two tensors gives a bool that depends on their data")


@_rewrites(aten.nonzero.default)
def _nonzero(d: "Dispatcher", tensor: torch.Tensor) -> Any:
    found = d.tape.call_once(aten.nonzero.default, d.read(tensor))
    return d.fakes_for(d.tape.call(aten.clone.default, found))


@_rewrites(aten.index.Tensor)
def _index_by_mask(d: "Dispatcher", tensor: torch.Tensor, indices: list[Any]) -> Any:
    """A mask becomes its `nonzero`, so that two tensors indexed by one mask have one size."""
    if not any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices):
        return NotImplemented
    expanded: list[Any] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            expanded.append(d.read(index))
            continue
        indexed = tensor.shape[len(expanded) :][: index.dim()]
        message = f"The shape of the mask {list(index.shape)} does not match the indexed tensor {list(tensor.shape)}"
        torch._check_index(len(indexed) == index.dim(), lambda: message)  # noqa: B023
        for mine, theirs in zip(indexed, index.shape):
            torch._check_index(mine == theirs, lambda: message)  # noqa: B023
        found = d.tape.call_once(aten.nonzero.default, d.read(index))
        expanded += [d.tape.call(aten.select.int, found, 1, dim) for dim in range(index.dim())]
    return d.fakes_for(d.tape.call(aten.index.Tensor, d.read(tensor), expanded))


def _depends_on_data(d: "Dispatcher", *numbers: Any) -> bool:
    return d.tape.symbolic and not all(map(d.tape.symbols.is_backed, numbers))


def _clamped(d: "Dispatcher", bound: Any, length: Any) -> Any:
    """A slice bound as Python reads it, between 0 and `length`, with no guard."""
    symbols = d.tape.symbols
    if not symbols.known(bound >= 0):
        wrapped = torch.sym_max(bound + length, 0)
        bound = (
            wrapped if symbols.known(bound < 0) else symbols.derive(torch.sym_ite, bound < 0, wrapped, bound, least=0)
        )
    return bound if symbols.known(bound <= length) else symbols.derive(torch.sym_min, bound, length, least=0)


def _bounds(d: "Dispatcher", length: Any, start: Any, end: Any, step: Any) -> tuple[Any, Any, Any]:
    """The clamped start and end of a slice, and how many elements it has."""
    symbols = d.tape.symbols
    if isinstance(step, SYMBOLIC):
        symbols.check(step > 0, "slice step must be positive")
    start = _clamped(d, start or 0 if type(start) is not torch.SymInt else start, length)
    end = length if end is None or identity(end) == sys.maxsize else _clamped(d, end, length)
    span = end - start
    if not symbols.known(span >= 0):
        span = symbols.derive(torch.sym_max, span, 0, least=0)
    count = span if identity(step) == 1 else symbols.derive(operator.floordiv, span + step - 1, step, least=0)
    return start, start + span, count


@_rewrites(aten.slice.Tensor)
def _slice(
    d: "Dispatcher", tensor: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    spec = value_of(tensor).spec
    if not spec.size or not _depends_on_data(d, start, end, step, tensor.size(dim)):
        return NotImplemented
    size, stride = list(spec.size), list(spec.stride)
    start, end, size[dim] = _bounds(d, size[dim], start, end, step)
    offset, stride[dim] = spec.offset + start * stride[dim], stride[dim] * step
    return d.view(aten.slice.Tensor, tensor, dim, start, end, step, spec=spec.viewed(size, stride, offset))


@_rewrites(aten.slice_backward.default)
def _slice_backward(d: "Dispatcher", grad: torch.Tensor, size: Any, dim: int, start: Any, end: Any, step: Any) -> Any:
    if not _depends_on_data(d, start, end, step, size[dim]):
        return NotImplemented
    start, end, _ = _bounds(d, size[dim], start, end, step)
    zeros = d.tape.call(aten.zeros.default, size, dtype=grad.dtype, device=grad.device)
    return d.fakes_for(d.tape.call(aten.slice_scatter.default, zeros, d.read(grad), dim, start, end, step))


def _position(d: "Dispatcher", index: Any, length: Any) -> Any:
    """An index between 0 and `length`, checked when the graph runs."""
    symbols = d.tape.symbols
    for condition in (index >= -length, index < length):
        if condition is not True:
            symbols.check(condition, "index out of range")
    return index if symbols.known(index >= 0) else symbols.derive(operator.mod, index, length, least=0)


@_rewrites(aten.select.int)
def _select(d: "Dispatcher", tensor: torch.Tensor, dim: int, index: Any) -> Any:
    spec = value_of(tensor).spec
    if not spec.size or not _depends_on_data(d, index, tensor.size(dim)):
        return NotImplemented
    size, stride = list(spec.size), list(spec.stride)
    index = _position(d, index, size.pop(dim))
    offset = spec.offset + index * stride.pop(dim)
    return d.view(aten.select.int, tensor, dim, index, spec=spec.viewed(size, stride, offset))


@_rewrites(aten.select_backward.default)
def _select_backward(d: "Dispatcher", grad: torch.Tensor, size: Any, dim: int, index: Any) -> Any:
    if not _depends_on_data(d, index, size[dim]):
        return NotImplemented
    zeros = d.tape.call(aten.zeros.default, size, dtype=grad.dtype, device=grad.device)
    return d.fakes_for(
        d.tape.call(aten.select_scatter.default, zeros, d.read(grad), dim, _position(d, index, size[dim]))
    )


@_rewrites(aten._assert_scalar.default)
def _assert_scalar(d: "Dispatcher", condition: Any, message: str) -> Any:
    if isinstance(condition, SYMBOLIC):
        d.tape.symbols.check(d.tape.symbols.arithmetic(bool, condition), message)
    elif not condition:
        raise RuntimeError(message)


@_rewrites(aten._assert_tensor_metadata.default)
def _assert_metadata(d: "Dispatcher", *args: Any, **kwargs: Any) -> Any:
    d.mode.by_pytorch(aten._assert_tensor_metadata.default, args, kwargs)


@_rewrites(aten._assert_async.default, aten._assert_async.msg)
def _assert_tensor(d: "Dispatcher", tensor: torch.Tensor, message: str = "assertion failed") -> Any:
    d.tape.append(aten._assert_async.msg, (d.read(tensor), message), {}, None, effect=True)


@_rewrites(aten._linalg_check_errors.default)
def _check_linalg(d: "Dispatcher", *args: Any, **kwargs: Any) -> Any:
    d.tape.append(aten._linalg_check_errors.default, mapped(d.read, args), kwargs, None, effect=True)
