"""The order in which the rules run."""

from torch import fx

from firesteel.core import events
from firesteel.passes.attention import fold_attention_mask, group_queries
from firesteel.passes.convolutions import split_convolution_gradients
from firesteel.passes.deep_products import split_deep_products
from firesteel.passes.driver import Observer, Rewriter
from firesteel.passes.folding import fold_constants, fold_uniform_operands
from firesteel.passes.narrowing import narrow_to_what_is_read
from firesteel.passes.outer_products import square_outer_products, sum_outer_products
from firesteel.passes.overlap import overlap_collectives
from firesteel.passes.rules import (
    decompose,
    drop_idle_copies,
    drop_idle_views,
    drop_neutral_operands,
    merge_equal_calls,
    scatter_onto_gemm,
)

SWEEPS = (
    (drop_idle_views, merge_equal_calls),
    (fold_attention_mask, sum_outer_products, square_outer_products),
    (group_queries, split_convolution_gradients, split_deep_products),
    (fold_constants, decompose),
    (narrow_to_what_is_read,),
    (
        drop_idle_views,
        fold_uniform_operands,
        drop_idle_copies,
        drop_neutral_operands,
        scatter_onto_gemm,
        merge_equal_calls,
    ),
)


@events.stage("passes")
def simplify(gm: fx.GraphModule, observer: Observer | None = None) -> fx.GraphModule:
    """An equivalent graph in functional form, made of primitives where it can be. `gm` is left as it is.

    `observer(name, rewriter)` is called after each change, with the name of the rule that made it.
    """
    rewriter = Rewriter.of_copy(gm, observer)
    run_sweeps(rewriter)
    overlap_collectives(rewriter.graph)
    return rewriter.module()


def run_sweeps(rewriter: Rewriter) -> None:
    rewriter.remove_dead_code()
    for name, attribute in rewriter.attributes.items():
        if isinstance(attribute, fx.GraphModule):
            rewriter.attributes[name] = simplify(attribute, rewriter.observer)
    for rules in SWEEPS:
        rewriter.sweep(rules)
