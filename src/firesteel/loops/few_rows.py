"""On a GPU, a product of a few rows with a dequantised weight is a reduction, which dequantises as it reads.

A library's product needs the wide weight in memory, and making that takes many times as long as reading the narrow one.
"""

from collections.abc import Mapping

from torch import fx

from firesteel.core.loop_body.program import CannotLower, Value, arithmetic_type
from firesteel.core.loop_body.tensors import Body, Buffer, View
from firesteel.operators.site import Position, Site

_MOST_ROWS = 16
_MOST_STEPS = 8  # loops that dequantise
_FLOATS = ("float32", "bfloat16", "float16")


def lower_product(site: Site, node: fx.Node, values: Mapping[fx.Node, object]) -> list[View]:
    """For `mm` and `addmm`. Raises `CannotLower` where a library's product is better."""
    *added, left, right = operands = [values[each] for each in node.args if isinstance(each, fx.Node)]
    assert isinstance(left, View) and isinstance(right, View)
    if len(site.sizes) != 2 or site.dtype not in _FLOATS or any(factor != 1 for factor in node.kwargs.values()):
        raise CannotLower
    if not all(isinstance(each, View) and each.buffer.device == site.device for each in operands):
        raise CannotLower
    rows, wide = site.sizes[0], arithmetic_type(site.dtype)
    if not isinstance(rows, int) or not 0 < rows <= _MOST_ROWS or not _is_widened(right.buffer):
        raise CannotLower

    def term(body: Body, at: Position) -> Value:
        row, column, depth = at
        return body.read(left, (row, depth)).to(wide) * body.read(right, (depth, column)).to(wide)

    sums = site.reduce("sum", (*site.sizes, left.sizes[1]), [2], term, site.allocate(wide, site.sizes))
    biases = [each for each in added if isinstance(each, View)]
    return [site.compute(lambda body, at: sum((body.read(each, at).to(wide) for each in biases), body.read(sums, at)))]


def _is_widened(buffer: Buffer) -> bool:
    """Whether a few pointwise loops make it from clearly fewer bytes of the graph's inputs."""
    waiting, inputs, steps = [buffer], set[Buffer](), 0
    while waiting:
        if (each := waiting.pop()).external:
            inputs.add(each)
        elif not (each.simple and each.writers) or each.writers[0].reduced or (steps := steps + 1) > _MOST_STEPS:
            return False
        else:
            waiting += {read.view.buffer for read in each.writers[0].reads}
    return 4 * sum(each.likely_bytes for each in inputs) < 3 * buffer.likely_bytes
