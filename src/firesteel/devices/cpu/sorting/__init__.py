"""`sort` and `topk` along contiguous rows. Equal elements come out in eager's order, though PyTorch promises none."""

import dataclasses
import functools

import torch
from torch import fx

from firesteel.core import ir
from firesteel.core.code import NativeLaunch, NativeRun, RunLoader
from firesteel.core.loop_body.tensors import dtype_name
from firesteel.core.nodes import argument, item_index, node_argument
from firesteel.devices.cpu import jit, targets
from firesteel.devices.cpu.gemm import native
from firesteel.devices.cpu.gemm.native import Slots, TensorArgument
from firesteel.devices.cpu.sorting.rows import DTYPES, SortedRows, SortMethod, emit_sort
from firesteel.loops.device import Match, Operand
from firesteel.torch_private.fakes import plain_kernels
from firesteel.torch_private.rewriting import size_hint

NAME = "sort"

_LONGEST_ROW = 1 << 21  # A thread keeps its working memory, which is up to 32 bytes an element.


def match(node: fx.Node, load: RunLoader) -> Match | None:
    source, selects = node_argument(node), argument(node, "k") is not None
    x = source.meta["val"]
    if dtype_name(x.dtype) not in DTYPES or not x.dim():
        return None
    dim, descending = argument(node, "dim") % x.dim(), argument(node, "largest" if selects else "descending")
    if size_hint(x.shape[dim]) > _LONGEST_ROW or not isinstance(descending, bool):
        return None
    only_values = all(user.op == "call_function" and not (item_index(user) and user.users) for user in node.users)
    method: SortMethod | None = SortMethod.STABLE
    if selects:
        method = SortMethod.TOP if argument(node, "sorted") else SortMethod.TOP_UNSORTED
        method = method if _agrees_with_topk(load) else None
    elif not only_values and not argument(node, "stable"):
        method = _method_of_unstable_sort(load)
    if method is None:
        return None
    order = (*(each for each in range(x.dim()) if each != dim), dim)
    return Match(NAME, (Operand(source, order=order),), (dim, descending, int(method)), orders=(order, order))


def bind(routine: ir.Routine, target: targets.Target) -> NativeLaunch:
    (dim, descending, method), (x,) = routine.options, routine.operands
    others = (*x.sizes[:dim], *x.sizes[dim + 1 :])
    source, values, indices = map(TensorArgument, range(3))
    length, kept = x.sizes[dim], routine.results[0].sizes[dim]
    rows = SortedRows(source, x.offset, values, indices, length, kept, -descending, method, len(others), Slots(others))
    call = native.RoutineCall(native.compiled(emit_sort, target, x.dtype), native.flatten(rows))
    return native.launch(call, routine.buffer_count, target)


# How eager orders equal elements depends on its version and its C++ library, so it is tried once on a row full of them.


def _ties() -> torch.Tensor:
    return (torch.arange(1500, device="cpu") ** 2 % 2311 % 23).float()


def _our_indices(x: torch.Tensor, kept: int, method: SortMethod, load: RunLoader) -> torch.Tensor:
    tensors = x, x.new_empty(kept), x.new_empty(kept, dtype=torch.int64)
    source, *results = (ir.KernelLayout(dtype_name(t.dtype), (len(t),), (1,), 0) for t in tensors)
    launch = bind(ir.Routine(NAME, (0, True, int(method)), (source,), tuple(results)), targets.host())
    jit.finish_launches([launch])
    load(NativeRun([dataclasses.replace(launch, args=[(position, 0) for position in range(3)])]))(*tensors)
    return tensors[2]


@functools.cache
def _agrees_with_topk(load: RunLoader) -> bool:
    with plain_kernels():
        x, cases = _ties(), ((23, SortMethod.TOP), (24, SortMethod.TOP), (200, SortMethod.TOP_UNSORTED))
        return all(_our_indices(x, k, how, load).equal(x.topk(k, sorted=how == SortMethod.TOP)[1]) for k, how in cases)


@functools.cache
def _method_of_unstable_sort(load: RunLoader) -> SortMethod | None:
    with plain_kernels():
        x, methods = _ties(), (SortMethod.STABLE, SortMethod.QUICK)
        wanted = x.sort(descending=True).indices
        return next((method for method in methods if _our_indices(x, len(x), method, load).equal(wanted)), None)
