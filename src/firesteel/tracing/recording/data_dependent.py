"""Rules for operators whose results, or whose results' sizes, depend on the data in a tensor."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.core.registry import recording
from firesteel.core.size import TracedSize, identity
from firesteel.core.trees import mapped
from firesteel.torch_private import fakes
from firesteel.tracing.recording import miniature
from firesteel.tracing.recording.dispatch import OperatorDispatcher
from firesteel.tracing.recording.errors import GUESS, Unsupported
from firesteel.tracing.recording.memory import value_of
from firesteel.tracing.recording.tape import Node

aten = torch.ops.aten


@recording(aten._local_scalar_dense.default)
def _item(d: OperatorDispatcher, tensor: torch.Tensor) -> object:
    node = d.read(tensor)
    if (known := d.evaluate(node)) is not None:
        with fakes.plain_kernels():
            return known.item()
    if tensor.dtype.is_complex:
        raise Unsupported("unsupported-operator", "item() of a complex tensor depends on data")
    is_element = node.op is aten.select.int and type(node.args[2]) is int and len(node.args[0].result.sizes) == 1
    if is_element and (node.args[0], node.args[2]) in d.tape.elements:
        return d.tape.elements[node.args[0], node.args[2]]
    number = d.tape.call_once(aten._local_scalar_dense.default, node).result
    if is_element and d.tape.block is d.tape.top:
        d.tape.elements[node.args[0], node.args[2]] = number
    return number


@recording(aten.equal.default)
def _equal(d: OperatorDispatcher, a: torch.Tensor, b: torch.Tensor) -> object:
    """Only PyTorch's own composites get here, to validate arguments. The graph asserts that they find nothing amiss."""
    if a.shape != b.shape:
        return False
    same = d.tape.call(aten.all.default, d.tape.call(aten.eq.Tensor, d.read(a), d.read(b)))
    if (known := d.evaluate(same)) is not None:
        with fakes.plain_kernels():
            return known.item()
    expected = d.read(a).op not in (aten.le.Scalar, aten.lt.Scalar)  # "is it too small?"
    _assert_guess(d, same if expected else d.tape.call(aten.logical_not.default, same))
    return expected


def _assert_guess(d: OperatorDispatcher, truth: Node) -> None:
    if d.tape.block.backward:
        raise Unsupported("data-dependent-branch", "an operator's backward branches on the data in a tensor")
    d.tape.append(aten._assert_async.msg, (truth, GUESS), {}, None, effect=True)


@recording(aten.allclose.default, aten.is_set_to.default)
def _python_bool(d: OperatorDispatcher, *args: Any, **kwargs: Any) -> object:
    raise Unsupported("data-dependent-branch", "comparing two tensors gives a bool that depends on their data")


@recording(aten.linalg_lstsq.default)
def _least_squares(d: OperatorDispatcher, a: torch.Tensor, b: torch.Tensor, *args: Any, **kwargs: Any) -> object:
    """Some drivers give residuals only for a matrix of full rank, which the graph asserts."""
    op, specs = aten.linalg_lstsq.default, [value_of(t).spec.specialised() for t in (a, b)]
    try:
        result = miniature.run_on_blanks(op, (*specs, *args), kwargs, fills=(None,))
    except miniature.NoAnswer:
        return NotImplemented
    node = d.tape.append(op, mapped(d.tape.operand, (d.read(a), d.read(b), *args)), kwargs, result)
    if kwargs.get("driver") in ("gelsd", "gelss") and specs[0].sizes[-2] > specs[0].sizes[-1]:
        full = d.tape.call(aten.eq.Scalar, d.tape.item(node, 2), specs[0].sizes[-1])
        _assert_guess(d, d.tape.call(aten.all.default, full))
    return d.fakes_for(node)


@recording(aten.unique_consecutive.default)
def _unique_consecutive(
    d: OperatorDispatcher, tensor: torch.Tensor, inverse: bool = False, counts: bool = False, dim: Any = None
) -> object:
    """Its fake rule mistakes a negative `dim`."""
    if dim is None or not -tensor.dim() <= dim < 0:
        return NotImplemented
    return d.record(aten.unique_consecutive.default, tensor, inverse, counts, dim + tensor.dim())


@recording(aten._ctc_loss.default, aten._ctc_loss.Tensor)
def _ctc_loss(d: OperatorDispatcher, log_probs: torch.Tensor, *args: Any) -> object:
    spec = value_of(log_probs).spec
    steps, batch, _ = spec.sizes
    states = d.tape.symbols.env.unbacked(int, least=1)
    result = tuple(spec.viewed(size, size, 0).dense() for size in ([batch], [batch, steps, states]))
    op = aten._ctc_loss.Tensor if isinstance(args[1], torch.Tensor) else aten._ctc_loss.default
    node = d.tape.append(op, mapped(d.tape.operand, mapped(d.read, (log_probs, *args))), {}, result)
    d.tape.symbols.bind_results(node)
    return d.fakes_for(node)


@recording(aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor)
def _ctc_loss_backward(d: OperatorDispatcher, *args: Any) -> object:
    op = aten._ctc_loss_backward.Tensor if isinstance(args[3], torch.Tensor) else aten._ctc_loss_backward.default
    operands = mapped(d.tape.operand, mapped(d.read, args))
    return d.fakes_for(d.tape.append(op, operands, {}, value_of(args[1]).spec.dense()))


@recording(aten.nonzero.default)
def _nonzero(d: OperatorDispatcher, tensor: torch.Tensor) -> object:
    found = d.tape.call_once(aten.nonzero.default, d.read(tensor))
    return d.fakes_for(d.tape.call(aten.clone.default, found))


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@recording(aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
def _check_masks(d: OperatorDispatcher, tensor: torch.Tensor, indices: list[Any], *args: Any, **kwargs: Any) -> object:
    """The fake rules accept a mask of any size."""
    dim = 0
    for index in indices:
        if _is_mask(index):
            indexed = tensor.shape[dim : dim + index.dim()]
            message = f"The shape of the mask {list(index.shape)} does not match the tensor's, {list(tensor.shape)}"
            for fits in (len(indexed) == index.dim(), *map(operator.eq, indexed, index.shape)):
                if fits is not True:
                    fakes.check_index(fits, message.__str__)
        dim += index.dim() if _is_mask(index) else 1
    return NotImplemented


@recording(aten.index.Tensor)
def _index_by_mask(d: OperatorDispatcher, tensor: torch.Tensor, indices: list[Any]) -> object:
    """A mask becomes its `nonzero`, so that two tensors indexed by one mask have one size."""
    if not any(map(_is_mask, indices)):
        return NotImplemented
    _check_masks(d, tensor, indices)
    expanded: list[Any] = []
    for index in indices:
        if not _is_mask(index):
            expanded.append(d.read(index))
            continue
        found = d.tape.call_once(aten.nonzero.default, d.read(index))
        expanded += [d.tape.call(aten.select.int, found, 1, dim) for dim in range(index.dim())]
    return d.fakes_for(d.tape.call(aten.index.Tensor, d.read(tensor), expanded))


def _depends_on_data(d: OperatorDispatcher, *numbers: object) -> bool:
    return d.tape.symbolic and not all(map(d.tape.symbols.is_backed, numbers))


def _clamped(d: OperatorDispatcher, bound: Any, length: Any) -> Any:
    """A slice bound as Python reads it, between 0 and `length`, with no guard."""
    symbols = d.tape.symbols
    if not symbols.known(bound >= 0):
        wrapped = torch.sym_max(bound + length, 0)
        bound = (
            wrapped if symbols.known(bound < 0) else symbols.derive(torch.sym_ite, bound < 0, wrapped, bound, least=0)
        )
    return bound if symbols.known(bound <= length) else symbols.derive(torch.sym_min, bound, length, least=0)


def _bounds(d: OperatorDispatcher, length: Any, start: Any, end: Any, step: Any) -> tuple[Any, Any, Any]:
    """The clamped start and end of a slice, and how many elements it has."""
    symbols = d.tape.symbols
    if isinstance(step, torch.SymInt):
        symbols.check(step > 0, "slice step must be positive")
    start = _clamped(d, start or 0 if type(start) is not torch.SymInt else start, length)
    end = length if end is None or identity(end) == sys.maxsize else _clamped(d, end, length)
    span = end - start
    if not symbols.known(span >= 0):
        span = symbols.derive(torch.sym_max, span, 0, least=0)
    count = span if identity(step) == 1 else symbols.derive(operator.floordiv, span + step - 1, step, least=0)
    return start, start + span, count


@recording(aten.slice.Tensor)
def _slice(
    d: OperatorDispatcher, tensor: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> object:
    spec = value_of(tensor).spec
    if not spec.sizes or not _depends_on_data(d, start, end, step, tensor.size(dim)):
        return NotImplemented
    size, stride = list(spec.sizes), list(spec.strides)
    start, end, size[dim] = _bounds(d, size[dim], start, end, step)
    offset, stride[dim] = spec.offset + start * stride[dim], stride[dim] * step
    return d.view(aten.slice.Tensor, tensor, dim, start, end, step, spec=spec.viewed(size, stride, offset))


@recording(aten.slice_backward.default)
def _slice_backward(
    d: OperatorDispatcher, grad: torch.Tensor, size: Sequence[TracedSize], dim: int, start: Any, end: Any, step: Any
) -> object:
    if not _depends_on_data(d, start, end, step, size[dim]):
        return NotImplemented
    start, end, _ = _bounds(d, size[dim], start, end, step)
    zeros = d.tape.call(aten.zeros.default, size, dtype=grad.dtype, device=grad.device)
    return d.fakes_for(d.tape.call(aten.slice_scatter.default, zeros, d.read(grad), dim, start, end, step))


def _position(d: OperatorDispatcher, index: Any, length: Any) -> Any:
    """An index between 0 and `length`, checked when the graph runs."""
    symbols = d.tape.symbols
    for condition in (index >= -length, index < length):
        if condition is not True:
            symbols.check(condition, "index out of range")
    return index if symbols.known(index >= 0) else symbols.derive(operator.mod, index, length, least=0)


@recording(aten.select.int)
def _select(d: OperatorDispatcher, tensor: torch.Tensor, dim: int, index: Any) -> object:
    spec = value_of(tensor).spec
    if not spec.sizes or not _depends_on_data(d, index, tensor.size(dim)):
        return NotImplemented
    size, stride = list(spec.sizes), list(spec.strides)
    index = _position(d, index, size.pop(dim))
    offset = spec.offset + index * stride.pop(dim)
    return d.view(aten.select.int, tensor, dim, index, spec=spec.viewed(size, stride, offset))


@recording(aten.select_backward.default)
def _select_backward(
    d: OperatorDispatcher, grad: torch.Tensor, size: Sequence[TracedSize], dim: int, index: Any
) -> object:
    if not _depends_on_data(d, index, size[dim]):
        return NotImplemented
    zeros = d.tape.call(aten.zeros.default, size, dtype=grad.dtype, device=grad.device)
    return d.fakes_for(
        d.tape.call(aten.select_scatter.default, zeros, d.read(grad), dim, _position(d, index, size[dim]))
    )
