"""Products with a small result and a great depth, such as a narrow layer's weight gradient over a large batch.

The CPU's GEMM shares out the result. With one this small, every thread would pack nearly all of both operands, whose
rows the other threads have just written.
"""

import torch
from torch import fx

from firesteel.core.nodes import node_argument
from firesteel.passes.driver import Replacement, Rewriter, rule
from firesteel.passes.values import symbols, value

aten = torch.ops.aten

_WIDEST = 128  # side of the result
_FEW = 4  # rows, for which a GEMM packs nothing and shares out the depth by itself
_THINNEST_SLICE = 512
_FEWEST_SLICES, _MOST_SLICES = 4, 64


@rule(aten.mm)
def split_deep_products(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """Slices of the depth become a batch of products, which is summed. A few columns become a few rows instead."""
    if node.target is not aten.mm.default:
        return None
    left, right = node_argument(node), node_argument(node, 1)
    if value(node).dtype != torch.float32 or value(node).device.type != "cpu" or symbols([value(left), value(right)]):
        return None
    (rows, depth), columns = value(left).shape, value(right).shape[1]
    most = min(depth // _THINNEST_SLICE, _MOST_SLICES)
    if value(left).stride(0) != 1 or rows <= _FEW or max(rows, columns) > _WIDEST or most < _FEWEST_SLICES:
        return None

    def transposed(matrix: fx.Node) -> fx.Node:
        return rewriter.call(aten.transpose.int, matrix, 0, 1)

    if 1 < columns <= _FEW:
        product = transposed(rewriter.call(aten.mm.default, transposed(right), transposed(left)))
        return rewriter.call(aten.clone.default, product, memory_format=torch.contiguous_format)
    count = next((count for count in range(most, _FEWEST_SLICES - 1, -1) if depth % count == 0), None)
    if count is None or columns <= 1:
        return None
    lefts = transposed(rewriter.call(aten.view.default, left, [rows, count, depth // count]))
    rights = rewriter.call(aten.view.default, right, [count, depth // count, columns])
    return rewriter.call(aten.sum.dim_IntList, rewriter.call(aten.bmm.default, lefts, rights), [0])
