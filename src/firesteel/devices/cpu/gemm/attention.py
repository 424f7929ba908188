"""Matches PyTorch's fused CPU attention and its backward."""

import math
from typing import Any

import torch
from torch import fx

from firesteel.core.ir import KernelLayout, Routine
from firesteel.core.nodes import packet
from firesteel.devices.cpu.gemm import attention_rows, native
from firesteel.devices.cpu.gemm.attention_forward import emit_forward
from firesteel.devices.cpu.gemm.attention_kernels import Attention, Heads, Packers, Types, emit_backward
from firesteel.devices.cpu.gemm.matmul import FLOATS, block_function, broadcast_strides, dtype_of, packer
from firesteel.devices.cpu.gemm.native import RoutineCall, TensorArgument, compiled
from firesteel.devices.cpu.gemm.nodes import arguments_of, is_at_most, is_one, is_plain, same_sizes
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.targets import Target
from firesteel.loops.device import Match, Operand

_TRANSPOSES = (torch.ops.aten.transpose, torch.ops.aten.permute)
_FORWARD = ("query", "key", "value"), ("output", "logsumexp")
_BACKWARD = ("grad_output", "query", "key", "value", "output", "logsumexp"), ("grad_query", "grad_key", "grad_value")


def match(node: fx.Node, target: Target) -> Match | None:
    *tensors, dropout, causal, mask, scale = arguments_of(node)
    backward = len(tensors) > len(_FORWARD[0])
    given = dict(zip((_BACKWARD if backward else _FORWARD)[0], tensors))
    query, key, value = (given[name].meta["val"] for name in _FORWARD[0])
    if dropout != 0 or not isinstance(causal, bool) or not _is_constant(scale) or not all(map(is_plain, tensors)):
        return None
    dtypes = {tensor.meta["val"].dtype for name, tensor in given.items() if name != "logsumexp"}
    if query.dtype not in FLOATS or len(dtypes) > 1:
        return None
    # Our GEMMs here are float32, and PyTorch's use the bfloat16 unit.
    if query.dtype == torch.bfloat16 and target.has_bfloat16_dot:
        return None
    if not _shapes_agree(query, key, value) or any(r.dim() == 4 and not is_one(r.stride(3)) for r in node.meta["val"]):
        return None
    operands = [Operand(tensor, unit=None if name == "logsumexp" else 3) for name, tensor in given.items()]
    if mask is not None:
        added = mask.meta["val"]
        if added.dtype not in (query.dtype, torch.float32) or added.dim() not in (2, 4):
            return None
        full = (*query.shape[:3], key.shape[2])[-added.dim() :]
        broadcasts = all(is_one(size) or same_sizes(size, wanted) for size, wanted in zip(added.shape, full))
        if not broadcasts or not same_sizes(added.shape[-1], full[-1]):
            return None
        operands.append(Operand(mask, unit=added.dim() - 1))
    # A reader that transposes the output is about to merge its heads.
    merged = not backward and any(packet(user) in _TRANSPOSES for item in node.users for user in item.users)
    return Match("attention", tuple(operands), (backward, causal, scale), orders=((0, 2, 1, 3),) if merged else ())


def _is_constant(scale: object) -> bool:
    return scale is None or (isinstance(scale, int | float) and math.isfinite(scale))


def _shapes_agree(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    """The kernel checks nothing, so whatever is not certain is left to PyTorch."""
    if not query.dim() == key.dim() == value.dim() == 4 or any(
        same_sizes(size, 0) for size in (*query.shape, *key.shape)
    ):
        return False
    heads, key_heads = query.shape[1], key.shape[1]
    grouped = isinstance(heads, int) and isinstance(key_heads, int) and heads % key_heads == 0
    pairs = [*zip(key.shape, value.shape), (query.shape[0], key.shape[0]), (query.shape[3], key.shape[3])]
    return (grouped or same_sizes(heads, key_heads)) and all(same_sizes(*pair) for pair in pairs)


def _heads(position: int, layout: KernelLayout) -> Heads:
    strides = broadcast_strides(layout)
    return Heads(TensorArgument(position), layout.offset, *([0, 0, strides[0]] if len(strides) == 2 else strides[:3]))


def bind(routine: Routine, tiling: Tiling) -> RoutineCall:
    backward, causal, scale = routine.options
    operands, results = _BACKWARD if backward else _FORWARD
    names = *(*operands, "mask")[: len(routine.operands)], *results
    layouts = dict(zip(names, routine.operands + routine.results))
    (batch, heads, queries, width), (_, key_heads, keys, _) = layouts["query"].sizes, layouts["key"].sizes
    dtype = dtype_of(layouts["query"])
    sizes = batch, heads, key_heads, queries, keys, width
    constants = math.nan if scale is None else float(scale), int(causal)
    tensors: dict[str, Any] = {name: _heads(k, layout) for k, (name, layout) in enumerate(layouts.items())}
    types = Types(dtype, dtype_of(layouts["mask"]) if "mask" in layouts else None)
    if not backward and is_at_most(queries, attention_rows.MOST_QUERIES) and is_at_most(width, attention_rows.WIDEST):
        routine_for_rows = compiled(attention_rows.emit_attention_rows, tiling.target, tiling, types, width)
        return RoutineCall(routine_for_rows, native.flatten(Attention(*sizes, *constants, 0, Packers(), **tensors)))
    packers = Packers(
        left=packer(tiling, dtype, False, True),
        right=packer(tiling, dtype, True, True) if backward else 0,
        left_transposed=packer(tiling, dtype, False, False),
        right_transposed=packer(tiling, dtype, True, False) if backward else 0,
        float_transposed=packer(tiling, torch.float32, False, False),
        mask_transposed=packer(tiling, types.mask, False, False) if types.mask and not backward else 0,
    )
    record = Attention(*sizes, *constants, block_function(tiling) if backward else 0, packers, **tensors)
    emit = emit_backward if backward else emit_forward
    return RoutineCall(compiled(emit, tiling.target, tiling, types), native.flatten(record))
