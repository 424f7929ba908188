"""Linear interpolation in one to three dimensions, with its gradient."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from firesteel.core.layout import dense_strides, stride_order
from firesteel.core.loop_body.indexing import Index
from firesteel.core.loop_body.program import CannotLower, Value, arithmetic_type, is_float
from firesteel.core.loop_body.tensors import Body, View, replace_at
from firesteel.core.registry import lowering
from firesteel.operators.movement import within
from firesteel.operators.site import Position, Site

_MOST_TERMS = 20
_SLACK = 1e-6  # relative; more than float32 can be off in a position


class _Resampling(NamedTuple):
    """One dimension. Output `o` lies at `(o + centre) * step - centre` among the inputs."""

    dim: int
    inputs: int
    outputs: int
    step: float
    centre: float

    def neighbours(self, body: Body, output: Index, dtype: str) -> list[tuple[Value, Value]]:
        """The input on either side of an output, with its weight."""
        position = ((body.index(output).to(dtype) + self.centre) * self.step - self.centre).apply("max", 0.0)
        before = position.to("int64").apply("min", self.inputs - 1)
        weight = (position - before.to(dtype)).apply("min", 1.0)
        return [(before, 1 - weight), ((before + 1).apply("min", self.inputs - 1), weight)]

    def readers(self) -> range:
        """The outputs that may read input `i`, counted from `i * outputs // inputs`."""
        shifts = []
        for output in range(self.outputs):
            position = max((output + self.centre) * self.step - self.centre, 0)
            low, high = math.floor(position * (1 - _SLACK)), math.floor(position * (1 + _SLACK)) + 1
            shifts += [output - min(each, self.inputs - 1) * self.outputs // self.inputs for each in (low, high)]
        return range(min(shifts), max(shifts) + 1)


def _resamplings(
    dtype: str, inputs: Sequence[Any], outputs: Sequence[Any], corners: bool, scales: Sequence[Any]
) -> list[_Resampling]:
    """Of the dimensions whose size changes. Eager's kernels disagree on what a scale does to the others."""
    found = []
    for dim, scale in enumerate([*scales, None, None, None][: len(inputs) - 2], start=2):
        old, new = inputs[dim], outputs[dim]
        if not (is_float(dtype) and isinstance(old, int) and isinstance(new, int) and isinstance(scale, float | None)):
            raise CannotLower
        if old == new and scale not in (None, 1):
            raise CannotLower
        step = 1 / scale if scale and scale > 0 else old / new
        if corners:
            step = (old - 1) / (new - 1) if new > 1 else 0.0
        found += [_Resampling(dim, old, new, step, 0.0 if corners else 0.5)] * (old != new)
    return found


@lowering("upsample_linear1d.default upsample_bilinear2d.default upsample_trilinear3d.default")
def _interpolate(site: Site, x: View, output_size: Any, corners: bool, *scales: Any) -> View:
    dims, wide = _resamplings(x.dtype, x.sizes, site.sizes, corners, scales), arithmetic_type(x.dtype)

    def element(body: Body, at: Position, done: int = 0) -> Value:
        if done == len(dims):
            return body.read(x, at).to(wide)
        own = dims[done]
        low, high = (
            element(body, replace_at(at, own.dim, index.as_index(own.inputs)), done + 1) * weight
            for index, weight in own.neighbours(body, at[own.dim], wide)
        )
        return low + high

    return site.compute(element)


@lowering(
    "upsample_linear1d_backward.default upsample_bilinear2d_backward.default upsample_trilinear3d_backward.default"
)
def _interpolate_backward(
    site: Site, grad: View, output_size: Any, input_size: Any, corners: bool, *scales: Any
) -> View:
    """One dimension at a time, each input gathers from the outputs that read it."""
    order, wide = stride_order(site.output().strides), arithmetic_type(grad.dtype)
    for own in _resamplings(grad.dtype, site.sizes, grad.sizes, corners, scales):
        if len(readers := own.readers()) > _MOST_TERMS:
            raise CannotLower

        def element(
            body: Body, at: Position, own: _Resampling = own, readers: range = readers, grad: View = grad
        ) -> Value:
            total, here = body.scalar(0, wide), body.index(at[own.dim])
            for shift in readers:
                output = at[own.dim] * own.outputs // own.inputs + shift
                (low, of_low), (high, of_high) = own.neighbours(body, output, wide)
                is_low, is_high = low.compare("eq", here), high.compare("eq", here)
                mask = within(body, output, own.outputs, is_low | is_high)
                assert mask is not None
                value = body.read(grad, replace_at(at, own.dim, output), mask).to(wide)
                total = total + mask.where(value * (is_low.where(of_low, 0) + is_high.where(of_high, 0)), 0)
            return total

        sizes = replace_at(grad.sizes, own.dim, own.inputs)
        grad = site.compute(element, site.allocate(wide, sizes, dense_strides(sizes, order)))
    return site.copy(grad)
