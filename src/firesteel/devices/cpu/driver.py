"""Runs a sequence of routines in one call from Python, with the GIL released.

A routine is `i32 routine(ptr slots, ptr table)`: its arguments are 8-byte slots (addresses, int64 or float64), the
table holds constants of its launch, and it returns zero or an error code. One native function, compiled once,
interprets a list of launches, so making a sequence compiles nothing.
"""

import array
import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.devices.cpu import jit, targets
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.values import F64, I8, I32, I64, PTR, VOID, Value
from firesteel.torch_private.layout import tensor_handle_offset

OUT_OF_MEMORY = -1
"""The error code of a routine that could not allocate its working memory. It is raised as `MemoryError`."""

Run = Callable[..., int]

_METH_FASTCALL = 0x80
_BYTES_HEADER = bytes.__basicsize__ - 1
_TUPLE_HEADER = tuple.__basicsize__


@dataclass(frozen=True)
class Launch:
    """An argument `(n, offset)` is the call's nth value plus `offset`, which for a tensor is in bytes.

    A routine in `table` stands for its address. A launch holds nothing else of this process, so it can be stored.
    """

    routine: jit.Routine
    args: Sequence[tuple[int, int]] = ()
    table: Sequence[int | jit.Routine] = ()


def finish(launches: Iterable[Launch]) -> None:
    """Compiles all that these launches need at once, which is faster than one by one as they are used."""
    words = [word for launch in launches for word in (launch.routine, *launch.table)]
    jit.finish(word.library for word in (*words, _entry()) if isinstance(word, jit.Routine))


def sequence(launches: Sequence[Launch], *, release_gil: bool = True) -> Run:
    """A builtin `run(*values)`, whose values are CPU tensors (passed as addresses), ints and floats.

    It returns zero, or stops at the first routine that fails and returns its code. Keeping the GIL suits only work
    that takes microseconds.
    """
    values = max((slot + 1 for launch in launches for slot, _ in launch.args), default=0)
    widest = max((len(launch.args) for launch in launches), default=0)
    table = array.array("q", [values, widest, len(launches), release_gil, tensor_handle_offset()])
    for launch in launches:
        table.extend([launch.routine.address, len(launch.args), len(launch.table)])
        table.extend(number for argument in launch.args for number in argument)
        table.extend(word if isinstance(word, int) else word.address for word in launch.table)
    return builtin(_entry(), (table.tobytes(), torch.Tensor, tuple(launches)))


class _MethodDef(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


@functools.cache
def _definition(entry: jit.Routine) -> _MethodDef:
    definition = _MethodDef(b"run", entry.address, _METH_FASTCALL, None)
    # Builtins point at their definition until they are freed, which at exit may be after this module is.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((definition, entry)))
    return definition


def builtin(entry: jit.Routine, state: tuple[object, ...]) -> Callable[..., Any]:
    """A Python function around `ptr entry(ptr state, ptr arguments, i64 count)`. The entry's code is never freed."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return signature(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(_definition(entry)), state, None)


def state_item(builder: Builder, position: int) -> Value:
    """In the entry of a builtin, an item of its state."""
    return builder.load(PTR, tuple_items(builder.arguments[0]), position)


def state_table(builder: Builder) -> Value:
    """In the entry of a builtin, the contents of the `bytes` that its state starts with."""
    return builder.offset(state_item(builder, 0), I8, _BYTES_HEADER)


def tuple_items(boxed: Value) -> Value:
    return boxed.builder.offset(boxed, I8, _TUPLE_HEADER)


def type_of(boxed: Value) -> Value:
    return boxed.builder.load(PTR, boxed, object.__basicsize__ // 8 - 1)


def none(builder: Builder) -> Value:
    return builder.symbol("_Py_NoneStruct")


def new_reference(boxed: Value) -> Value:
    return boxed.builder.call("Py_NewRef", PTR, boxed)


def raise_if(builder: Builder, condition: Value, exception: str, message: str) -> None:
    with builder.when(condition):
        text = builder.module.table(f"message.{len(builder.module.definitions)}", I8, message.encode() + b"\0")
        builder.call("PyErr_SetString", VOID, builder.load(PTR, builder.symbol(exception)), builder.symbol(text))
        builder.ret(builder.const(PTR, 0))


def _unbox(builder: Builder, boxed: Value, handle_offset: Value, destination: Value) -> None:
    kind = type_of(boxed)
    is_tensor = builder.call("PyType_IsSubtype", I32, kind, state_item(builder, 1)).ne(0)
    with builder.when(is_tensor):
        failed = builder.call("aoti_torch_get_data_ptr", I32, builder.offset(boxed, I8, handle_offset), destination)
        raise_if(builder, failed.ne(0), "PyExc_RuntimeError", "a tensor passed to a compiled kernel has no memory")
    with builder.when(~is_tensor):
        is_float = builder.call("PyType_IsSubtype", I32, kind, builder.symbol("PyFloat_Type")).ne(0)
        with builder.when(is_float):
            builder.store(builder.call("PyFloat_AsDouble", F64, boxed), destination)
        with builder.when(~is_float):
            builder.store(builder.call("PyLong_AsLongLong", I64, boxed), destination)
            with builder.when(builder.call("PyErr_Occurred", PTR).ne(0)):
                builder.ret(builder.const(PTR, 0))


@functools.cache
def _entry() -> jit.Routine:
    module = Module(targets.host())
    with module.function("run", [PTR, PTR, I64], PTR) as builder:
        _, arguments, given = builder.arguments
        table = state_table(builder)
        values, widest, launches, release_gil, handle_offset = (builder.load(I64, table, n) for n in range(5))
        raise_if(builder, given < values, "PyExc_TypeError", "too few values for this sequence of kernels")
        frame = builder.effect(PTR, f"alloca i64, {values + widest}")
        slots = builder.offset(frame, I64, values)
        with builder.loop(0, values) as position:
            _unbox(builder, builder.load(PTR, arguments, position), handle_offset, builder.offset(frame, I64, position))

        thread, cursor = builder.variable(0, PTR), builder.variable(builder.offset(table, I64, 5))
        status = builder.variable(0, I32)
        with builder.when(release_gil.ne(0)):
            thread.set(builder.call("PyEval_SaveThread", PTR))
        with builder.loop(0, launches), builder.when(status.get().eq(0)):
            launch = cursor.get()
            count = builder.load(I64, launch, 1)
            with builder.loop(0, count) as slot:
                source, offset = (builder.load(I64, launch, 2 * slot + n) for n in (3, 4))
                builder.store(builder.load(I64, frame, source) + offset, slots, slot)
            constants = builder.offset(launch, I64, 2 * count + 3)
            status.set(builder.call_address(builder.load(PTR, launch), I32, slots, constants))
            cursor.set(builder.offset(constants, I64, builder.load(I64, launch, 2)))
        with builder.when(release_gil.ne(0)):
            builder.call("PyEval_RestoreThread", VOID, thread.get())
        exhausted = status.get().eq(OUT_OF_MEMORY)
        raise_if(builder, exhausted, "PyExc_MemoryError", "a compiled kernel could not allocate its working memory")
        builder.ret(builder.call("PyLong_FromLongLong", PTR, status.get().to(I64)))
    return jit.compile_module(module).routine("run")
