"""Copies, casts, constants, ranges and dropout masks."""

from typing import Any

from firesteel.core.layout import dense_strides
from firesteel.core.loop_body.indexing import ZERO, combine
from firesteel.core.loop_body.program import Unsupported, Value, is_float
from firesteel.core.loop_body.tensors import Body, View
from firesteel.core.size import product
from firesteel.operators.pointwise import elementwise, fetch
from firesteel.operators.site import Position, Site, lowering

SEEDED = frozenset(("aten.native_dropout.default", "aten.bernoulli.p"))
"""The operators whose site has a `seed`: two int64 elements, 32 bits each, from PyTorch's generator."""


@lowering("clone", "_to_copy", "lift_fresh_copy")
def _copy_of(site: Site, source: View, **options: Any) -> View:
    if options.get("pin_memory"):
        raise Unsupported
    return site.copy(source)


@lowering("copy.default")
def _copy(site: Site, destination: View, source: View, non_blocking: bool = False) -> View:
    return site.copy(source)


@lowering("scalar_tensor")
def _constant(site: Site, value: Any, **options: Any) -> View:
    if options.get("pin_memory"):
        raise Unsupported
    return site.compute(lambda body, at: fetch(body, at, value, site.dtype))


@lowering("full.default", "full_like", "fill", "new_full")
def _full(site: Site, *args: Any, **options: Any) -> View:
    return _constant(site, args[-1], **options)


@lowering("zeros.default", "zeros_like", "new_zeros", "zero", "empty.memory_format", "empty_like", "empty_strided")
@lowering("new_empty", "new_empty_strided")
def _zeros(site: Site, *args: Any, **options: Any) -> View:
    return _constant(site, 0, **options)


@lowering("ones.default", "ones_like", "new_ones")
def _ones(site: Site, *args: Any, **options: Any) -> View:
    return _constant(site, 1, **options)


@lowering("arange")
def _arange(site: Site, *limits: Any, **options: Any) -> View:
    start = limits[0] if len(limits) > 1 else 0
    step = limits[2] if len(limits) > 2 else 1
    exact = "float64" if is_float(site.dtype) else "int64"
    if options.get("pin_memory") or (exact == "int64" and any(isinstance(limit, float) for limit in limits)):
        raise Unsupported
    if isinstance(start, int) and isinstance(step, int):
        return site.compute(lambda body, at: body.index(at[0] * step + start))
    return site.compute(
        lambda body, at: body.scalar(start, exact) + body.scalar(step, exact) * body.index(at[0]).to(exact)
    )


@lowering("tril", "triu")
def _triangle(site: Site, x: View, diagonal: Any = 0) -> View:
    def element(body: Body, at: Position) -> Value:
        above = body.index(at[-1] - at[-2])
        return (above <= diagonal if site.operator == "aten.tril.default" else above >= diagonal).where(
            body.read(x, at), 0
        )

    return site.compute(element)


def _scramble(word: Value) -> Value:
    """A bijection on 32 bits in which each input bit flips each output bit about half the time."""
    word = (word ^ (word >> 16)) * 0x7FEB352D
    word = (word ^ (word >> 15)) * 0x846CA68B
    return word ^ (word >> 16)


def _draw(site: Site, probability: Any, into: View | None = None) -> View:
    """True with that probability. An element depends only on the seed and its position, however loops are fused."""
    seed, count = site.seed, product(site.sizes)
    if seed is None or not isinstance(probability, int | float) or not 0 <= probability <= 1:
        raise Unsupported

    def element(body: Body, at: Position) -> Value:
        first, second = (body.read(seed, [ZERO + part]).to("uint32") for part in range(2))
        counter = body.index(combine(at, dense_strides(site.sizes)))
        if not isinstance(count, int) or count > 1 << 32:
            second = second + (counter >> 32).to("uint32") * 0x9E3779B9
        word = _scramble(_scramble(counter.to("uint32") + first) ^ second)
        return (word >> 2).bits("int32") < round(probability * 2**30)

    return site.compute(element, into)


@lowering("bernoulli.p")
def _bernoulli(site: Site, like: View, p: Any = 0.5, generator: Any = None) -> View:
    if generator is not None:
        raise Unsupported
    if site.dtype == "bool":
        return _draw(site, p)
    return site.copy(_draw(site, p, site.allocate("bool", site.sizes, site.output().strides)))


@lowering("native_dropout")
def _dropout(site: Site, x: View, p: Any, train: bool | None) -> tuple[View, View]:
    if train is False or not isinstance(p, int | float) or not is_float(x.dtype):
        raise Unsupported
    mask = _draw(site, 1 - p, site.output(1))
    return _dropout_backward(site, x, mask, 0.0 if p == 1 else 1 / (1 - p)), mask


@lowering("native_dropout_backward")
def _dropout_backward(site: Site, grad: View, mask: View, scale: Any) -> View:
    return elementwise(site, lambda grad, keep, factor: grad * keep * factor, grad, mask, scale, unrounded=2)
