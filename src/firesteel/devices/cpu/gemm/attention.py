"""Matches PyTorch's fused CPU attention, our operators for dropout and `flex_attention`, and their backwards."""

import math
from typing import Any

import torch
from torch import fx

from firesteel.core import dropout_attention
from firesteel.core import flex_attention as flex
from firesteel.core.ir import KernelLayout, KernelSize, Routine
from firesteel.core.nodes import packet
from firesteel.devices.cpu.gemm import attention_rows, native
from firesteel.devices.cpu.gemm.attention_backward import emit_backward
from firesteel.devices.cpu.gemm.attention_forward import emit_forward
from firesteel.devices.cpu.gemm.attention_kernels import Attention, Heads, Packers, Types
from firesteel.devices.cpu.gemm.matmul import FLOATS, block_function, broadcast_strides, dtype_of, packer
from firesteel.devices.cpu.gemm.native import RoutineCall, TensorArgument, compiled
from firesteel.devices.cpu.gemm.nodes import arguments_of, is_at_most, is_one, is_plain, same_sizes
from firesteel.devices.cpu.gemm.score_functions import ScoreFunction, compile_formula
from firesteel.devices.cpu.gemm.tiling import Tiling
from firesteel.devices.cpu.targets import Target
from firesteel.loops.device import Match, Operand
from firesteel.loops.formulas import check_formula

_TRANSPOSES = (torch.ops.aten.transpose, torch.ops.aten.permute)
_FORWARD = ("query", "key", "value"), ("output", "logsumexp")
_BACKWARD = ("grad_output", "query", "key", "value", "output", "logsumexp"), ("grad_query", "grad_key", "grad_value")


def match(node: fx.Node, target: Target) -> Match | None:
    if node.target in (flex.FORWARD, flex.BACKWARD):
        return _match_flex(node)
    *tensors, dropout, causal, mask, scale = arguments_of(node)
    keep = [tensors.pop()] if node.target in (dropout_attention.FORWARD, dropout_attention.BACKWARD) else []
    backward = len(tensors) > len(_FORWARD[0])
    given = dict(zip((_BACKWARD if backward else _FORWARD)[0], tensors))
    query, key, value = (given[name].meta["val"] for name in _FORWARD[0])
    if dropout != 0 and not keep:
        return None
    if not isinstance(causal, bool) or not _is_constant(scale) or not all(map(is_plain, tensors)):
        return None
    dtypes = {tensor.meta["val"].dtype for name, tensor in given.items() if name != "logsumexp"}
    if query.dtype not in FLOATS or len(dtypes) > 1:
        return None
    # Our GEMMs here are float32, and PyTorch's use the bfloat16 unit. A few queries need no GEMM.
    few_queries = not backward and is_at_most(query.shape[-2], attention_rows.MOST_QUERIES)
    if query.dtype == torch.bfloat16 and target.has_bfloat16_dot and not few_queries:
        return None
    if not _shapes_agree(query, key, value) or any(r.dim() == 4 and not is_one(r.stride(3)) for r in node.meta["val"]):
        return None
    operands = [Operand(tensor, unit=None if name == "logsumexp" else 3) for name, tensor in given.items()]
    operands += [Operand(each, unit=3) for each in keep]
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
    options = backward, causal, scale, dropout
    return Match("attention", tuple(operands), options, orders=((0, 2, 1, 3),) if merged else ())


def _match_flex(node: fx.Node) -> Match | None:
    """The operands are those of plain attention, then `visible`, for a backward `grad_logsumexp`, and the tables."""
    query, key, value, visible, tables, formula, scale, *saved = arguments_of(node)
    tensors, extras = [query, key, value], [visible]
    if saved:
        output, logsumexp, grad_output, grad_logsumexp = saved
        tensors, extras = [grad_output, *tensors, output, logsumexp], [visible, grad_logsumexp]
    if not all(map(is_plain, (*tensors, *extras, *tables))) or not _is_constant(scale):
        return None
    if not _shapes_agree(*(each.meta["val"] for each in (query, key, value))):
        return None
    if any(result.dim() == 4 and not is_one(result.stride(3)) for result in node.meta["val"]):
        return None
    check_formula(formula, [each.meta["val"] for each in tables])
    operands = [Operand(each, unit=3 if each.meta["val"].dim() == 4 else None) for each in tensors]
    options = bool(saved), False, scale, 0.0, formula
    return Match("attention", (*operands, *map(Operand, (*extras, *tables))), options)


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


def _are_few(queries: KernelSize, width: KernelSize) -> bool:
    return is_at_most(queries, attention_rows.MOST_QUERIES) and is_at_most(width, attention_rows.WIDEST)


def bind(routine: Routine, tiling: Tiling) -> RoutineCall:
    backward, causal, scale, dropout, *formula = routine.options
    operands, results = _BACKWARD if backward else _FORWARD
    extras = ["visible", "grad_logsumexp"][: 1 + backward] if formula else ["keep", "mask"] if dropout else ["mask"]
    names = *operands, *extras
    count = len(routine.operands)
    positions = dict(zip(names, range(count))) | {name: count + k for k, name in enumerate(results)}
    layouts = {name: (routine.operands + routine.results)[position] for name, position in positions.items()}
    (batch, heads, queries, width), (_, key_heads, keys, _) = layouts["query"].sizes, layouts["key"].sizes
    dtype = dtype_of(layouts["query"])
    sizes = batch, heads, key_heads, queries, keys, width
    constants = math.nan if scale is None else float(scale), 1.0 / (1 - dropout), int(causal)
    tensors: dict[str, Any] = {name: _heads(positions[name], layout) for name, layout in layouts.items()}
    types = Types(dtype, dtype_of(layouts["mask"]) if "mask" in layouts else None, bool(formula), bool(dropout))
    if formula:
        body = compile_formula(formula[0], routine.operands[len(names) :], len(names), not backward, tiling.target)
        tensors["score_function"] = ScoreFunction(
            *body, tensors.pop("visible"), broadcast_strides(layouts["visible"])[3]
        )
    elif not backward and not dropout and _are_few(queries, width):
        routine_for_rows = compiled(attention_rows.emit_attention_rows, tiling.target, tiling, types, width)
        return RoutineCall(routine_for_rows, native.flatten(Attention(*sizes, *constants, 0, Packers(), **tensors)))
    packers = Packers(
        left=packer(tiling, dtype, False, True),
        right=packer(tiling, dtype, True, True) if backward else 0,
        left_transposed=packer(tiling, dtype, False, False),
        right_transposed=packer(tiling, dtype, True, False) if backward else 0,
        float_transposed=packer(tiling, torch.float32, False, False),
        mask_transposed=packer(tiling, types.mask, False, False) if types.mask and not backward else 0,
        keep_transposed=packer(tiling, torch.uint8, False, False) if dropout and not backward else 0,
    )
    record = Attention(*sizes, *constants, block_function(tiling) if backward else 0, packers, **tensors)
    emit = emit_backward if backward else emit_forward
    return RoutineCall(compiled(emit, tiling.target, tiling, types), native.flatten(record))
