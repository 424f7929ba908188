"""Runs one operator through its match and routine, with no scheduler in between, and watches the memory around it."""

import dataclasses
import math

import torch
from devices.cpu.cpu_support import sequence
from torch import fx

import firesteel.operators  # noqa: F401  (fills the registry)
from firesteel.core.ir import KernelLayout, Routine, Scalar
from firesteel.devices.cpu import gemm, targets
from firesteel.devices.cpu.gemm.tiling import tiling_for
from firesteel.runtime.driver import load_run

MARGIN = 256


def shaped_like(name, pairs=False):
    """The named processor's tiling, in instructions that this machine has."""
    real = tiling_for(targets.NAMED[name], pairs)
    return dataclasses.replace(real, target=targets.host().with_lanes(real.lanes))


def tiling(name):
    processor, _, pairs = name.partition("+")
    return tiling_for(targets.host(), bool(pairs)) if processor == "host" else shaped_like(processor, bool(pairs))


def node_for(operator, *args, **kwargs):
    graph = fx.Graph()

    def place(argument):
        if not isinstance(argument, torch.Tensor):
            return argument
        node = graph.placeholder("tensor")
        node.meta["val"] = argument
        return node

    node = graph.call_function(operator, tuple(map(place, args)), {name: place(item) for name, item in kwargs.items()})
    node.meta["val"] = operator(*args, **kwargs)
    return node


def _among_nans(like):
    """NaNs with the strides of `like`, and the larger memory that they lie in."""
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(like.shape, like.stride()))
    memory = torch.full((span + 2 * MARGIN,), math.nan).to(like.dtype)
    return memory.as_strided(like.shape, like.stride(), MARGIN), memory


def _as_asked(operand):
    tensor = operand.node.meta["val"]
    if operand.order is not None:
        tensor = torch.empty_permuted(tensor.shape, operand.order, dtype=tensor.dtype).copy_(tensor)
    elif operand.unit is not None and tensor.stride(operand.unit) != 1:
        tensor = tensor.transpose(operand.unit, -1).contiguous().transpose(operand.unit, -1)
    view, memory = _among_nans(tensor)
    distinct = tuple(slice(None) if stride else slice(1) for stride in view.stride())
    view[distinct] = tensor[distinct]
    return view, memory


def prepare(node, symbolic=False):
    """A routine, its values and its results. With `symbolic`, every size and stride but 1 is passed at run time."""
    # Nothing is timed for a target other than the host, so no GEMM goes to a library.
    match = match_here(node, dataclasses.replace(targets.host(), name="untimed"))
    assert match is not None and match.native
    expected = node.meta["val"] if isinstance(node.meta["val"], tuple) else (node.meta["val"],)
    operands = [_as_asked(operand) for operand in match.operands]
    results = []
    for like, order in zip(expected, [*match.orders, *[None] * len(expected)]):
        if like is not None:
            results.append(
                _among_nans(like if order is None else torch.empty_permuted(like.shape, order, dtype=like.dtype))
            )
    scalars = []

    def size(number):
        if not symbolic or number == 1:
            return number
        scalars.append(number)
        return Scalar(len(scalars) - 1)

    def layouts(tensors):
        return tuple(
            KernelLayout(
                str(view.dtype).removeprefix("torch."),
                tuple(map(size, view.shape)),
                tuple(map(size, view.stride())),
                size(MARGIN),
            )
            for view, _ in tensors
        )

    routine = Routine(match.name, match.options, layouts(operands), layouts(results))
    return routine, [*(memory for _, memory in operands + results), *scalars], results


def run_node(node, tiling_name="host", symbolic=False):
    return run_routine(*prepare(node, symbolic), tiling_name)


def run_routine(routine, values, results, tiling_name="host"):
    launch = gemm.launch(routine, tiling(tiling_name))
    assert sequence([dataclasses.replace(launch, args=[(n, 0) for n in range(len(values))])])(*values) == 0
    for _, memory in results:
        assert memory[:MARGIN].isnan().all() and memory[-MARGIN:].isnan().all(), "wrote outside the result"
    return [view for view, _ in results]


def check(operator, *args, tiling_name="host", symbolic=False, tolerance=None, **kwargs):
    """Compares with PyTorch, to a tolerance relative to the result's largest finite magnitude.

    Inputs are of order one, so a result that cancels to zero still carries their rounding errors: hence the floor.
    """
    node = node_for(operator, *args, **kwargs)
    expected = node.meta["val"] if isinstance(node.meta["val"], tuple) else (node.meta["val"],)
    expected = [tensor for tensor in expected if tensor is not None]
    for got, want in zip(run_node(node, tiling_name, symbolic), expected, strict=True):
        relative = tolerance or {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[want.dtype]
        largest = float(want.nan_to_num(0, 0, 0).abs().max()) if want.numel() else 0
        torch.testing.assert_close(got, want, rtol=0, atol=relative * max(largest, 0.1), equal_nan=True)


def match_here(node, target=None):
    return gemm.match(node, target or targets.host(), load_run)
