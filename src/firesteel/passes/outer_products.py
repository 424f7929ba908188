"""Sums over a batch of outer products, which is what a linear layer's gradient for each sample is.

`P[n, i, j] = a[n, i] * b[n, j]` need not be computed to be summed. Along `n` the sum is a GEMM, and the sum of one
product's squares is that of `a` times that of `b`.
"""

import torch
from torch import fx

from firesteel.core.nodes import argument, node_argument
from firesteel.passes.driver import Replacement, Rewriter, rule
from firesteel.passes.values import RESHAPES, symbols, value

aten = torch.ops.aten

_FEWEST_ELEMENTS = 256  # of one product


def _product_under(node: object) -> fx.Node | None:
    """The batch of float32 outer products, of fixed sizes, that a node is a reshape of."""
    while isinstance(node, fx.Node) and node.target in RESHAPES and not symbols(value(node)):
        node = node.args[0]
    if not isinstance(node, fx.Node) or node.target is not aten.bmm.default or symbols(value(node)):
        return None
    product, depth = value(node), value(node_argument(node)).shape[2]
    is_large = product.shape[0] > 1 and product.shape[1] * product.shape[2] >= _FEWEST_ELEMENTS
    return node if type(depth) is int and depth == 1 and is_large and product.dtype == torch.float32 else None


def _by_sample(node: object) -> fx.Node | None:
    """As `_product_under`, if the node's first dimension is still the batch."""
    product = _product_under(node)
    is_batch_first = isinstance(node, fx.Node) and product and value(node).shape[0] == value(product).shape[0]
    return product if is_batch_first else None


def _factors(rewriter: Rewriter, product: fx.Node) -> tuple[fx.Node, fx.Node]:
    left, right = node_argument(product), node_argument(product, 1)
    return rewriter.call(aten.select.int, left, 2, 0), rewriter.call(aten.select.int, right, 1, 0)


def _reduced_dims(node: fx.Node) -> list[int]:
    rank = max(value(node_argument(node)).dim(), 1)
    return sorted(dim % rank for dim in argument(node, "dim") or ())


def _shaped_like(rewriter: Rewriter, result: fx.Node, node: fx.Node) -> fx.Node:
    """In memory of its own, as the node's result is. The copy fuses away."""
    dense = rewriter.call(aten.clone.default, result, memory_format=torch.contiguous_format)
    return rewriter.call(aten.clone.default, rewriter.call(aten.view.default, dense, [*value(node).shape]))


@rule(aten.mm, aten.bmm, aten.sum, aten.mean)
def sum_outer_products(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """A sum along the batch: plain, with a weight for each sample, or as a product with a row of weights."""
    weights, product = None, None
    if node.target in (aten.mm.default, aten.bmm.default):
        weights, product = node_argument(node), _product_under(node.args[1])
        if product is None or symbols(value(weights)) or value(weights).shape[-1] != value(product).shape[0]:
            return None
    elif node.target in (aten.sum.dim_IntList, aten.mean.dim) and _reduced_dims(node) == [0]:
        terms = node_argument(node)
        product = _by_sample(terms)
        if terms.target is aten.mul.Tensor and len(terms.all_input_nodes) == 2:
            pair = node_argument(terms), node_argument(terms, 1)
            for first, weights in (pair, pair[::-1]):
                if (product := _by_sample(first)) and _is_column_of(weights, value(first)):
                    break
            else:
                return None
    if product is None or value(node).dtype != torch.float32:
        return None
    count = value(product).shape[0]
    if weights is not None and value(weights).numel() != count:
        return None
    left, right = _factors(rewriter, product)
    if weights is not None:
        dense = rewriter.call(aten.clone.default, weights, memory_format=torch.contiguous_format)
        left = rewriter.call(aten.mul.Tensor, left, rewriter.call(aten.view.default, dense, [count, 1]))
    total = rewriter.call(aten.mm.default, rewriter.call(aten.transpose.int, left, 0, 1), right)
    if node.target is aten.mean.dim:
        total = rewriter.call(aten.div.Tensor, total, count)
    return _shaped_like(rewriter, total, node)


def _is_column_of(weights: fx.Node, terms: torch.Tensor) -> bool:
    column = value(weights)
    if not isinstance(column, torch.Tensor) or symbols(column):
        return False
    return column.dtype == terms.dtype and column.shape == (terms.shape[0], *[1] * (terms.dim() - 1))


@rule(aten.sum, aten.linalg_vector_norm)
def square_outer_products(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """Each sample's sum of squares, or its root. In float64 neither factor's sum can overflow or vanish."""
    terms, is_norm = node_argument(node), node.target is aten.linalg_vector_norm.default
    if is_norm and argument(node, "ord") == 2:
        product = _by_sample(terms)
    elif node.target is aten.sum.dim_IntList and terms.target is aten.pow.Tensor_Scalar and terms.args[1] == 2:
        product = _by_sample(terms.args[0])
    else:
        return None
    if product is None or value(node).dtype != torch.float32 or _reduced_dims(node) != [*range(1, value(terms).dim())]:
        return None
    wide = [rewriter.call(aten._to_copy.default, each, dtype=torch.float64) for each in _factors(rewriter, product)]
    sums = [rewriter.call(aten.sum.dim_IntList, rewriter.call(aten.mul.Tensor, each, each), [1]) for each in wide]
    squares = rewriter.call(aten._to_copy.default, rewriter.call(aten.mul.Tensor, *sums), dtype=torch.float32)
    return _shaped_like(rewriter, rewriter.call(aten.sqrt.default, squares) if is_norm else squares, node)
