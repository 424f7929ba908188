"""Matrix products, attention, convolution and dropout masks on the CPU."""

from collections.abc import Callable
from dataclasses import replace

from torch import fx

from firesteel.core.code import LibraryCall, NativeLaunch, RunLoader
from firesteel.core.ir import Routine
from firesteel.devices.cpu.gemm import attention, bernoulli, convolution, libraries, matmul, native
from firesteel.devices.cpu.gemm.tiling import Tiling, tiling_for
from firesteel.devices.cpu.targets import Target
from firesteel.loops.device import Claim

_GEMMS = ("aten.mm.default", "aten.bmm.default", "aten.addmm.default", "aten.baddbmm.default")
_CLAIMS: dict[str, Callable[[fx.Node, Target], Claim | None]] = {
    "aten._scaled_mm.default": matmul.claim_scaled,
    "firesteel.block_scaled_mm.default": matmul.claim_block_scaled,
    "aten.convolution.default": convolution.claim,
    "aten._scaled_dot_product_flash_attention_for_cpu.default": attention.claim,
    "aten._scaled_dot_product_flash_attention_for_cpu_backward.default": attention.claim,
    "aten.bernoulli.p": lambda node, target: bernoulli.claim(node),
}
_BINDERS = {"matmul": matmul.bind, "attention": attention.bind, "convolution": convolution.bind}


def claim(node: fx.Node, target: Target, load: RunLoader) -> Claim | None:
    """An offer to compute the node, or None for an operator or a case of it that PyTorch should run."""
    if str(node.target) in _GEMMS:
        return libraries.claim(node, target, load)
    rule = _CLAIMS.get(str(node.target))
    return rule(node, target) if rule else None


def bind(routine: Routine, target: Target, load: RunLoader, check_bounds: bool = False) -> NativeLaunch:
    """The launch of a claimed routine. Its arguments, the buffers and then the scalars, are for the caller to add."""
    tiling = matmul.tiling_of(routine, target, load) if routine.name == "matmul" else tiling_for(target)
    return launch(routine, replace(tiling, target=replace(target, checked=check_bounds)))


def launch(routine: Routine, tiling: Tiling) -> NativeLaunch:
    call = _BINDERS[routine.name](routine, tiling)
    return native.launch(call, len(routine.operands) + len(routine.results), tiling.target)


def function(routine: Routine, target: Target) -> LibraryCall:
    """What runs a claim that is not native."""
    if routine.name == bernoulli.NAME:
        return bernoulli.function(routine, target)
    return LibraryCall("linear", (len(routine.operands) > 2,))
