"""Bounds on a kernel's int64 values, so that index arithmetic can run in 32 bits."""

import math
import operator
from collections.abc import Sequence

from firesteel.core import ir
from firesteel.devices.cuda.tiling import value_of

Range = tuple[float, float]
ANY: Range = (-math.inf, math.inf)
_MONOTONIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def fits_int32(bounds: Range) -> bool:
    return -(2**31) < bounds[0] and bounds[1] < 2**31


def affine_range(index: ir.Affine, extents: Sequence[int], scalars: Sequence[float]) -> Range:
    """Wide enough for the index, and for any sum of some of its terms."""
    terms = [value_of(stride, scalars) * max(extent - 1, 1) for stride, extent in zip(index.strides, extents)]
    terms.append(value_of(index.offset, scalars))
    return sum(term for term in terms if term < 0), sum(term for term in terms if term > 0)


def value_ranges(kernel: ir.Kernel, scalars: Sequence[float]) -> list[Range]:
    """A range for each value; any but an int64 gets `ANY`."""
    extents = [value_of(size, scalars) for size in kernel.outer + kernel.inner]
    ranges: list[Range] = []
    for step in kernel.instructions:
        args = [ranges[arg] for arg in step.args]
        bounds = ANY
        if step.dtype != "int64":
            pass
        elif step.op == "const":
            bounds = step.attr, step.attr
        elif step.op in ("max", "min"):
            pick = max if step.op == "max" else min
            bounds = pick(args[0][0], args[1][0]), pick(args[0][1], args[1][1])
        elif step.op == "where":
            bounds = min(args[1][0], args[2][0]), max(args[1][1], args[2][1])
        elif step.op == "index":
            bounds = affine_range(step.attr, extents, scalars)
        elif step.op == "scalar":
            bounds = scalars[step.attr], scalars[step.attr]
        elif all(map(fits_int32, args)):
            bounds = _integer_range(step.op, args)
        ranges.append(bounds)
    return ranges


def _integer_range(op: str, args: Sequence[Range]) -> Range:
    if op in _MONOTONIC:
        corners = [_MONOTONIC[op](left, right) for left in args[0] for right in args[1]]
        return min(corners), max(corners)
    if op in ("div", "rem") and args[1][0] > 0:
        (low, high), (least, most) = args
        if op == "div":
            return min(low // least, 0), max(high // least, 0)
        return max(min(low, 0), 1 - most), min(max(high, 0), most - 1)
    return ANY
