"""GEMMs on the CPU, and the attention and convolution that are built from their parts.

Each family is imported when a graph first has one of its operators, since the first call waits for that.
"""

import importlib
from dataclasses import replace
from types import ModuleType

from torch import fx

from firesteel.core.code import NativeLaunch, RunLoader
from firesteel.core.ir import Routine
from firesteel.core.registry import lookup
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.tiling import Tiling, tiling_for
from firesteel.devices.cpu.targets import Target
from firesteel.loops.device import Match

_HOMES = {"matmul": "matmul", "cell_loop": "cell_loops", "pack_panels": "prepacking", "attention": "attention"}
"""The module that binds each routine, other than the convolutions."""


def _family(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def match(node: fx.Node, target: Target, load: RunLoader) -> Match | None:
    """The routine for the node, or None for an operator or a case of it that PyTorch should run."""
    match lookup(node.target).routine:
        case "gemm":
            return _family("libraries").match(node, target, load)
        case "scaled_gemm":
            return _family("matmul").match_scaled(node)
        case "block_scaled_gemm":
            return _family("matmul").match_block_scaled(node)
        case "convolution":
            return _family("convolution").match(node, target)
        case "convolution_backward":
            return _family("convolution").match_backward(node, target)
        case "cell_loop":
            return _family("cell_loops").match(node)
        case "attention" | "attention_backward":
            return _family("attention").match(node, target)
    return None


def bind(routine: Routine, target: Target, load: RunLoader, check_bounds: bool = False) -> NativeLaunch:
    """The launch of a routine. Its arguments, the buffers and then the scalars, are for the caller to add."""
    tiling = _family("matmul").tiling_of(routine, target, load) if routine.name == "matmul" else tiling_for(target)
    return launch(routine, replace(tiling, target=replace(target, checked=check_bounds)))


def launch(routine: Routine, tiling: Tiling) -> NativeLaunch:
    home = _HOMES.get(routine.name)
    call = (_family(home).bind if home else _family("convolution").BINDERS[routine.name])(routine, tiling)
    return native.launch(call, routine.buffer_count, tiling.target)
