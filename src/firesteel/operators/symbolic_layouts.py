"""The common views on symbolic sizes, by plain algebra: PyTorch's rules for them take tens of milliseconds each.

A rule covers the cases that hold for all values of the symbols, or under one plain guard. It returns None for the rest,
errors included, which are PyTorch's to judge.
"""

import math
import sys
from typing import Any

import torch

from firesteel.core.layout import Spec
from firesteel.core.registry import layout_rule
from firesteel.core.size import identity

aten = torch.ops.aten


def _valid(spec: Spec, *dims: int) -> bool:
    return all(-len(spec.sizes) <= dim < len(spec.sizes) for dim in dims)


@layout_rule(aten.permute.default)
def _permute(env: Any, spec: Spec, dims: list[int]) -> Spec | None:
    if not _valid(spec, *dims) or sorted(dim % len(spec.sizes) for dim in dims) != list(range(len(spec.sizes))):
        return None
    return spec.viewed([spec.sizes[d] for d in dims], [spec.strides[d] for d in dims], spec.offset)


@layout_rule(aten.transpose.int)
def _transpose(env: Any, spec: Spec, a: int, b: int) -> Spec | None:
    if not _valid(spec, a, b):
        return None
    dims = list(range(len(spec.sizes)))
    dims[a], dims[b] = dims[b], dims[a]
    return _permute(env, spec, dims)


@layout_rule(aten.t.default)
def _t(env: Any, spec: Spec) -> Spec | None:
    return _transpose(env, spec, 0, -1) if len(spec.sizes) <= 2 else None


@layout_rule(aten.unsqueeze.default)
def _unsqueeze(env: Any, spec: Spec, dim: int) -> Spec | None:
    size, stride = list(spec.sizes), list(spec.strides)
    if not -len(size) - 1 <= dim <= len(size):
        return None
    dim %= len(size) + 1
    stride.insert(dim, env.number(identity(size[dim]) * identity(stride[dim])) if dim < len(size) else 1)
    size.insert(dim, 1)
    return spec.viewed(size, stride, spec.offset)


@layout_rule(aten.squeeze.dim)
def _squeeze(env: Any, spec: Spec, dim: int) -> Spec | None:
    return _select(env, spec, dim, 0) if _valid(spec, dim) and identity(spec.sizes[dim]) == 1 else None


@layout_rule(aten.expand.default)
def _expand(env: Any, spec: Spec, wanted: list[Any], *, implicit: bool = False) -> Spec | None:
    added = len(wanted) - len(spec.sizes)
    if added < 0:
        return None
    size, stride = [1] * added + list(spec.sizes), [0] * added + list(spec.strides)
    for dim in reversed(range(len(wanted))):
        target = identity(wanted[dim])
        if dim < added and dim + 1 < len(wanted):
            stride[dim] = env.number(identity(size[dim + 1]) * identity(stride[dim + 1]))
        if target == identity(size[dim]) or (target == -1 and dim >= added):
            continue
        if identity(size[dim]) != 1 or not (target >= 0 if type(target) is int else target.is_nonnegative):
            return None
        size[dim], stride[dim] = wanted[dim], 0
    return spec.viewed(size, stride, spec.offset)


@layout_rule(aten.select.int)
def _select(env: Any, spec: Spec, dim: int, index: Any) -> Spec | None:
    size, stride = list(spec.sizes), list(spec.strides)
    if not _valid(spec, dim) or not (-size[dim] <= index < size[dim]):
        return None
    length, step = identity(size.pop(dim)), identity(stride.pop(dim))
    position = identity(index) + (length if index < 0 else 0)
    return spec.viewed(size, stride, env.number(identity(spec.offset) + position * step))


@layout_rule(aten.slice.Tensor)
def _slice(env: Any, spec: Spec, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Spec | None:
    if not _valid(spec, dim) or identity(step) != 1:
        return None
    size, length = list(spec.sizes), spec.sizes[dim]

    def clamped(bound: Any) -> Any:
        if identity(bound) in (0, identity(length)):
            return bound
        if bound < 0:
            return bound + length if bound + length >= 0 else 0
        return length if identity(bound) == sys.maxsize or not bound <= length else bound

    start, end = clamped(0 if start is None else start), clamped(length if end is None else end)
    size[dim] = env.number(identity(end) - identity(start)) if identity(start) == 0 or start <= end else 0
    offset = identity(spec.offset) + identity(start) * identity(spec.strides[dim])
    return spec.viewed(size, spec.strides, env.number(offset))


@layout_rule(aten.view.default)
def _view(env: Any, spec: Spec, wanted: list[Any]) -> Spec | None:
    old, new = [*map(identity, spec.sizes)], [*map(identity, wanted)]
    if 0 in old or 0 in new or not old or new.count(-1) > 1:
        return None
    if -1 in new:
        total, known = math.prod(old), -math.prod(new)
        quotient: Any = total // known if type(total) is int and type(known) is int else total / known
        if type(quotient) is not int and not quotient.is_integer:
            return None
        new[new.index(-1)] = int(quotient) if type(quotient) is int or quotient.is_Integer else quotient
    if any(n < 0 if type(n) is int else not (n.is_nonnegative or n in old) for n in new):
        return None
    # Each run of dimensions that is dense in itself must become a run of the new dimensions.
    steps, stride, target = [*map(identity, spec.strides)], [1] * len(new), len(new) - 1
    base, covered = steps[-1], 1
    for dim in reversed(range(len(old))):
        covered = covered * old[dim]
        if dim > 0 and (old[dim - 1] == 1 or steps[dim - 1] == covered * base):
            continue
        taken = 1
        while target >= 0 and (taken != covered or new[target] == 1):
            stride[target], taken, target = taken * base, taken * new[target], target - 1
        if taken != covered:
            return None
        base, covered = steps[dim - 1], 1
    return spec.viewed([*map(env.number, new)], [*map(env.number, stride)], spec.offset) if target < 0 else None


@layout_rule(aten.slice_backward.default, aten.select_backward.default)
def _padded_gradient(env: Any, grad: Spec, size: list[Any], *_: Any) -> Spec:
    return grad.viewed(size, [0] * len(size), 0).dense()


@layout_rule(aten.cat.default)
def _cat(env: Any, parts: list[Spec], dim: int = 0) -> Spec | None:
    first = parts[0]
    if not _valid(first, dim) or len(first.sizes) in (4, 5) and not any(_is_plainly_row_major(p) for p in parts):
        return None
    dim %= len(first.sizes)

    def rest(part: Spec) -> tuple[Any, ...]:
        return len(part.sizes), part.key[0][:dim], part.key[0][dim + 1 :], part.dtype, part.device

    if any(rest(part) != rest(first) for part in parts):
        return None
    size = list(first.sizes)
    size[dim] = env.number(sum(identity(part.sizes[dim]) for part in parts))
    return first.viewed(size, first.strides, 0).dense()


def _is_plainly_row_major(spec: Spec) -> bool:
    """Whether PyTorch would never take a tensor to be channels-last."""
    return identity(spec.strides[-1]) == 1 and identity(spec.sizes[-1]) != 1 and identity(spec.strides[1]) != 1


@layout_rule(aten.convolution.default)
def _convolution(
    env: Any,
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    transposed: bool,
    extras: list[int],
    groups: int,
) -> Spec | None:
    """PyTorch's rule asks which library would run, and so guards the batch size. Mostly they all give one layout."""
    rank = len(x.sizes) - 2
    if weight.symbolic or weight.is_empty or len(weight.sizes) != rank + 2 or not 1 <= rank <= 3:
        return None
    if any(t.dtype != x.dtype or t.device != x.device for t in (weight, bias) if t) or not x.dtype.is_floating_point:
        return None
    settings = [[*each] * (rank if len(each) == 1 else 1) for each in (strides, paddings, dilations, extras)]
    if any(len(each) != rank or any(type(n) is not int or n < 0 for n in each) for each in settings):
        return None
    if type(groups) is not int or groups < 1 or weight.sizes[0] % groups or 0 in (*settings[0], *settings[2]):
        return None
    taken, made = (weight.sizes[0], weight.sizes[1] * groups)[:: 1 if transposed else -1]
    if identity(x.sizes[1]) != taken or (bias and bias.sizes != (made,)):
        return None
    sizes = [x.sizes[0], made]
    for size, taps, step, padding, dilation, extra in zip(x.sizes[2:], weight.sizes[2:], *settings):
        reach = dilation * (taps - 1) + 1
        if extra >= max(step, dilation) or not size > 0:
            return None
        last = (size - 1) * step - 2 * padding + reach + extra - 1 if transposed else size + 2 * padding - reach
        if not last >= 0:
            return None
        sizes.append(last + 1 if transposed else last // step + 1)
    result = x.viewed(sizes, x.strides, 0)
    deciding = (weight,) if rank == 1 else (x, weight)  # PyTorch first makes a sequence contiguous.
    if all(t.key[1] == t.dense(range(rank + 2)).key[1] for t in deciding):
        return result.dense(range(rank + 2))
    has_onednn = x.device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return result.dense((0, 2, 3, 1)) if rank == 2 and has_onednn and any(map(_is_channels_last, (x, weight))) else None


def _is_channels_last(spec: Spec) -> bool:
    """Whether PyTorch would always take a tensor of four dimensions to be channels-last."""
    return 1 not in map(identity, spec.sizes[1:]) and spec.key[1] == spec.dense((0, 2, 3, 1)).key[1]
