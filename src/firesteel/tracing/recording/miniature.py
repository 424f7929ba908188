"""Learns an operator's result from its real CPU kernel, which alone knows eager's strides, dtypes and errors.

Large and symbolic tensors are stood in for by miniatures. Each distinct size becomes a distinct small prime, so every
size and stride of the result factorises back into the original sizes.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from firesteel.core import faults
from firesteel.core.layout import Spec
from firesteel.core.size import SYMBOLIC, TracedSize, hint, identity, times
from firesteel.core.trees import leaves, mapped
from firesteel.operators import lookup
from firesteel.torch_private.fakes import plain_kernels
from firesteel.torch_private.rewriting import Operator, schema
from firesteel.torch_private.sizes import python_type_of

_PRIMES = [n for n in range(2, 200) if all(n % d for d in range(2, n))]
_GAP = 211  # stands for a hole in memory; no size has it, so a result that depends on it does not factorise
_LARGEST = 1 << 20

_SIZE_ARGUMENTS = frozenset({"size", "normalized_shape", "num_weights"})


class NoAnswer(Exception):
    """The real kernel cannot be asked, or its answer does not carry over."""


def has_miniature(op: Operator) -> bool:
    """Whether every size of its results is a size of its arguments."""
    return torch.Tag.pointwise in op.tags or lookup(op).inference == "miniature"


def run_on_blanks(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], fills: tuple[int | None, ...] = (0, 1)
) -> Any:
    """The Specs of `op` on tensors full of the first of `fills` that it accepts; None means arbitrary numbers."""
    op = lookup(op).stand_in or op
    if lookup(op).seeded:
        if not any(a.name == "generator" and a.kwarg_only for a in schema(op).arguments):
            raise NoAnswer
        kwargs = {**kwargs, "generator": torch.Generator()}
    tensors = [a for a in leaves((args, kwargs)) if isinstance(a, Spec)]
    # Fake rules are to be trusted least with unusual layouts, so those are worth a longer wait.
    limit = _LARGEST * (4 if all(t.is_contiguous for t in tensors) or has_miniature(op) else 32)
    if any(t.offset + t.span > limit for t in tensors):
        raise NoAnswer

    def attempt(fill: int | None) -> Any:
        def blank(spec: Any) -> Any:
            if not isinstance(spec, Spec):
                return spec
            memory = torch.full((spec.offset + spec.span,), fill or 0, dtype=spec.dtype, device=spec.device)
            if fill is None:
                memory.normal_(generator=torch.Generator(spec.device))
            return memory.as_strided(spec.sizes, spec.strides, spec.offset)

        return op(*mapped(blank, args), **mapped(blank, kwargs))

    def describe(result: Any) -> Any:
        if not isinstance(result, torch.Tensor):
            return result
        if result.layout != torch.strided or result.is_quantized or result.is_nested:
            raise NoAnswer
        return Spec.of(result)

    errors = []
    with plain_kernels():
        for fill in fills:
            try:
                return mapped(describe, attempt(fill))
            except (RuntimeError, IndexError, ValueError) as error:
                faults.reraise_interruption(error)
                errors.append(error)
    raise errors[0]


def run_in_miniature(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The Specs of an operator that `has_miniature`."""
    sized = [i for i, a in enumerate(schema(op).arguments[: len(args)]) if a.name in _SIZE_ARGUMENTS]
    sizes = [n for a in leaves((args, kwargs)) if isinstance(a, Spec) for n in a.sizes] + leaves(
        [args[i] for i in sized]
    )
    distinct = {identity(n): n for n in sizes if type(n) is not int or n > 1}
    if len(distinct) > len(_PRIMES):
        raise NoAnswer
    originals = dict(zip(_PRIMES, sorted(distinct.values(), key=hint)))
    primes = {identity(n): prime for prime, n in originals.items()}

    def shrink_size(n: TracedSize) -> int:
        return primes.get(identity(n), identity(n))

    def shrink(arg: Any) -> Any:
        if isinstance(arg, SYMBOLIC):
            return python_type_of(arg)(1)
        if not isinstance(arg, Spec):
            return arg
        size = [shrink_size(n) for n in arg.sizes]
        if math.prod(size) > _LARGEST:
            raise NoAnswer
        return arg.viewed(size, _shrink_strides(arg, size), 0)

    def grow_number(small: TracedSize) -> TracedSize:
        if small == 0:
            return 0
        full = 1
        for prime, original in originals.items():
            while small % prime == 0:
                small, full = small // prime, times(full, original)
        if small != 1:
            raise NoAnswer
        return full

    def grow(result: Any) -> Any:
        if not isinstance(result, Spec):
            return result
        return result.viewed([*map(grow_number, result.sizes)], [*map(grow_number, result.strides)], 0)

    small = [mapped(shrink_size if i in sized else shrink, arg) for i, arg in enumerate(args)]
    return mapped(grow, run_on_blanks(op, small, mapped(shrink, kwargs)))


def _shrink_strides(spec: Spec, size: list[int]) -> list[int]:
    """Strides for `size` that are ordered, equal, zero and dense exactly where those of `spec` are."""
    strides = [0] * len(size)
    seen: dict[Hashable, int] = {0: 0}
    reach, small_reach = 1, 1
    for dim in reversed(spec.order):
        step = identity(spec.strides[dim])
        if step not in seen:
            packed = step == identity(reach) or (spec.symbolic and hint(spec.strides[dim]) == hint(reach))
            seen[step] = small_reach if packed else small_reach * (_GAP if small_reach % _GAP else 2)
        strides[dim] = seen[step]
        if step != 0 and size[dim] > 1:
            reach, small_reach = times(spec.strides[dim], spec.sizes[dim]), strides[dim] * size[dim]
    return strides
