"""Random operators. Their lowerings draw another stream than eager, so only `fused_random` uses them.

The site of such a lowering has a `seed`: two int64 elements, 32 bits each, from PyTorch's generator.
"""

from typing import Any

import torch
from torch import Tensor

from firesteel.core.layout import dense_strides
from firesteel.core.loop_body.indexing import ZERO, combine
from firesteel.core.loop_body.program import CannotLower, Value, is_float
from firesteel.core.loop_body.tensors import Body, View
from firesteel.core.registry import decomposition, define, lowering
from firesteel.core.size import product
from firesteel.operators.creation import full_like
from firesteel.operators.pointwise import elementwise
from firesteel.operators.site import Position, Site

aten = torch.ops.aten

define("bernoulli uniform normal_functional native_dropout_backward", inference="miniature")
define("rand.default randn.default", inference="miniature", stand_in=aten.empty.memory_format)
define("rand_like.default randn_like.default", inference="miniature", stand_in=aten.empty_like.default)
define("rand_like randn_like", reads_layout_only=True)
define("bernoulli.p", routine="dropout_mask")


@decomposition("bernoulli.p", dtypes="exact")
def _as_booleans(x: Tensor, p: float, *, generator: Any = None) -> Any:
    """Draws booleans, so that a dropout mask is saved at one byte an element."""
    if generator is not None or not x.is_floating_point() or (x.dtype == torch.float64 and x.device.type != "cpu"):
        return NotImplemented  # A GPU compares with p in float32 for every dtype but float64.
    return aten.bernoulli.p(full_like(x, False, dtype=torch.bool), p).to(x.dtype)


@decomposition("native_dropout.default")
def _native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """On a CPU it draws as `bernoulli_` does. A GPU has a kernel with a stream of its own."""
    if x.device.type != "cpu" or train is False or not x.is_floating_point() or not x.is_contiguous() or not 0 <= p < 1:
        return NotImplemented
    mask = aten.bernoulli.p(full_like(x, False, dtype=torch.bool), 1 - p)
    return x * mask * (1 / (1 - p)), mask


def _scramble(bits: Value) -> Value:
    """A bijection on 32 bits in which each input bit flips each output bit about half the time."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


def _draw(site: Site, probability: Any, into: View | None = None) -> View:
    """True with that probability. An element depends only on the seed and its position, however loops are fused."""
    seed, count = site.seed, product(site.sizes)
    if seed is None or not isinstance(probability, int | float) or not 0 <= probability <= 1:
        raise CannotLower

    def element(body: Body, at: Position) -> Value:
        first, second = (body.read(seed, [ZERO + part]).to("uint32") for part in range(2))
        counter = body.index(combine(at, dense_strides(site.sizes)))
        if not isinstance(count, int) or count > 1 << 32:
            second = second + (counter >> 32).to("uint32") * 0x9E3779B9
        bits = _scramble(_scramble(counter.to("uint32") + first) ^ second)
        return (bits >> 2).bits("int32") < round(probability * 2**30)

    return site.compute(element, into)


@lowering("bernoulli.p")
def _bernoulli(site: Site, like: View, p: Any = 0.5, generator: Any = None) -> View:
    if generator is not None:
        raise CannotLower
    if site.dtype == "bool":
        return _draw(site, p)
    return site.copy(_draw(site, p, site.allocate("bool", site.sizes, site.output().strides)))


@lowering("native_dropout")
def _dropout(site: Site, x: View, p: Any, train: bool | None) -> tuple[View, View]:
    if train is False or not isinstance(p, int | float) or not is_float(x.dtype):
        raise CannotLower
    mask = _draw(site, 1 - p, site.output(1))
    return _dropout_backward(site, x, mask, 0.0 if p == 1 else 1 / (1 - p)), mask


@lowering("native_dropout_backward")
def _dropout_backward(site: Site, grad: View, mask: View, scale: Any) -> View:
    return elementwise(site, lambda grad, keep, factor: grad * keep * factor, grad, mask, scale, unrounded=2)
