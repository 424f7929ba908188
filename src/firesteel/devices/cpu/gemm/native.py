"""What all the routines here share: argument records, compiled helper functions and working memory.

Sizes, strides and even the addresses of helper functions are run-time arguments, so a routine compiles once for all
shapes. A record is a `NamedTuple` that is filled with `Argument`s in Python and read back as `IRValue`s natively.
"""

import functools
import itertools
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from firesteel.core.code import OUT_OF_MEMORY, EntryPoint, NativeLaunch
from firesteel.core.ir import Scalar
from firesteel.devices.cpu import bounds, jit
from firesteel.devices.cpu.builder import Builder, Module
from firesteel.devices.cpu.targets import Target
from firesteel.devices.cpu.values import I8, I32, I64, PTR, VOID, Index, IRValue, Type, ceil_div, round_up

LINE = 64
"""Bytes in a cache line."""

ELEMENT = 4
"""Bytes in a packed element: a float32, or a pair of bfloat16."""

PAD = LINE // ELEMENT
"""Added to strides, so that rows or panels do not compete for the same cache sets."""

WORK_PER_THREAD = 1 << 17
"""The multiply-adds, a few microseconds' worth, below which waking another thread does not pay."""

ENTRY, STATUS = "entry", I32
_HUGE_PAGE, _MADV_HUGEPAGE = 2 << 20, 14
_CONSTANT, _SLOT_ADDRESS = -1, -2  # in a launch's table, in place of the position of an argument


class TensorArgument(NamedTuple):
    """The address of a routine's buffer argument."""

    position: int


@dataclass(frozen=True)
class Slots:
    """The address of further slots, which hold these arguments."""

    arguments: tuple["Argument", ...]


Argument = int | float | Scalar | TensorArgument | EntryPoint | Slots
Field = Any
"""An `Argument` in Python, and an int64 `IRValue` in generated code."""

Record = TypeVar("Record", bound=tuple)


class RoutineCall(NamedTuple):
    routine: EntryPoint
    arguments: list[Argument]


def flatten(record: tuple) -> list[Argument]:
    nested = [flatten(item) if _is_record(type(item)) else [item] for item in record]
    return [argument for arguments in nested for argument in arguments]


def _is_record(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple) and kind not in (Scalar, TensorArgument)


def _width(kind: Any) -> int:
    return sum(map(_width, kind.__annotations__.values())) if _is_record(kind) else 1


def _members(kind: Any) -> Iterator[tuple[str, Any, int]]:
    position = 0
    for name, member in kind.__annotations__.items():
        yield name, member, position
        position += _width(member)


def read(builder: Builder, kind: type[Record], slots: IRValue, first: int = 0) -> Record:
    """Loads a record. Fields that go unused cost nothing."""
    fields = [
        read(builder, member, slots, first + at) if _is_record(member) else builder.load(I64, slots, first + at)
        for _, member, at in _members(kind)
    ]
    return kind(*fields)  # type: ignore[arg-type]


def position(kind: Any, *path: str) -> int:
    """How many slots of a record come before a member, or before a member of a member."""
    total = 0
    for name in path:
        kind, total = next((member, total + at) for other, member, at in _members(kind) if other == name)
    return total


def locate(builder: Builder, kind: type[tuple], slots: IRValue, name: str) -> IRValue:
    """The address of a record inside another."""
    return builder.offset(slots, I64, position(kind, name))


def write(builder: Builder, record: tuple) -> IRValue:
    """Puts a record of values on the stack, and returns its address."""
    fields: list[Any] = flatten(record)
    slots = builder.allocate(I64, len(fields))
    for index, field in enumerate(fields):
        builder.store(builder.value(field), slots, index)
    return slots


def generate(emit: Callable[..., None], target: Target, *options: object) -> Module:
    """The module that `emit(module, *options)` writes. It exports the function `ENTRY`."""
    # The launcher reads only the driver's tables.
    module = (bounds.CheckedModule if target.checked and emit is not _emit_launcher else Module)(target)
    emit(module, *options)
    return module


@functools.cache
def compiled(emit: Callable[..., None], target: Target, *options: object) -> EntryPoint:
    """Kept for good: there are a few dozen variants in all."""
    return jit.compile_module(generate(emit, target, *options)).routine(ENTRY)


_in_use: "weakref.WeakValueDictionary[object, EntryPoint]" = weakref.WeakValueDictionary()


def compiled_for_use(emit: Callable[..., None], target: Target, *options: object) -> EntryPoint:
    """As `compiled`, for code with a kernel in it. There is no end of those, so it lasts as long as its launches."""
    key = emit, target, options
    return _in_use.get(key) or _in_use.setdefault(key, compiled.__wrapped__(emit, target, *options))


def invoke(builder: Builder, function: IRValue, *arguments: Index, returns: Type = VOID) -> IRValue:
    return builder.call_address(function.to(PTR), returns, *map(builder.value, arguments))


def at(base: IRValue, size: Index, index: Index) -> IRValue:
    """The address `index` elements of `size` bytes past `base`, which is an address or an integer."""
    return base.builder.offset(base.to(PTR), I8, base.builder.value(index) * size)


def even_share(total: IRValue, limit: Index, multiple: Index) -> IRValue:
    """The size, a positive multiple, that cuts `total` into the fewest equal parts of about `limit` at most."""
    total = total.builder.max(total, 1)
    return round_up(ceil_div(total, ceil_div(total, limit)), multiple)


def threads_for(builder: Builder, work: IRValue) -> IRValue:
    threads = builder.variable(1)
    with builder.when(work >= 2 * WORK_PER_THREAD):
        threads.set(builder.min(builder.thread_count(), work // WORK_PER_THREAD))
    return threads.get()


def run_tasks(builder: Builder, threads: IRValue, count: IRValue, function: str, *arguments: Index) -> IRValue:
    """Calls `i32 function(*arguments, task)` for each task, and returns an error code.

    Each thread starts with a range of them, so number them in the order of the memory that they touch.
    """
    status, sharers = write(builder, (0,)), builder.min(threads, count)
    grain = builder.variable(builder.max(count, 1))
    with builder.when(sharers > 1):
        grain.set(builder.select(sharers < builder.thread_count(), ceil_div(count, sharers), 1))
    with builder.parallel(count, grain.get()) as (begin, end), builder.loop(begin, end) as task:
        error = builder.call(function, I32, *arguments, task)
        with builder.when(error.ne(0)):
            builder.atomic("or", status, error.to(I64))
    return builder.load(I64, status).to(I32)


def either(size: Scalar, limit: int, small: RoutineCall, large: RoutineCall, target: Target) -> RoutineCall:
    """Makes one call if `size` turns out to be at most `limit`, and otherwise the other."""
    head: list[Argument] = [size, limit, small.routine, large.routine, len(small.arguments)]
    return RoutineCall(compiled(_emit_either, target), head + small.arguments + large.arguments)


def _emit_either(module: Module) -> None:
    with module.function(ENTRY, [PTR], I32) as builder:
        size, limit, small, large, skipped = (builder.slot(position) for position in range(5))
        slots = builder.offset(builder.arguments[0], I64, builder.select(size <= limit, 0, skipped) + 5)
        builder.ret(invoke(builder, builder.select(size <= limit, small, large), slots, returns=I32))


def scratch(builder: Builder, elements: Sequence[Index]) -> list[IRValue]:
    """Aligned areas of these sizes for this thread alone, valid until it asks again, or returns the error code.

    The memory stays with the thread, so a steady state has no page faults. Huge pages keep packed blocks contiguous
    in the physically indexed caches.
    """
    *starts, size = itertools.accumulate(
        (round_up(builder.value(area), PAD) * ELEMENT for area in elements),
        initial=builder.value(bounds.SCRATCH_HEADER),
    )
    key = builder.load(I64, builder.symbol("firesteel_scratch_key"))
    held = builder.variable(builder.call("pthread_getspecific", PTR, key))
    capacity = builder.variable(0)
    with builder.when(held.get().ne(0)):
        capacity.set(builder.load(I64, held.get()))
    with builder.when(capacity.get() < size):
        grown = round_up(size, _HUGE_PAGE)
        builder.call("free", VOID, held.get())
        held.set(builder.call("aligned_alloc", PTR, _HUGE_PAGE, grown))
        builder.call("pthread_setspecific", I32, key, held.get())
        with builder.when(held.get().eq(0)):
            builder.ret(builder.const(I32, OUT_OF_MEMORY))
        if "linux" in builder.target.triple:
            builder.call("madvise", I32, held.get(), grown, builder.const(I32, _MADV_HUGEPAGE))
        builder.store(grown, held.get())
    builder.store(size, held.get(), 1)
    return [at(held.get(), 1, start) for start in starts]


def launch(call: RoutineCall, buffers: int, target: Target) -> NativeLaunch:
    """The call, for a driver that passes `buffers` addresses and then the scalars."""
    table: list[int | EntryPoint] = []
    arguments = list(call.arguments)
    for argument in arguments:  # The list grows meanwhile.
        if isinstance(argument, Slots):
            table += [_SLOT_ADDRESS, len(arguments)]
            arguments += argument.arguments
        elif isinstance(argument, TensorArgument | Scalar):
            table += [argument.position + (buffers if isinstance(argument, Scalar) else 0), 0]
        elif isinstance(argument, float):
            table += [_CONSTANT, *struct.unpack("q", struct.pack("d", argument))]
        else:
            table += [_CONSTANT, argument]
    return NativeLaunch(compiled(_emit_launcher, target), table=[call.routine, len(arguments), *table])


def _emit_launcher(module: Module) -> None:
    with module.function(ENTRY, [PTR, PTR], I32) as builder:
        given, table = builder.arguments
        if module.target.checked:
            bounds.share_stack(builder)
        count = builder.load(I64, table, 1)
        slots = builder.effect(PTR, f"alloca i64, {count}")
        with builder.loop(0, count) as position:
            source = builder.load(I64, table, 2 * position + 2)
            constant = builder.offset(table, I64, 2 * position + 3)
            value = builder.load(I64, builder.select(source < 0, constant, at(given, 8, source)))
            builder.store(builder.select(source.eq(_SLOT_ADDRESS), at(slots, 8, value).to(I64), value), slots, position)
        builder.ret(invoke(builder, builder.load(I64, table), slots, returns=I32))
