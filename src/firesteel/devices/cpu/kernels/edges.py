"""Cuts the vector loop at the edges of `roll`, `pad`, `cat` and the like, so that between them it is plain vector code.

A comparison or a quotient of the loop's counter keeps one value for a whole segment of the loop. Within a segment it is
a scalar, and so are the masks that come from it, while the addresses that come from it advance in equal steps.
"""

from typing import NamedTuple

from firesteel.core import ir
from firesteel.devices.cpu.values import IRValue, ceil_div

_COMPARISONS = ("eq", "ne", "lt", "le")
_STEEPEST = 2**20
_FAR = 2**61  # With a slope up to `_STEEPEST`, no loop is long enough to take a value from here to an overflow.


class Slopes(NamedTuple):
    """For each value, what one iteration of a loop adds to it, or None if that varies.

    It holds within a segment. Segments end where one of the instructions in `edges` jumps.
    """

    values: tuple[int | None, ...] = ()
    edges: tuple[int, ...] = ()

    def of(self, number: int | None) -> int | None:
        if number is None:
            return 0
        return self.values[number] if self.values else None


def slopes_along(kernel: ir.Kernel, loop: int, *, cut: bool) -> Slopes:
    """Without `cut` the whole loop is one segment."""
    written = {each.attr.buffer for each in kernel.instructions if each.op in ("store", "accumulate")}
    slopes: list[int | None] = []
    edges = []
    for number, instruction in enumerate(kernel.instructions):
        op, _, args, attr = instruction
        inputs = [slopes[each] for each in instruction.inputs]
        slope: int | None = None
        if op == "index":
            slope = attr.strides[loop] if isinstance(attr.strides[loop], int) else None
        elif op == "reduce":
            slope = 0 if loop >= len(kernel.outer) else None
        elif op == "load":
            still = attr.index.strides[loop] == 0 and attr.buffer not in written
            slope = 0 if still and all(each == 0 for each in inputs) else None
        elif op not in ("store", "accumulate", "check", "scan") and None not in inputs:
            known = [each or 0 for each in inputs]
            if not any(known):
                slope = 0
            elif cut and (op in _COMPARISONS or (op in ("div", "rem") and known[1] == 0)):
                edges.append(number)
                slope = known[0] if op == "rem" else 0
            else:
                slope = _linear(op, known, [kernel.instructions[each] for each in args])
        slopes.append(slope if slope is not None and abs(slope) <= _STEEPEST else None)
    return Slopes(tuple(slopes), tuple(edges))


def _linear(op: str, slopes: list[int], operands: list[ir.Instruction]) -> int | None:
    match op, slopes:
        case "add", (left, right):
            return left + right
        case "sub", (left, right):
            return left - right
        case "neg", (slope,):
            return -slope
        case "where", (_, if_true, if_false) if if_true == if_false:
            return if_true
        case "mul", _:
            factors = [int(each.attr) for each in operands if each.op == "const"]
            return sum(slopes) * factors[0] if factors else None
    return None


def likely_segments(kernel: ir.Kernel, slopes: Slopes, extent: int) -> float:
    count = 1.0
    for number in slopes.edges:
        op, _, (left, right), _ = kernel.instructions[number]
        divisor = kernel.instructions[right]
        if op in ("div", "rem") and divisor.op == "const":
            count += extent * abs(slopes.of(left) or 0) / max(divisor.attr, 1)
        else:
            count += 1
    return min(count, extent)


def distance(op: str, operands: list[IRValue], slopes: list[int]) -> IRValue:
    """How many iterations, from the one with these operands, the instruction lasts before it jumps. At least one."""
    builder, slope = operands[0].builder, slopes[0] - slopes[1]
    if op in _COMPARISONS:
        left, right = (builder.max(builder.min(each, 2 * _FAR - 1), 1 - 2 * _FAR) for each in operands)
        gap = right - left if slope > 0 else left - right
        if op == ("le" if slope > 0 else "lt"):
            gap = gap + 1
        steps = builder.select(gap > 0, (gap - 1) // abs(slope) + 1, _FAR) if slope else builder.value(_FAR)
        if op in ("eq", "ne"):
            steps = builder.select(gap.eq(0), 1, steps)
    else:
        dividend, divisor = operands[0], builder.max(operands[1], 1)
        rest = dividend % divisor  # It has the dividend's sign.
        outwards = dividend >= 0 if slope > 0 else dividend < 0
        room = builder.select(outwards, builder.min(divisor - abs(rest), _FAR), builder.min(abs(rest), _FAR) + 1)
        steps = builder.select(operands[1] > 0, ceil_div(room, abs(slope)), 1)
    for operand, own in zip(operands, slopes):
        if own:
            steps = builder.select((operand > -_FAR) & (operand < _FAR), steps, 1)
    return steps
