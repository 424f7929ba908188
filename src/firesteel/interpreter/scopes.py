"""Builtins that look at the calling frame, and the fast paths of statements."""

from __future__ import annotations
import __future__

import builtins
import functools
import inspect
import sys
import traceback
import types
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from . import tracebacks
from .attributes import bind, get_attribute
from .decoding import program_of
from .frames import Frame
from .host import MISSING, Call
from .instructions import read_slot
from .lookup import PLAIN_METHODS, find_special, is_subclass, then
from .registry import resolves
from .twins import primitives, protocols, statements
from .twins.primitives import ABSENT

if TYPE_CHECKING:
    from .machine import Machine  # a circle for types only: the machine calls this module, and passes itself

_MIRRORED_FRAMES = 50
_FUTURE_ANNOTATIONS = __future__.annotations.compiler_flag


@resolves(globals, needs_frame=True)
def _globals(machine: Machine) -> object:
    frame = machine.user_frame()
    return MISSING if frame is None else frame.globals


@resolves(locals, needs_frame=True)
def _locals(machine: Machine) -> object:
    frame = machine.user_frame()
    return MISSING if frame is None else _variables(machine, frame)


def _variables(machine: Machine, frame: Frame) -> object:
    if not frame.code.co_flags & inspect.CO_OPTIMIZED:
        return frame.namespace
    variables = {}
    for index, name in enumerate(frame.program.slot_names):
        value = read_slot(machine, frame, index)
        if type(value) is types.CellType and (name in frame.code.co_cellvars or index >= frame.program.first_free):
            value = machine.host.read_cell(value)
        if value is not MISSING:
            variables[name] = value
    return machine.host.made(variables)


@resolves(vars, needs_frame=True)
def _vars(machine: Machine, owner: object = MISSING) -> object:
    if owner is MISSING:
        return _locals(machine)
    return Call(protocols.attributes_of, (owner,)) if machine.inlines else MISSING


@resolves(dir, needs_frame=True)
def _dir(machine: Machine, owner: object = MISSING) -> object:
    if owner is MISSING:
        return then(_locals(machine), sorted)
    return Call(protocols.names_of, (owner,)) if machine.inlines else MISSING


def _resolve_evaluation(function: Callable[..., object]) -> None:
    @resolves(function, needs_frame=True)
    def evaluate(
        machine: Machine, source: Iterable[object], scope: Any = None, namespace: object = None, /, **options: object
    ) -> object:
        scope, namespace = options.pop("globals", scope), options.pop("locals", namespace)
        caller = machine.user_frame()
        if caller is None:
            return MISSING
        if scope is None:
            scope, namespace = caller.globals, _locals(machine) if namespace is None else namespace
        namespace = scope if namespace is None else namespace
        code = MISSING
        if machine.inlines and not options and type(scope) is dict and issubclass(type(namespace), dict):
            code = _compiled(machine, source, function.__name__, caller.code)
        if type(code) is not types.CodeType or code.co_flags & inspect.CO_OPTIMIZED or not program_of(code).runnable:
            return machine.native(function, (source, scope, namespace), options)
        if machine.host.read_name(scope, "__builtins__") is MISSING:
            machine.host.write_name(scope, "__builtins__", vars(builtins))
        call = Call(statements.run_code, (code, scope, namespace))
        return call if function is eval else then(call, protocols.discard)


def _compiled(machine: Machine, source: object, mode: str, caller: types.CodeType) -> object:
    if type(source) is not str:
        return source if type(source) is types.CodeType and not source.co_freevars else MISSING
    source = source.lstrip(" \t") if mode == "eval" else source
    return machine.native(compile, (source, "<string>", mode, caller.co_flags & _FUTURE_ANNOTATIONS, True))


@resolves(statements.run_code)
def _run_code(machine: Machine, code: types.CodeType, scope: object, namespace: object) -> object:
    program = program_of(code)
    frame = Frame(program, [MISSING] * len(program.slot_names), scope)
    frame.namespace = namespace
    return machine.enter(frame)


_resolve_evaluation(eval)
_resolve_evaluation(exec)


def _resolve_inspection(function: Callable[..., object]) -> None:
    @resolves(function, needs_frame=True)
    def inspect_stack(machine: Machine, /, *args: Any, **kwargs: object) -> object:
        if not machine.is_real:
            return MISSING
        frames = [frame for frame in machine.frames[-_MIRRORED_FRAMES:] if not frame.is_twin]
        mirrored = [(frame, _variables(machine, frame)) for frame in frames]
        return machine.native(tracebacks.beneath(mirrored, functools.partial(function, *args, **kwargs)), ())


for _function in (sys._getframe, inspect.currentframe, inspect.stack, warnings.warn, traceback.extract_stack):
    _resolve_inspection(_function)

if sys.version_info >= (3, 12):

    @resolves(sys._getframemodulename, needs_frame=True)
    def _module_of_frame(machine: Machine, depth: int = 0) -> object:
        frames = [frame for frame in machine.frames if not frame.is_twin]
        return machine.host.read_name(frames[-1 - depth].globals, "__name__") if depth < len(frames) else MISSING


@resolves(sys.exception, needs_frame=True)
def _exception(machine: Machine) -> object:
    error = machine.handled()
    return MISSING if error is None else error


@resolves(sys.exc_info, needs_frame=True)
def _exception_info(machine: Machine) -> object:
    error = machine.handled()
    return MISSING if error is None else _triple(machine, error)


def _triple(machine: Machine, error: BaseException) -> tuple[object, ...]:
    return machine.host.type_of(error), error, machine.host.read_field(error, "__traceback__")


@resolves(primitives.apply, needs_frame=True)
def _apply(machine: Machine, function: object, args: tuple[object, ...], names: tuple[str, ...]) -> Call:
    split = len(args) - len(names)
    return Call(function, args[:split], dict(zip(names, args[split:])))


@resolves(primitives.native)
def _native(machine: Machine, function: object, /, *args: object, **kwargs: object) -> object:
    return machine.native(function, args, kwargs)


@resolves(primitives.reentered)
def _reentered(machine: Machine, value: object) -> bool:
    *outer, current = machine.frames
    frames = [frame for frame in outer if frame.program is current.program]
    return any(machine.host.same(read_slot(machine, frame, 0), value) for frame in frames)


@resolves(statements.unpack)
def _unpack(machine: Machine, iterable: object, count: int) -> object:
    if type(iterable) is list:
        iterable = machine.native(tuple, (iterable,))
    return iterable if type(iterable) is tuple and len(iterable) == count else MISSING


@resolves(statements.extend_starred)
def _extend_starred(machine: Machine, target: object, source: object) -> object:
    return machine.native(list.extend, (target, source)) if type(source) in (list, tuple) else MISSING


@resolves(statements.update_starred)
def _update_starred(machine: Machine, target: object, source: object) -> object:
    return machine.native(dict.update, (target, source)) if type(source) is dict else MISSING


@resolves(statements.merge_keywords)
def _merge_keywords(machine: Machine, target: dict[object, object], source: object, function: object) -> object:
    if type(source) is not dict:
        return MISSING
    names = [name for name, _ in machine.host.items(target)]
    if any(machine.native(dict.__contains__, (source, name)) for name in names):
        return MISSING
    return machine.native(dict.update, (target, source))


@resolves(statements.look_up_name)
def _look_up_name(machine: Machine, namespace: object, name: str) -> object:
    if type(namespace) is not dict:
        return MISSING
    value = machine.host.read_name(namespace, name)
    return ABSENT if value is MISSING else value


@resolves(statements.import_from)
def _import_from(machine: Machine, module: object, name: str) -> object:
    value = get_attribute(machine, module, name, ABSENT)
    return MISSING if value is ABSENT or type(value) is Call else value


@resolves(statements.context_methods)
def _context_methods(machine: Machine, manager: object) -> object:
    methods = [find_special(machine, manager, name) for name in ("__enter__", "__exit__")]
    if not all(type(method) in PLAIN_METHODS for method in methods):
        return MISSING
    return tuple(bind(machine, method, manager, machine.host.type_of(manager)) for method in methods)


@resolves(statements.context_method)
def _context_method(machine: Machine, manager: object, name: str) -> object:
    method = find_special(machine, manager, name)
    return bind(machine, method, manager, machine.host.type_of(manager)) if type(method) in PLAIN_METHODS else MISSING


@resolves(statements.exit_context)
def _exit_context(machine: Machine, exit_method: object, error: BaseException) -> Call:
    return Call(exit_method, _triple(machine, error))


@resolves(statements.as_exception, statements.as_cause)
def _as_exception(machine: Machine, value: object) -> object:
    return value if issubclass(machine.host.type_of(value), BaseException) else MISSING


@resolves(statements.exception_matches)
def _exception_matches(machine: Machine, error: BaseException, classes: object) -> object:
    classes = classes if type(classes) is tuple else (classes,)
    if not all(issubclass(type(cls), type) and issubclass(cls, BaseException) for cls in classes):
        return MISSING
    return any(is_subclass(machine, machine.host.type_of(error), cls) for cls in classes)
