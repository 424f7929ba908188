"""Twins of the opcodes that do several things: unpacking, `with`, `match`, `except*`, `class` and `import`."""

import builtins
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from ..registry import twin_of
from .primitives import (
    ABSENT,
    EXHAUSTED,
    advance,
    apply,
    class_entry,
    class_name,
    class_of,
    field,
    is_a,
    native,
    type_name,
)
from .protocols import is_iterable, special

_MATCHES_SELF = 1 << 22
_MODULES = sys.modules
_COUNTS_EXCESS = sys.version_info >= (3, 14)


def _iterate_to_unpack(iterable: Any) -> Any:
    if not is_iterable(iterable):
        raise TypeError(f"cannot unpack non-iterable {type_name(iterable)} object")
    return iter(iterable)


def _take(iterator: object, count: int, expected: str) -> tuple[Any, ...]:
    items: tuple[Any, ...] = ()
    while len(items) < count:
        item = advance(iterator)
        if item is EXHAUSTED:
            raise ValueError(f"not enough values to unpack (expected {expected}, got {len(items)})")
        items += (item,)
    return items


def unpack(iterable: Any, count: int) -> tuple[Any, ...]:
    iterator = _iterate_to_unpack(iterable)
    items = _take(iterator, count, str(count))
    if advance(iterator) is not EXHAUSTED:
        is_counted = _COUNTS_EXCESS and class_of(iterable) in (tuple, list, dict)
        got = f", got {len(iterable)}" if is_counted else ""
        raise ValueError(f"too many values to unpack (expected {count}{got})")
    return items


def unpack_starred(iterable: object, before: int, after: int) -> tuple[Any, ...]:
    iterator = _iterate_to_unpack(iterable)
    head = _take(iterator, before, f"at least {before + after}")
    rest = tuple(iterator)
    split = len(rest) - after
    if split < 0:
        raise ValueError(f"not enough values to unpack (expected at least {before + after}, got {before + len(rest)})")
    return head + (list(rest[:split]),) + rest[split:]


def extend_starred(target: list[object], source: Iterable[object]) -> None:
    if not is_iterable(source):
        raise TypeError(f"Value after * must be an iterable, not {type_name(source)}")
    target.extend(source)


def update_starred(target: dict[object, object], source: Any) -> None:
    if not hasattr(source, "keys"):
        raise TypeError(f"'{type_name(source)}' object is not a mapping")
    target.update(source)


def _describe(function: object) -> str:
    name = getattr(function, "__qualname__", None)
    if name is None:
        return str(function)
    module = getattr(function, "__module__", None)
    return f"{name}()" if module is None or module == "builtins" else f"{module}.{name}()"


def merge_keywords(target: dict[object, object], source: Any, function: object) -> None:
    if not hasattr(source, "keys"):
        raise TypeError(f"{_describe(function)} argument after ** must be a mapping, not {type_name(source)}")
    is_dict = is_a(source, dict) and class_entry(class_of(source), "__iter__") is dict.__iter__
    for name in tuple(source if is_dict else source.keys()):
        if name in target:
            raise TypeError(f"{_describe(function)} got multiple values for keyword argument '{name}'")
        target[name] = dict.__getitem__(source, name) if is_dict else source[name]


def call_starred(function: object, args: Any, names: tuple[str, ...], values: tuple[object, ...]) -> object:
    if not is_iterable(args):
        raise TypeError(f"{_describe(function)} argument after * must be an iterable, not {type_name(args)}")
    return apply(function, tuple(args) + values, names)


def delegate(receiver: Any, value: object) -> tuple[bool, object]:
    """One round of `yield from`: whether it is over, and the value that came."""
    try:
        return False, next(receiver) if value is None else receiver.send(value)
    except StopIteration as stop:
        return True, field(stop, "value")


def delegate_throw(receiver: object, error: BaseException, is_handling: bool) -> tuple[bool, object]:
    """Throw into the iterator of a `yield from`. What comes back is chained to what the outer generator handles."""
    closing = is_a(error, GeneratorExit)
    method = getattr(receiver, "close" if closing else "throw", None)
    if method is not None:
        try:
            if not closing:
                return False, method(error)
            method()
        except StopIteration as stop:
            if not closing:
                return True, field(stop, "value")
            raise
        except BaseException as answer:
            if not is_handling:
                raise
            error = answer
    raise error


def context_methods(manager: object) -> tuple[object, object]:
    enter = special(manager, "__enter__")
    leave = ABSENT if enter is ABSENT else special(manager, "__exit__")
    if leave is ABSENT:
        detail = "" if enter is ABSENT else " (missed __exit__ method)"
        raise TypeError(f"'{type_name(manager)}' object does not support the context manager protocol{detail}")
    return enter, leave


def context_method(manager: object, name: str) -> object:
    """From Python 3.14, `with` looks up one method at a time."""
    method = special(manager, name)
    if method is ABSENT:
        cls = class_of(manager)
        title = (
            cls.__qualname__ if cls.__module__ in ("builtins", "__main__") else f"{cls.__module__}.{cls.__qualname__}"
        )
        problem = f"'{title}' object does not support the context manager protocol (missed {name} method)"
        if class_entry(cls, "__aenter__") is not ABSENT and class_entry(cls, "__aexit__") is not ABSENT:
            problem += " but it supports the asynchronous context manager protocol. Did you mean to use 'async with'?"
        raise TypeError(problem)
    return method


def exit_context(exit_method: Callable[..., object], error: BaseException) -> object:
    return exit_method(class_of(error), error, field(error, "__traceback__"))


def is_exception_class(value: Any) -> bool:
    return is_a(value, type) and issubclass(value, BaseException)


def as_exception(value: Any, role: str = "exceptions") -> BaseException:
    if is_exception_class(value):
        error = value()
        if not is_a(error, BaseException):
            raise TypeError(f"calling {value!r} should have returned an instance of BaseException, not {type(error)!r}")
        return error
    if not is_a(value, BaseException):
        raise TypeError(f"{role} must derive from BaseException")
    return value


def as_cause(value: object) -> BaseException | None:
    return None if value is None else as_exception(value, "exception causes")


def _exception_classes(classes: Any) -> tuple[type, ...]:
    classes = tuple(classes) if is_a(classes, tuple) else (classes,)
    for cls in classes:
        if not is_exception_class(cls):
            raise TypeError("catching classes that do not inherit from BaseException is not allowed")
    return classes


def exception_matches(error: object, classes: object) -> bool:
    for cls in _exception_classes(classes):
        if is_a(error, cls):
            return True
    return False


def split_group(error: Any, classes: object) -> tuple[object, object]:
    """The part of an exception that an `except*` clause takes, and the rest."""
    for cls in _exception_classes(classes):
        if issubclass(cls, BaseExceptionGroup):
            raise TypeError("catching ExceptionGroups with except* is not allowed. Use except instead.")
    is_group = is_a(error, BaseExceptionGroup)
    if exception_matches(error, classes):
        return error if is_group else BaseExceptionGroup("", (error,)), None
    if is_group:
        match, rest = error.split(classes)
        if match is not None:
            return match, rest
    return None, error


def _leaves(error: Any) -> list[BaseException]:
    if not is_a(error, BaseExceptionGroup):
        return [error]
    leaves = []
    for member in error.exceptions:
        leaves += _leaves(member)
    return leaves


def _project(error: Any, kept: list[BaseException]) -> Any:
    """The group with the shape and history of `error` that holds only the `kept` leaves."""
    if not is_a(error, BaseExceptionGroup):
        for leaf in kept:
            if leaf is error:
                return error
        return None
    members = []
    for member in error.exceptions:
        member = _project(member, kept)
        if member is not None:
            members.append(member)
    return derive_group(error, members)


def derive_group(group: Any, members: list[BaseException]) -> Any:
    if not members:
        return None
    part = group.derive(members)
    if not is_a(part, BaseExceptionGroup):
        raise TypeError("derive must return an instance of BaseExceptionGroup")
    part.__traceback__, part.__context__, part.__cause__ = group.__traceback__, group.__context__, group.__cause__
    notes = getattr(group, "__notes__", None)
    if class_entry(class_of(notes), "__getitem__") is not ABSENT and not is_a(notes, dict):
        part.__notes__ = list(notes)  # type: ignore[arg-type]
    return part


def regroup(original: Any, results: list[Any]) -> object:
    """What a `try` with `except*` clauses raises, given what each clause raised and what none took."""
    if not is_a(original, BaseExceptionGroup):
        return results[0]
    raised, kept = [], []
    for error in results:
        if error is None:
            continue
        same_history = error.__traceback__ is original.__traceback__ and error.__cause__ is original.__cause__
        if same_history and error.__context__ is original.__context__:
            kept += _leaves(error)
        else:
            raised.append(error)
    reraised = _project(original, kept)
    if reraised is not None:
        raised.append(reraised)
    if len(raised) > 1:
        return BaseExceptionGroup("", raised)
    return raised[0] if raised else None


def has_flag(subject: object, flag: int) -> bool:
    return field(class_of(subject), "__flags__") & flag != 0


def match_keys(subject: Any, keys: tuple[object, ...]) -> tuple[object, ...] | None:
    seen, values = set(), []
    for key in keys:
        if key in seen:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        seen.add(key)
        value = subject.get(key, ABSENT)
        if value is ABSENT:
            return None
        values.append(value)
    return tuple(values)


def match_class(subject: object, cls: type, keywords: tuple[str, ...], positional: int) -> tuple[object, ...] | None:
    if not is_a(cls, type):
        raise TypeError(f"called match pattern must be a {'type' if sys.version_info < (3, 12) else 'class'}")
    if not isinstance(subject, cls):
        return None
    values, name = [], class_name(cls)
    names = getattr(cls, "__match_args__", ABSENT) if positional else ()
    if names is ABSENT:
        names, allowed = (), 1 if field(cls, "__flags__") & _MATCHES_SELF else 0
        values.append(subject)
    elif class_of(names) is tuple:
        allowed = len(names)
    else:
        raise TypeError(f"{name}.__match_args__ must be a tuple (got {type_name(names)})")
    if positional > allowed:
        plural = "" if allowed == 1 else "s"
        raise TypeError(f"{name}() accepts {allowed} positional sub-pattern{plural} ({positional} given)")
    seen: tuple[str, ...] = ()
    for attribute in names[:positional] + keywords:
        if class_of(attribute) is not str:
            raise TypeError(f"__match_args__ elements must be strings (got {type_name(attribute)})")
        if attribute in seen:
            raise TypeError(f"{name}() got multiple sub-patterns for attribute {attribute!r}")
        seen += (attribute,)
        value = getattr(subject, attribute, ABSENT)
        if value is ABSENT:
            return None
        values.append(value)
    return tuple(values)


def look_up_name(namespace: Any, name: str) -> object:
    try:
        return namespace[name]
    except KeyError:
        return ABSENT


def delete_name(namespace: Any, name: str) -> None:
    try:
        del namespace[name]
        return
    except KeyError:
        pass
    raise NameError(f"name '{name}' is not defined", name=name)


def set_up_annotations(namespace: Any) -> None:
    if look_up_name(namespace, "__annotations__") is ABSENT:
        namespace["__annotations__"] = {}


def run_class_body(body: Any, namespace: Any) -> Any:
    """Run a function with `namespace` as its locals. The interpreter also returns the `__class__` cell."""
    exec(body.__code__, body.__globals__, namespace, closure=body.__closure__)


def run_code(code: types.CodeType, scope: dict[str, object], namespace: Any) -> object:
    return eval(code, scope, namespace)


def _most_derived(metaclass: type, bases: tuple[object, ...]) -> Any:
    for base in bases:
        if is_a(base, metaclass):
            metaclass = class_of(base)
        elif not type.__subclasscheck__(class_of(base), metaclass):
            raise TypeError(
                "metaclass conflict: the metaclass of a derived class must be a (non-strict) subclass of the "
                "metaclasses of all its bases"
            )
    return metaclass


@twin_of(builtins.__build_class__)
def build_class(body: object, name: Any, /, *written: object, metaclass: type = ABSENT, **keywords: Any) -> object:
    if class_of(body) is not types.FunctionType or not is_a(name, str):
        return native(builtins.__build_class__, body, name)
    bases, substituted = (), False
    for base in written:
        entries = ABSENT if is_a(base, type) else getattr(base, "__mro_entries__", ABSENT)
        if entries is ABSENT:
            bases += (base,)  # type: ignore[assignment]
            continue
        entries, substituted = entries(written), True
        if not is_a(entries, tuple):
            raise TypeError("__mro_entries__ must return a tuple")
        bases += entries
    if metaclass is ABSENT:
        metaclass = class_of(bases[0]) if bases else type
    if is_a(metaclass, type):
        metaclass = _most_derived(metaclass, bases)
    prepare = ABSENT if metaclass is type else getattr(metaclass, "__prepare__", ABSENT)
    namespace = {} if prepare is ABSENT else prepare(name, bases, **keywords)
    if class_entry(class_of(namespace), "__getitem__") is ABSENT:
        owner = class_name(metaclass) if is_a(metaclass, type) else "<metaclass>"
        raise TypeError(f"{owner}.__prepare__() must return a mapping, not {type_name(namespace)}")
    cell = run_class_body(body, namespace)
    if substituted:
        namespace["__orig_bases__"] = written
    cls = metaclass(name, bases, namespace, **keywords)
    if cell is not None and is_a(cls, type):
        _check_class_cell(cell, name, cls)
    return cls


def _check_class_cell(cell: object, name: str, cls: type) -> None:
    content = field(cell, "cell_contents")
    if content is ABSENT:
        raise RuntimeError(
            f"__class__ not set defining {name!r} as {cls!r}. Was __classcell__ propagated to type.__new__?"
        )
    if content is not cls:
        raise TypeError(f"__class__ set to {content!r} defining {name!r} as {cls!r}")


def type_alias(parts: tuple[Any, ...], namespace: dict[str, object]) -> object:
    """Only a `type` statement can make an alias whose value is lazy."""
    name, _, compute = parts
    scope = {"__name__": namespace.get("__name__"), "<compute>": compute}
    native(exec, f"type {name} = globals()['<compute>']()", scope)
    return scope[name]


def import_name(importer: Any, scope: object, namespace: object, names: Any, level: int, name: str) -> object:
    """Find a module that is already imported. Anything else is left to the import system."""
    if importer is builtins.__import__:
        module = _imported(name, scope, names or (), level)
        if module is not None:
            return module
    return importer(name, scope, namespace, names, level)


def _imported(name: str, scope: Any, names: tuple[str, ...], level: int) -> object:
    if level:
        parts = (scope.get("__package__") or "").split(".")
        if len(parts) < level or not parts[0]:
            return None
        name = ".".join(parts[: len(parts) - level + 1] + ([name] if name else []))
    module = _MODULES.get(name)
    if module is None:
        return None
    if not names:
        return _MODULES.get(name.partition(".")[0])
    if hasattr(module, "__path__"):
        for member in names:
            if not hasattr(module, member):
                return None
    return module


def import_from(module: object, name: str) -> object:
    value = getattr(module, name, ABSENT)
    if value is not ABSENT:
        return value
    package = getattr(module, "__name__", "<unknown module name>")
    value = _MODULES.get(f"{package}.{name}", ABSENT)
    if value is not ABSENT:
        return value
    path = getattr(module, "__file__", None)
    message = f"cannot import name {name!r} from {package!r} ({path or 'unknown location'})"
    raise ImportError(message, name=package, path=path)
