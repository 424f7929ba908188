"""What each instruction does. A handler returns None to go on to the next one, and ENTERED if it moved control."""

from __future__ import annotations

import builtins
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import tracebacks
from .attributes import get_attribute, get_method
from .errors import Thrown
from .frames import Frame
from .generators import finish_generator, start_generator, suspend_generator
from .host import MISSING, Call, Deferred
from .lookup import ENTERED, finish_import
from .operators import truth
from .registry import RESOLVERS
from .twins.generator import Generator, finalise
from .twins.primitives import EXHAUSTED, PRIMITIVES
from .twins.statements import call_starred

if TYPE_CHECKING:
    from .machine import Machine  # a circle for types only: the machine calls this module, and passes itself

HANDLERS: dict[str, Callable[[Machine, Frame, Any], Any]] = {}
_GENERATORS = (Generator, types.GeneratorType)


def _instruction(handler: Any) -> Any:
    HANDLERS[handler.__name__.strip("_").upper()] = handler
    return handler


def _deliver(machine: Machine, frame: Frame, result: object) -> object:
    if type(result) is Call:
        result = machine.call(result.function, result.args, result.kwargs)
    if result is ENTERED:
        return ENTERED
    frame.stack.append(result)
    return None


def _pop_many(frame: Frame, count: int) -> list[Any]:
    first = len(frame.stack) - count
    values = frame.stack[first:]
    del frame.stack[first:]
    return values


def read_slot(machine: Machine, frame: Frame, index: int) -> Any:
    value = frame.slots[index]
    if issubclass(type(value), Deferred):
        value = frame.slots[index] = machine.host.force(value)
    return value


def _unbound(frame: Frame, index: int) -> Thrown:
    name = frame.program.slot_names[index]
    problem = f"variable '{name}' where it is not associated with a value"
    if index < frame.program.first_free:
        return Thrown(UnboundLocalError(f"cannot access local {problem}"))
    return Thrown(NameError(f"cannot access free {problem} in enclosing scope", name=name))


def _undefined(name: str) -> Thrown:
    return Thrown(NameError(f"name '{name}' is not defined", name=name))


@_instruction
def _const(machine: Machine, frame: Frame, value: object) -> None:
    frame.stack.append(value)


@_instruction
def _pop(machine: Machine, frame: Frame, _: None) -> object:
    dropped = frame.stack.pop()
    return _close_if_abandoned(machine, frame, dropped, None) if type(dropped) in _GENERATORS else None


def _close_if_abandoned(machine: Machine, frame: Frame, generator: Generator, operand: object) -> object:
    """Do what reference counting would, and then run this instruction again on `operand`."""
    frame.stack.append(operand)
    abandoned = machine.host.is_abandoned(generator, machine.frames)
    frame.stack.pop()
    if not abandoned:
        return None
    machine.call(finalise, (generator, operand), {})
    frame.pc -= 1
    return ENTERED


@_instruction
def _copy(machine: Machine, frame: Frame, depth: int) -> None:
    frame.stack.append(frame.stack[-depth])


@_instruction
def _swap(machine: Machine, frame: Frame, depth: int) -> None:
    stack = frame.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


@_instruction
def _spread(machine: Machine, frame: Frame, _: None) -> None:
    frame.stack += frame.stack.pop()[::-1]


@_instruction
def _frame(machine: Machine, frame: Frame, field: str) -> None:
    frame.stack.append(getattr(frame, field))


@_instruction
def _load(machine: Machine, frame: Frame, index: int) -> None:
    value = read_slot(machine, frame, index)
    if value is MISSING:
        raise _unbound(frame, index)
    frame.stack.append(value)


@_instruction
def _take(machine: Machine, frame: Frame, index: int) -> None:
    frame.stack.append(read_slot(machine, frame, index))
    frame.slots[index] = MISSING


@_instruction
def _store(machine: Machine, frame: Frame, index: int) -> None:
    frame.slots[index] = frame.stack.pop()


@_instruction
def _delete(machine: Machine, frame: Frame, index: int) -> None:
    if read_slot(machine, frame, index) is MISSING:
        raise _unbound(frame, index)
    frame.slots[index] = MISSING


@_instruction
def _make_cell(machine: Machine, frame: Frame, index: int) -> None:
    value = read_slot(machine, frame, index)
    frame.slots[index] = machine.host.made(types.CellType() if value is MISSING else types.CellType(value))


@_instruction
def _load_cell(machine: Machine, frame: Frame, index: int) -> None:
    value = machine.host.read_cell(read_slot(machine, frame, index))
    if value is MISSING:
        raise _unbound(frame, index)
    frame.stack.append(value)


@_instruction
def _store_cell(machine: Machine, frame: Frame, index: int) -> None:
    machine.host.write_cell(read_slot(machine, frame, index), frame.stack.pop())


@_instruction
def _delete_cell(machine: Machine, frame: Frame, index: int) -> None:
    cell = read_slot(machine, frame, index)
    if machine.host.read_cell(cell) is MISSING:
        raise _unbound(frame, index)
    machine.host.write_cell(cell, MISSING)


@_instruction
def _load_global(machine: Machine, frame: Frame, name: str) -> None:
    host = machine.host
    finish_import(frame.globals, name)
    value = host.read_name(frame.globals, name)
    if value is MISSING:
        namespace = host.read_name(frame.globals, "__builtins__")
        if not isinstance(namespace, dict):
            namespace = vars(builtins) if namespace is MISSING else host.read_field(namespace, "__dict__")
        value = host.read_name(namespace, name)
        if value is MISSING:
            raise _undefined(name)
    frame.stack.append(value)


@_instruction
def _store_global(machine: Machine, frame: Frame, name: str) -> None:
    machine.host.write_name(frame.globals, name, frame.stack.pop())


@_instruction
def _delete_global(machine: Machine, frame: Frame, name: str) -> None:
    if machine.host.read_name(frame.globals, name) is MISSING:
        raise _undefined(name)
    machine.host.write_name(frame.globals, name, MISSING)


@_instruction
def _attribute(machine: Machine, frame: Frame, name: str) -> Any:
    owner = frame.stack.pop()
    if not machine.inlines:
        return _deliver(machine, frame, machine.native(getattr, (owner, name)))
    return _deliver(machine, frame, get_attribute(machine, owner, name))


@_instruction
def _method(machine: Machine, frame: Frame, name: str) -> Any:
    """Leave a function and its receiver, or MISSING and the attribute."""
    owner = frame.stack[-1]
    function = get_method(machine, owner, name) if machine.inlines else MISSING
    frame.stack.insert(-1, function)
    return _attribute(machine, frame, name) if function is MISSING else None


@_instruction
def _apply(machine: Machine, frame: Frame, operands: tuple[object, tuple[int, ...], int, tuple[object, ...]]) -> object:
    function, picks, pops, extra = operands
    stack = frame.stack
    args = (*map(stack.__getitem__, picks), *extra)
    if pops:
        del stack[-pops:]
    resolver = RESOLVERS.get(id(function)) if machine.inlines else None
    result = MISSING if resolver is None else resolver.resolve(machine, *args)
    return _deliver(machine, frame, machine.dispatch(function, args, {}) if result is MISSING else result)


@_instruction
def _call(machine: Machine, frame: Frame, operands: tuple[int, tuple[str, ...]]) -> object:
    count, names = operands
    function, *args = _pop_many(frame, count + 2)
    if function is MISSING:
        function = args.pop(0)
    elif args[0] is MISSING:
        del args[0]
    kwargs = {}
    if names:
        kwargs = dict(zip(names, args[-len(names) :]))
        del args[-len(names) :]
    return _deliver(machine, frame, machine.call(function, tuple(args), kwargs))


@_instruction
def _call_starred(machine: Machine, frame: Frame, _: None) -> object:
    keywords = frame.stack.pop()
    pairs = () if keywords is MISSING else machine.host.items(keywords)
    first, second, args = _pop_many(frame, 3)
    function = second if first is MISSING else first
    if not all(issubclass(type(name), str) for name, _ in pairs):
        raise Thrown(TypeError("keywords must be strings"))
    if type(args) is tuple:
        return _deliver(machine, frame, machine.call(function, args, dict(pairs)))
    names, values = zip(*pairs) if pairs else ((), ())
    return _deliver(machine, frame, Call(call_starred, (function, args, names, values)))


@_instruction
def _build(machine: Machine, frame: Frame, operands: tuple[object, int]) -> object:
    """Gather values. `dict` takes keys and values in turn, and `zip` takes values and then a tuple of keys."""
    kind, count = operands
    values = _pop_many(frame, count)
    result: Any
    if kind is tuple:
        result = tuple(values)
    elif kind is list:
        result = machine.host.made(values)
    elif kind is slice:
        result = slice(*values)
    elif kind is set:
        result = machine.native(set, (tuple(values),))
    elif kind is str:
        plain = all(type(value) is str for value in values)
        result = "".join(values) if plain else machine.native(str.join, ("", tuple(values)))
    else:
        pairs = tuple(zip(values.pop(), values) if kind is zip else zip(values[::2], values[1::2]))
        plain = all(type(key) in PRIMITIVES for key, _ in pairs)
        result = machine.host.made(dict(pairs)) if plain else machine.native(dict, (pairs,))
    return _deliver(machine, frame, result)


@_instruction
def _make_function(machine: Machine, frame: Frame, flags: int) -> None:
    stack, host = frame.stack, machine.host
    code = stack.pop()
    parts = [stack.pop() if flags & bit else None for bit in (8, 16, 4, 2, 1)]
    closure, annotate, annotations, keyword_defaults, defaults = parts
    namespace = frame.program.twin_globals if frame.program.is_twin else frame.globals
    function = types.FunctionType(code, namespace, None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    if sys.version_info >= (3, 14) and annotate is not None:
        annotate.__qualname__ = f"{function.__qualname__}.__annotate__"
        function.__annotate__ = annotate
    if annotations is not None:
        function.__annotations__ = host.made(dict(zip(annotations[::2], annotations[1::2])))
    stack.append(host.made(function))


@_instruction
def _is(machine: Machine, frame: Frame, expected: bool) -> None:
    right = frame.stack.pop()
    frame.stack[-1] = machine.host.same(frame.stack[-1], right) == expected


@_instruction
def _truth(machine: Machine, frame: Frame, _: None) -> object:
    if type(frame.stack[-1]) is bool:
        return None
    value = frame.stack.pop()
    return _deliver(machine, frame, truth(machine, value) if machine.inlines else machine.native(bool, (value,)))


@_instruction
def _jump(machine: Machine, frame: Frame, operands: tuple[Any, ...]) -> Any:
    if operands[0] <= frame.pc:
        machine.host.back_edge()
    frame.pc = operands[0]
    return ENTERED


@_instruction
def _branch(machine: Machine, frame: Frame, operands: tuple[int, object, bool]) -> Any:
    """Pop a value, and jump if whether it is the constant comes out as expected."""
    _, constant, expected = operands
    value = frame.stack.pop()
    same = value is constant or (type(value) not in PRIMITIVES and machine.host.same(value, constant))
    return _jump(machine, frame, operands) if same == expected else None


@_instruction
def _exit_loop(machine: Machine, frame: Frame, operands: tuple[int, int]) -> object:
    if frame.stack[-1] is not EXHAUSTED:
        return None
    frame.pc, pops = operands
    _pop_many(frame, pops)
    return ENTERED


@_instruction
def _return(machine: Machine, frame: Frame, _: None) -> object:
    result = frame.stack.pop()
    if not (machine.is_real or frame.program.is_twin):
        for index, value in enumerate(frame.slots):
            if type(value) is Generator:
                frame.slots[index] = MISSING
                if _close_if_abandoned(machine, frame, value, result):
                    return ENTERED
    if frame.generator is None:
        return machine.leave(result)
    finish_generator(machine, frame, None)
    if frame.in_loop:
        return machine.leave(EXHAUSTED)
    stop = machine.host.made(StopIteration() if result is None else StopIteration(result))
    machine.frames.pop()
    raise Thrown(stop, fresh=False)


@_instruction
def _start_generator(machine: Machine, frame: Frame, _: None) -> object:
    return machine.leave(start_generator(machine, frame))


@_instruction
def _yield(machine: Machine, frame: Frame, _: int | None) -> object:
    value = frame.stack.pop()
    for index in range(len(frame.slots)):
        read_slot(machine, frame, index)
    suspend_generator(machine, frame)
    return machine.leave(value)


@_instruction
def _raise(machine: Machine, frame: Frame, count: int) -> None:
    if count == 0:
        error = machine.call(sys.exception, (), {})
        if error is None:
            raise Thrown(RuntimeError("No active exception to reraise"))
        raise Thrown(error, fresh=False, chain=False, trace=False)
    error, *cause = _pop_many(frame, count)
    if cause:
        machine.host.raising(error)
        tracebacks.set_cause(error, cause[0])
    raise Thrown(error, fresh=False)


@_instruction
def _reraise(machine: Machine, frame: Frame, _: None) -> None:
    raise Thrown(frame.stack.pop(), fresh=False, chain=False, trace=False)


@_instruction
def _enter_handler(machine: Machine, frame: Frame, _: None) -> None:
    frame.stack.insert(-1, frame.handled)
    frame.handled = frame.stack[-1]


@_instruction
def _leave_handler(machine: Machine, frame: Frame, _: None) -> None:
    frame.handled = frame.stack.pop()


@_instruction
def _handle_match(machine: Machine, frame: Frame, _: None) -> None:
    """In `except*`, the part of a group that matched becomes the handled exception."""
    if frame.stack[-1] is not None:
        frame.handled = frame.stack[-1]
