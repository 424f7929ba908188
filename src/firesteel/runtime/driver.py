"""Runs a sequence of CPU kernels in one call from Python.

One native function, `driver.ll`, interprets a table of launches, so loading a run compiles nothing. It depends on the
layout of this Python's objects, and so it is assembled here and is no part of any package.
"""

import array
import functools
import string
import threading
from collections.abc import Callable
from pathlib import Path

import torch

from firesteel.core import code, system
from firesteel.core.code import EntryPoint, NativeRun
from firesteel.runtime.machine_code import BOUNDS, address, assemble, builtin
from firesteel.torch_private.layout import tensor_handle_offset

_turn = threading.Lock()  # There is one table of bounds, so checked launches take turns.
system.at_fork(before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release)


def load_run(run: NativeRun) -> Callable[..., int]:
    """A builtin whose arguments are CPU tensors (passed on as addresses), ints and floats.

    It returns zero, or stops at the first routine that fails and returns its code.
    """
    if run.checks:
        return functools.partial(_run_checked, run, [load_run(NativeRun([launch])) for launch in run.launches])
    values = max((slot + 1 for launch in run.launches for slot, _ in launch.args), default=0)
    widest = max((len(launch.args) for launch in run.launches), default=0)
    table, located = array.array("q", [values, widest, run.release_gil]), functools.cache(address)
    for launch in run.launches:
        table.extend([located(launch.routine), len(launch.args), len(launch.table)])
        table.extend(number for argument in launch.args for number in argument)
        table.extend(item if isinstance(item, int) else located(item) for item in launch.table)
    table.append(0)
    return builtin(_driver(), (table.tobytes(), torch.Tensor, run))


def _run_checked(run: NativeRun, launches: list[Callable[..., int]], *values: torch.Tensor | float) -> int:
    extents = [_extent(value) for value in values if isinstance(value, torch.Tensor)]
    for launch, (tensors, description) in zip(launches, run.checks):
        own = [limit for tensor in tensors for limit in extents[tensor]]
        with _turn:
            BOUNDS[code.BOUNDS_FAILED], BOUNDS[code.BOUNDS_COUNT] = 0, len(tensors)
            BOUNDS[code.BOUNDS_EXTENTS : code.BOUNDS_EXTENTS + len(own)] = [*own]
            error = launch(*values, *(limit for extent in extents for limit in extent))
            if error == code.OUT_OF_BOUNDS or BOUNDS[code.BOUNDS_FAILED]:
                raise AssertionError(description)
        if error:
            return error
    return 0


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1 if tensor.numel() else 0) * tensor.element_size()


@functools.cache
def _driver() -> EntryPoint:
    text = string.Template(Path(__file__).with_suffix(".ll").read_text()).substitute(
        TYPE=object.__basicsize__ - 8,
        TUPLE_ITEMS=tuple.__basicsize__,
        BYTES_CONTENTS=bytes.__basicsize__ - 1,
        TENSOR_HANDLE=tensor_handle_offset(),
        OUT_OF_MEMORY=code.OUT_OF_MEMORY,
    )
    return assemble(text).routine("run")
