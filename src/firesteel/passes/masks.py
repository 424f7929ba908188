"""Proves that an additive attention mask is the causal one, or hides nothing."""

from typing import Any, Literal

import torch
from torch import fx

from firesteel.passes.driver import Rewriter
from firesteel.passes.folding import Constants, uniform
from firesteel.passes.values import layout, value
from firesteel.torch_private.rewriting import on_real_tensors

_LONGEST_FORMULA = 500

Kind = Literal["causal", "open"]


def classify(rewriter: Rewriter, mask: fx.Node, queries: Any, keys: Any) -> Kind | None:
    """What a mask does to scores of `queries` rows and `keys` columns; None if it does something else, or may."""
    sizes = layout(value(mask)).sizes
    if len(sizes) < 2 or not value(mask).is_floating_point():
        return None
    if (mask, queries, keys) not in rewriter.memo:
        constants = Constants.of(rewriter)
        kind = _by_value(constants.compute(mask)) if mask in constants.nodes else _by_formula(mask)
        rewriter.memo[mask, queries, keys] = kind if kind == "open" or sizes[-2:] == (queries, keys) else None
    return rewriter.memo[mask, queries, keys]


def _by_formula(mask: fx.Node) -> Kind | None:
    """For masks too large to compute, or of symbolic sizes."""
    pending, visits = [mask], 0  # A node counts once for each use, as it does in the formula.
    while pending:
        node = pending.pop()
        if isinstance(value(node), torch.Tensor) and uniform(node) is None:
            visits += 1
            if node.op == "placeholder" or visits > _LONGEST_FORMULA:
                return None
            fx.node.map_arg((node.args, node.kwargs), pending.append)
    from firesteel.passes.mask_formulas import NoFormula, corners

    try:
        past, future = corners(mask)
    except NoFormula:
        return None
    if not past.is_zero:
        return None
    return "open" if future.is_zero else "causal" if future == -torch.inf else None


def _by_value(mask: torch.Tensor | None) -> Kind | None:
    if mask is None:
        return None
    with on_real_tensors():
        if not mask.any():
            return "open"
        causal = mask.new_full(mask.shape[-2:], -torch.inf).triu(1)
        return "causal" if (mask == causal).all() else None
