"""GEMMs on the CPU, and the attention and convolution that are built from their parts."""

from dataclasses import replace

from torch import fx

from firesteel.core.code import NativeLaunch, RunLoader
from firesteel.core.ir import Routine
from firesteel.core.registry import lookup
from firesteel.devices.cpu.gemm import attention, cell_loops, convolution, libraries, matmul, native, prepacking
from firesteel.devices.cpu.gemm.tiling import Tiling, tiling_for
from firesteel.devices.cpu.targets import Target
from firesteel.loops.device import Match

_BINDERS = {
    "matmul": matmul.bind,
    cell_loops.NAME: cell_loops.bind,
    prepacking.NAME: prepacking.bind,
    "attention": attention.bind,
    **convolution.BINDERS,
}


def match(node: fx.Node, target: Target, load: RunLoader) -> Match | None:
    """The routine for the node, or None for an operator or a case of it that PyTorch should run."""
    match lookup(node.target).routine:
        case "gemm":
            return libraries.match(node, target, load)
        case "scaled_gemm":
            return matmul.match_scaled(node)
        case "block_scaled_gemm":
            return matmul.match_block_scaled(node)
        case "convolution":
            return convolution.match(node, target)
        case "convolution_backward":
            return convolution.match_backward(node, target)
        case cell_loops.NAME:
            return cell_loops.match(node)
        case "attention" | "attention_backward":
            return attention.match(node, target)
    return None


def bind(routine: Routine, target: Target, load: RunLoader, check_bounds: bool = False) -> NativeLaunch:
    """The launch of a routine. Its arguments, the buffers and then the scalars, are for the caller to add."""
    tiling = matmul.tiling_of(routine, target, load) if routine.name == "matmul" else tiling_for(target)
    return launch(routine, replace(tiling, target=replace(target, checked=check_bounds)))


def launch(routine: Routine, tiling: Tiling) -> NativeLaunch:
    call = _BINDERS[routine.name](routine, tiling)
    return native.launch(call, routine.buffer_count, tiling.target)
