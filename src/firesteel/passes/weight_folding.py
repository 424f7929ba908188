"""Rules for frozen weights. They add work on the weights, which is done once, and take work from each call."""

from collections.abc import Iterator

import torch
from torch import fx

from firesteel.core.nodes import argument, is_frozen, node_argument, readers
from firesteel.core.size import hint
from firesteel.operators import lookup
from firesteel.passes.driver import Replacement, Rewriter, rule
from firesteel.passes.values import GEMMS, key, layout, value

aten = torch.ops.aten

_FEW_ROWS = 16
_Layer = tuple[fx.Node, fx.Node, fx.Node | None]  # a GEMM, its weight and its bias


def _frozen_call(rewriter: Rewriter, target: object, *args: object) -> fx.Node:
    node = rewriter.call(target, *args)
    node.meta["frozen"] = True
    return node


def _weights_of(node: fx.Node) -> tuple[fx.Node, fx.Node | None] | None:
    """The weight and the bias of a convolution or a linear layer, if they are frozen."""
    if node.target is aten.convolution.default and not argument(node, "transposed"):
        weight, bias = node_argument(node, 1), argument(node, "bias")
    elif node.target in GEMMS and not node.kwargs:
        weight, bias = node_argument(node, -1), node_argument(node) if len(node.args) == 3 else None
    else:
        return None
    if not is_frozen(weight) or (bias and not (is_frozen(bias) and layout(value(bias)).sizes == (_channels(node),))):
        return None
    return weight, bias


def _channels(node: fx.Node) -> object:
    return layout(value(node)).sizes[1]


def _with_weights(rewriter: Rewriter, node: fx.Node, weight: fx.Node, bias: fx.Node | None, val: object) -> fx.Node:
    if node.target is aten.convolution.default:
        return rewriter.emit(node.target, (node.args[0], weight, bias, *node.args[3:]), val, dict(node.kwargs))
    if bias is None:
        return rewriter.emit(aten.mm.default, (node.args[-2], weight), val)
    return rewriter.emit(aten.addmm.default, (bias, node.args[-2], weight), val)


@rule(aten.mul, aten.add)
def fold_into_weights(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """A factor or a term for each output channel, as of a batch norm, goes into the layer's weight and bias.

    A narrower weight would be rounded again, by far more than a sum is, so this is for float32 and float64 only.
    """
    if len(node.args) != 2 or len(node.all_input_nodes) != 2 or node.kwargs:
        return None
    layer, vector = sorted(node.all_input_nodes, key=is_frozen)
    weights = _weights_of(layer)
    if not weights or not is_frozen(vector) or len(layer.users) > 1 or key(value(layer)) != key(value(node)):
        return None
    dtype, rank = value(node).dtype, value(node).dim()
    sizes = [*[1] * rank, *value(vector).shape][-rank:]
    if dtype not in (torch.float32, torch.float64) or value(vector).dtype != dtype:
        return None
    if sizes != [1, _channels(layer), *[1] * (rank - 2)] or not value(vector).is_contiguous():
        return None
    (weight, bias), vector = weights, _frozen_call(rewriter, aten.view.default, vector, [-1])
    if node.target is aten.mul.Tensor:
        factors = (
            vector if layer.target in GEMMS else _frozen_call(rewriter, aten.view.default, vector, [-1, *sizes[2:], 1])
        )
        weight, bias = (
            _frozen_call(rewriter, node.target, weight, factors),
            bias and _frozen_call(rewriter, node.target, bias, vector),
        )
    else:
        bias = _frozen_call(rewriter, node.target, bias, vector) if bias else vector
    return _with_weights(rewriter, layer, weight, bias, value(node))


def _siblings(node: fx.Node) -> Iterator[_Layer]:
    """The linear layers with the same input as this one, in order."""
    left = node_argument(node, -2)
    for user in sorted(left.users):
        if user.target in GEMMS and user.args[-2] is left and not is_frozen(user) and (weights := _weights_of(user)):
            yield user, *weights


def _can_be_a_slice(rewriter: Rewriter, node: fx.Node) -> bool:
    """Whether its readers take any strides, and none is pointwise work that would have been the GEMM's store."""
    if rewriter.is_observed(node):
        return False
    few_rows = hint(value(node).shape[0]) <= _FEW_ROWS
    return all(few_rows or not lookup(reader.target).fuses_pointwise for reader in readers(node))


@rule(aten.mm, aten.addmm)
def merge_gemms(rewriter: Rewriter, node: fx.Node) -> Replacement:
    """Linear layers that share their input, such as query, key and value, become one with the weights side by side."""
    if node not in rewriter.memo:
        layers = [each for each in _siblings(node) if _can_be_a_slice(rewriter, each[0])]
        if len(layers) < 2 or layers[0][0] is not node:
            return None
        merged, start = _merged(rewriter, layers), 0
        for layer, _, _ in layers:
            rewriter.memo[layer] = merged, 1, start, _channels(layer)
            start += value(layer).shape[1]
    return rewriter.emit(aten.narrow_copy.default, rewriter.memo[node], value(node))


def _zero_bias(rewriter: Rewriter, layer: fx.Node) -> fx.Node:
    zeros = value(layer).new_empty(value(layer).shape[1])
    return rewriter.emit(
        aten.full.default, (list(zeros.shape), 0), zeros, {"dtype": zeros.dtype, "device": zeros.device}
    )


def _merged(rewriter: Rewriter, layers: list[_Layer]) -> fx.Node:
    first, bias = layers[0][0], None
    stacked = _frozen_call(
        rewriter, aten.cat.default, [_frozen_call(rewriter, aten.t.default, own) for _, own, _ in layers]
    )
    if any(own for _, _, own in layers):
        biases = [own or _zero_bias(rewriter, each) for each, _, own in layers]
        bias = _frozen_call(rewriter, aten.cat.default, biases)
    result = value(first).new_empty(value(first).shape[0], value(stacked).shape[0])
    return _with_weights(rewriter, first, _frozen_call(rewriter, aten.t.default, stacked), bias, result)
