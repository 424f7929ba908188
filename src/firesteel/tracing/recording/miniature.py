"""Learns an operator's result from its real CPU kernel, which alone knows eager's strides, dtypes and errors.

Large and symbolic tensors are stood in for by miniatures. Each distinct size becomes a distinct small prime, so every
size and stride of the result factorises back into the original sizes.
"""

import math
from typing import Any

import torch

from firesteel.core import faults
from firesteel.core.layout import Spec
from firesteel.core.size import SYMBOLIC, hint, identity, times
from firesteel.torch_private.fakes import plain_kernels
from firesteel.tracing.recording.specs import leaves, mapped

aten = torch.ops.aten

_PRIMES = [n for n in range(2, 200) if all(n % d for d in range(2, n))]
_GAP = 211  # stands for a hole in memory; no size has it, so a result that depends on it does not factorise
_LARGEST = 1 << 20

# Operators, besides the pointwise ones, whose results' sizes are all sizes of their arguments.
_SIZE_PRESERVING = frozenset(
    """
    _to_copy clone empty_like zeros_like ones_like full_like fill zero masked_fill where tril triu flip
    empty zeros ones full new_empty new_zeros new_ones new_full scalar_tensor bernoulli uniform normal_functional
    sum mean prod amax amin max min argmax argmin any all var var_mean std logsumexp linalg_vector_norm cumsum
    _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data
    mm bmm addmm baddbmm mv addmv dot _scaled_mm native_layer_norm native_layer_norm_backward
    native_batch_norm native_batch_norm_backward _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training embedding embedding_dense_backward gather index_select
    nll_loss_forward nll_loss_backward mse_loss mse_loss_backward native_dropout_backward
    gelu gelu_backward silu silu_backward threshold_backward floor_divide
    """.split()
)
_FOREACH = frozenset(
    f"_foreach_{name}"
    for name in """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1 floor
    frac lerp lgamma log log10 log1p log2 max maximum minimum mul neg norm pow powsum reciprocal round rsqrt sigmoid
    sign sin sinh sqrt sub tan tanh trunc zero
    """.split()
)
_SIZE_ARGUMENTS = frozenset({"size", "normalized_shape", "num_weights"})

# Random operators that take no generator, and operators with the same results' metadata.
_WITHOUT_RANDOMNESS = {
    aten.rand.default: aten.empty.memory_format,
    aten.randn.default: aten.empty.memory_format,
    aten.rand_like.default: aten.empty_like.default,
    aten.randn_like.default: aten.empty_like.default,
}


class NoAnswer(Exception):
    """The real kernel cannot be asked, or its answer does not carry over."""


def has_miniature(op: Any) -> bool:
    op = _WITHOUT_RANDOMNESS.get(op, op)
    name = op.overloadpacket.__name__
    return torch.Tag.pointwise in op.tags or name in _SIZE_PRESERVING or name in _FOREACH


def run_on_blanks(op: Any, args: Any, kwargs: Any, fills: tuple[int | None, ...] = (0, 1)) -> Any:
    """The Specs of `op` on tensors full of the first of `fills` that it accepts; None means arbitrary numbers."""
    op = _WITHOUT_RANDOMNESS.get(op, op)
    if torch.Tag.nondeterministic_seeded in op.tags:
        if not any(a.name == "generator" and a.kwarg_only for a in op._schema.arguments):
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


def run_in_miniature(op: Any, args: Any, kwargs: Any) -> Any:
    """The Specs of an operator that `has_miniature`."""
    sized = [i for i, a in enumerate(op._schema.arguments[: len(args)]) if a.name in _SIZE_ARGUMENTS]
    sizes = [n for a in leaves((args, kwargs)) if isinstance(a, Spec) for n in a.sizes] + leaves(
        [args[i] for i in sized]
    )
    distinct = {identity(n): n for n in sizes if type(n) is not int or n > 1}
    if len(distinct) > len(_PRIMES):
        raise NoAnswer
    originals = dict(zip(_PRIMES, sorted(distinct.values(), key=hint)))
    primes = {identity(n): prime for prime, n in originals.items()}

    def shrink_size(n: Any) -> int:
        return primes.get(identity(n), identity(n))

    def shrink(arg: Any) -> Any:
        if isinstance(arg, SYMBOLIC):
            return arg.node.pytype(1)
        if not isinstance(arg, Spec):
            return arg
        size = [shrink_size(n) for n in arg.sizes]
        if math.prod(size) > _LARGEST:
            raise NoAnswer
        return arg.viewed(size, _shrink_strides(arg, size), 0)

    def grow_number(small: int) -> Any:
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
    seen: dict[Any, int] = {0: 0}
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
