"""Which operators are known to compute their results from their arguments alone.

Any other, a custom one included, may draw random numbers, keep state or do I/O. So each call of it runs exactly once
and in its turn: it is never merged, dropped, folded or recomputed.
"""

import functools

import torch

from firesteel.torch_private.rewriting import Operator, schema

_COLLECTIVES = """
    all_reduce all_reduce_coalesced all_gather_into_tensor all_gather_into_tensor_coalesced all_to_all_single
    reduce_scatter_tensor reduce_scatter_tensor_coalesced broadcast wait_tensor
"""
# A functional collective is a function of every rank's arguments, and all ranks rewrite their graphs alike.
_KNOWN = frozenset(
    {
        *(f"_c10d_functional::{name}" for name in _COLLECTIVES.split()),
        "_dtensor::shard_dim_alltoall",
        "firesteel::block_scaled_mm",
        "firesteel::grouped_float8_mm",
    }
)
_READ_OUTSIDE_STATE = frozenset({"aten::from_file"})

_EMPTY = "empty empty_like empty_permuted empty_quantized empty_strided new_empty new_empty_strided resize resize_as"
UNDEFINED = frozenset(getattr(torch.ops.aten, name) for name in _EMPTY.split())
"""Operators whose results hold whatever was in their memory before."""


@functools.cache
def is_opaque(op: Operator) -> bool:
    """Whether the operator may do more than its schema and its tags say."""
    name = schema(op).name
    return name in _READ_OUTSIDE_STATE if op.namespace in ("aten", "prims") else name not in _KNOWN
