"""Hands a large GEMM to PyTorch's own kernel or to oneDNN where one of them is faster, as with AMX."""

import dataclasses
import math

import torch
from torch import fx

from firesteel.core.code import RunLoader
from firesteel.core.ir import KernelLayout, Routine
from firesteel.core.nodes import node_argument
from firesteel.devices.cpu import targets
from firesteel.devices.cpu.gemm import choice, matmul, native
from firesteel.devices.cpu.gemm.matmul import GemmOptions
from firesteel.devices.cpu.gemm.nodes import same_sizes
from firesteel.loops.device import Match, Operand
from firesteel.torch_private.global_state import reduces_float32
from firesteel.torch_private.onednn import onednn_linear

_TRIAL = 512, 768, 512
_LEAST_WORK = 1 << 27
_LEAST_WORK_WITH_AMX = 1 << 21
_ASSUMED_SIZE = 256
"""Stands in for a symbolic size."""


def _trials(dtype: torch.dtype, options: GemmOptions, load: RunLoader) -> choice.Trials:
    def ones(rows: int, columns: int, row_major: bool) -> torch.Tensor:
        tensor = torch.ones(rows * columns, dtype=dtype, device="cpu")
        return tensor.view(rows, columns) if row_major else tensor.view(columns, rows).t()

    (rows, columns, depth), target = _TRIAL, targets.host()
    left, right = ones(rows, depth, options.left_along_depth), ones(depth, columns, not options.right_along_depth)
    tensors = left, right, ones(rows, columns, True)
    layouts = tuple(
        KernelLayout(str(dtype).removeprefix("torch."), tuple(each.shape), each.stride()) for each in tensors
    )
    routine = Routine("matmul", options, layouts[:2], layouts[2:])
    launch = native.launch(matmul.bind(routine, matmul.tiling_of(routine, target, load)), len(tensors), target)
    trials = {"ours": choice.runner(load, launch, *tensors), "pytorch": lambda: torch.mm(left, right)}
    if dtype == torch.float32 and all(options[:2]) and (linear := onednn_linear()):
        trials["onednn"] = lambda: linear(left, right.t(), None)
    return trials


def match(node: fx.Node, target: targets.Target, load: RunLoader) -> Match | None:
    """`matmul.match_plain`, unless a library is faster for this type and layout."""
    ours, result = matmul.match_plain(node), node.meta["val"]
    if ours is None or (result.dtype == torch.float32 and reduces_float32("matmul")):
        return None
    if (packed := matmul.prepacked(ours, target)) is not ours:
        return packed
    depth = ours.operands[0].node.meta["val"].shape[-1]
    sizes = [size if isinstance(size, int) else _ASSUMED_SIZE for size in (*result.shape[-2:], depth)]
    if result.dtype != torch.float32 and "amx-bf16" in target.features:
        large = math.prod(sizes) >= _LEAST_WORK_WITH_AMX and min(sizes) >= 16
    else:
        # Without a matrix unit, the libraries have no fast float16 or bfloat16 path that is worth timing.
        fast = result.dtype == torch.float32 or (result.dtype == torch.bfloat16 and target.has_bfloat16_dot)
        large = fast and math.prod(sizes) >= _LEAST_WORK and min(sizes) > matmul.SWAPPED_ROWS
    if not large:
        return ours
    options = GemmOptions._make(ours.options)
    layout = GemmOptions(options.left_along_depth, options.right_along_depth)
    question = f"gemm {result.dtype} {layout[:2]} {_TRIAL}"
    winner = choice.fastest(target, question, lambda: _trials(result.dtype, layout, load))
    if winner == "onednn" and _is_linear(node, options):
        left, right, *bias = ours.operands
        operands = Operand(left.node, order=(0, 1)), Operand(right.node, order=(1, 0)), *bias
        return dataclasses.replace(ours, name="linear", operands=operands, native=False, library=True, store=False)
    return None if winner == "pytorch" else ours


def _is_linear(node: fx.Node, options: GemmOptions) -> bool:
    result = node.meta["val"]
    if result.dim() != 2 or (options.alpha, options.beta) != (1, 1):
        return False
    return not options.extras or same_sizes(tuple(node_argument(node).meta["val"].shape), tuple(result.shape[1:]))
