"""Reads of outside state, written down as the steps that repeat and check them."""

import collections
import functools
import reprlib
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from firesteel.capture import values
from firesteel.capture.breaks import title
from firesteel.capture.history import History
from firesteel.capture.values import Number
from firesteel.core.class_guards import ClassGuard, class_entry, defines, module_of
from firesteel.core.emitter import Emitter
from firesteel.core.expressions import Binding, Expression, Operation, Reference, bindings_in, call, to_python, tuple_of
from firesteel.core.guards import (
    Guard,
    GuardedFunction,
    Miss,
    Origin,
    SourceLine,
    attempt,
    guard_lines,
    identical,
    with_definitions,
)
from firesteel.interpreter import MISSING
from firesteel.torch_private import capture as private

_IMMUTABLE_TYPE = 1 << 8
_flags = type.__dict__["__flags__"].__get__
_LONGEST_VARYING_TUPLE = 8
# What generated code calls by its own name, for whoever reads it.
_NAMED = {each.__name__: each for each in (Miss, attempt, identical, type, len, getattr, tuple, dict, list, int, float)}


def show(value: Any) -> str:
    """A value for a message, without running the user's code."""
    if type(value) is ClassGuard:
        return f"another {value.changed}"
    if value is MISSING:
        return "absent"
    if value is None or type(value) is bool:
        return repr(value)
    if values.is_number_type(type(value)):
        return reprlib.repr(value)
    if value is ...:
        return "otherwise"
    if values.is_constant(value) or module_of(type(value)) == "torch" and not values.is_tensor(value):
        return reprlib.repr(value) if not isinstance(value, type) else title(value)
    if isinstance(value, type) or type(value) in (types.FunctionType, types.BuiltinFunctionType):
        return title(value)
    if values.is_tensor(value):
        with private.without_torch_function():
            return (
                "a nested tensor"
                if value.is_nested
                else f"a {value.dtype} tensor of size {list(value.shape)}{_particulars(value)}"
            )
    return f"code of {value.co_qualname}" if type(value) is types.CodeType else f"a {title(type(value))}"


def _particulars(tensor: torch.Tensor) -> str:
    notes = [f"on {tensor.device}"] * (not tensor.is_cpu) + ["that requires grad"] * tensor.requires_grad
    if tensor.layout is torch.strided and not tensor.is_contiguous():
        notes.insert(0, f"and strides {list(tensor.stride())}")
    return "".join(f" {note}" for note in notes)


class Guards:
    """`is_placeholder` tells which tensors and symbols belong to the trace itself, not to the outside."""

    def __init__(self, history: History, is_placeholder: Callable[[Any], bool]) -> None:
        self.emitter = Emitter("k", MISSING=MISSING, **_NAMED)  # of the code that follows the guards
        self.history = history
        self.where: Callable[[], SourceLine | None] = lambda: None
        self.as_symbol: Callable[[Any], Any] = lambda number: number  # makes a `Number` an input of the graph
        self.origins: dict[int, Origin] = {}
        # By path, what is known to vary in the result of a cached function: placeholders with their reads, and sizes.
        self.expected: dict[str, tuple[object, Expression | None]] = {}
        self.expected_dims: dict[str, frozenset[int]] = {}
        self.runs_once = False  # whether the code being traced is that of a cached function, with fixed arguments
        self.is_placeholder = is_placeholder
        self._steps: dict[Hashable, Binding | Guard] = {}  # in order, and each once
        self._loads: dict[Hashable, Binding] = {}
        self._results: dict[str, None] = {}
        self._paths: collections.Counter[str] = collections.Counter()
        self._classes: dict[int, ClassGuard] = {}
        self._class_reads: dict[tuple[int, str, type | None], Any] = {}
        self._mutable: set[int] = set()  # classes for whose new instances `adopt` has only a type to guard
        self._keys: dict[int, Origin] = {}
        self._written: dict[int, Origin] = {}

    @property
    def checks(self) -> list[Guard]:
        return [step for step in self._steps.values() if isinstance(step, Guard)]

    def load(self, expression: Expression) -> Expression:
        """A variable that holds the expression's value, unless that costs nothing to get."""
        if type(expression) is not Operation:
            return expression
        variable = self._loads.get(expression.key)
        if variable is None:
            variable = self._loads[expression.key] = Binding(self.emitter.variable(), expression)
            self._steps["=", variable.name] = variable
        return variable

    def text(self, expression: Expression) -> str:
        """Python for an expression, in the code that follows the guards."""
        self._results.update((variable.name, None) for variable in bindings_in(expression))
        return to_python(expression, self.emitter)

    def require(self, test: Expression, subject: str, expected: str, found: Expression | None = None) -> None:
        if test.key not in self._steps:
            self._steps[test.key] = Guard(test, subject, expected, found, self.where())

    def retract(self, test: Expression) -> None:
        self._steps.pop(test.key, None)

    def require_same(self, expression: Expression, value: object, path: str) -> None:
        if expression.key != id(value):  # or else it is a reference to the value
            self.require(expression.is_(value), path, show(value), expression)

    def require_equal(self, expression: Expression, value: object, path: str) -> None:
        match expression:
            case Operation("call", (Reference(function), sequence)) if function is len and type(value) is int:
                return self.require_length(sequence, value, path)
        read, cls = self.load(expression), type(value)
        if cls is int or cls is str or (cls is float and value == value and value != 0):
            test = Operation("and", read.has_type(cls), read.equals(value))
        else:
            test = Operation("or", read.is_(Reference(value)), call(identical, read, Reference(value)))
        self.require(test, path, show(value), read)

    def require_type(self, read: Expression, cls: type, path: str) -> None:
        self.require(read.has_type(cls), path, f"a {title(cls)}", read)

    def require_length(self, sequence: Expression, length: int, path: str) -> None:
        self.require((found := call(len, sequence)).equals(length), path, str(length), found)

    def require_of_graph(self, inputs: Iterable[Binding], conditions: Iterable[Guard]) -> int:
        """Add what a graph assumes of its `inputs`, and return how many steps there were before."""
        first = len(self._steps)
        for step in (*inputs, *with_definitions(conditions)):
            self._steps.setdefault(step.test.key if isinstance(step, Guard) else ("=", step.name), step)
        return first

    def lines(self) -> list[str]:
        """The steps as Python, for code that has to take them inside a context."""
        return guard_lines(self._steps.values(), self.emitter)

    def function(self, parameters: Sequence[str], body: Sequence[str], leading: int | None = None) -> GuardedFunction:
        """The function that takes the steps, or only the `leading` ones, and then runs `body`."""
        steps = list(self._steps.values())
        results = [step.name for step in steps[:leading] if isinstance(step, Binding) and step.name in self._results]
        pinned = [origin for origin in self.origins.values() if origin.pinned]
        count = len(steps) if leading is None else leading
        return GuardedFunction(parameters, steps, count, results, body, self.emitter.constants, pinned)

    def adopt(self, value: Any, expression: Expression, path: str, *, exact: bool = False) -> Any:
        """Guard a value that `expression` reads, and return what the program sees in its place.

        Immutable values are guarded here and now. Of a mutable object only the type is, until its contents are read.
        `exact` rules out placeholders for numbers and strings.
        """
        cls = type(value)
        if value is MISSING:
            self.require_same(expression, value, path)
            return value
        if id(cls) in self._mutable and id(value) not in self.origins and not self.is_placeholder(value):
            return self._meet(value, expression, path)
        if cls is Number:  # a forward's varying number, as its backward will find it
            value, cls = value.hint, type(value.hint)
        if may_vary := not exact and (cls is str or values.is_number_type(cls)):
            path = self._unique(path)
        if cls in values.SINGLETONS or self.is_placeholder(value):
            self.require_same(expression, value, path)
            if value is None:
                self.history.saw_none(path)
        elif may_vary and path in self.expected:
            return self._as_expected(value, expression, path)
        elif may_vary and self.history.value_varies(path, value):
            return self.varying(value, expression, path)
        elif cls in values.SCALARS:
            self.require_equal(expression, value, path)
        elif issubclass(cls, tuple) or cls is frozenset or cls is slice:
            return self._aggregate(value, self.load(expression), path, exact)
        elif values.has_fixed_identity(value):
            self.require_same(expression, value, path)
            self.pin(value, path, expression)
        elif values.is_value_type(cls):
            self.require_equal(expression, value, path)
            self.origins.setdefault(id(value), Origin(self.load(expression), path, value))
        elif known := self.origins.get(id(value)):
            if expression != known.read:
                self.require(expression.is_(known.read), path, f"the same object as {known.path}", expression)
        else:
            self._meet(value, expression, path)
            if cls is types.BuiltinFunctionType or cls is types.MethodWrapperType:
                self.require_equal(self.load(expression).attribute("__qualname__"), value.__qualname__, path)
            elif cls is not types.FunctionType:
                self._mutable.add(id(cls))
        return value

    def _meet(self, value: Any, expression: Expression, path: str) -> Any:
        read = self.load(expression)
        self.require_type(read, type(value), path)
        self.register(value, read, path)
        return value

    def varying(self, value: object, expression: Expression, path: str) -> Number | values.Text:
        """A placeholder for a number or string, of which only the type is guarded."""
        read = self.load(expression)
        self.require_type(read, type(value), path)
        number = Number(value, read, path)
        return values.Text(str, (number,), {}) if type(value) is str else number

    def _as_expected(self, value: object, expression: Expression, path: str) -> object:
        """A size keeps its symbol, so that the graph still knows how it relates to the other sizes."""
        found, (size, computed) = self.varying(value, expression, path), self.expected[path]
        if type(size) is not torch.SymInt or computed is None or not identical(values.present(size), value):
            return found
        self.require(self.load(expression).equals(computed), path, "what the function computes", expression)
        return size

    def unused_path(self, path: str) -> str:
        return self.unused_path(f"{path}'") if path in self._paths else path

    def register(self, value: object, read: Expression, path: str) -> Origin:
        origin = self.origins[id(value)] = Origin(read, self._unique(path), value)
        return origin

    def pin(self, value: object, path: str = "", reached: Expression | None = None) -> Origin:
        """Rely on the identity of an object."""
        origin = self.origins.get(id(value))
        if origin is None:
            origin = self.register(value, Reference(value), path or title(value))
        elif not origin.pinned:
            self.require_same(origin.read, value, origin.path)
        origin.pinned, origin.reached = True, origin.reached or reached
        return origin

    def origin(self, value: object) -> Origin:
        """An object that no recorded read has reached is held by the code itself, and so is always the same one."""
        return self.origins.get(id(value)) or self.pin(value)

    def class_attribute(self, cls: type, name: str, after: type | None) -> Any:
        key = (id(cls), name, after)
        if key not in self._class_reads:
            self._class_reads[key] = self._read_class(cls, name, after)
        return self._class_reads[key]

    def class_defines(self, cls: type, name: str) -> bool:
        present = defines(cls, name)
        if not _flags(cls) & _IMMUTABLE_TYPE:
            self.class_guard(cls).defined[name] = present
        return present

    def class_guard(self, cls: type) -> ClassGuard:
        guard = self._classes.get(id(cls))
        if guard is None:
            guard = self._classes[id(cls)] = ClassGuard(cls, MISSING)
            held = Reference(guard)
            same_tag = Reference(guard.tag).attribute("value").equals(held.attribute("checked"))
            self.require(Operation("or", same_tag, held.method("recheck")), title(cls), "unchanged", held)
        return guard

    def used_as_key(self, value: object) -> None:
        """The trace depends on this object being no other key."""
        self._keys[id(value)] = self.origin(value)

    def written(self, value: object) -> None:
        """The trace depends on no other read reaching this object."""
        self._written[id(value)] = self.origin(value)

    def finish(self) -> None:
        """Add the guards that keep distinct objects distinct, where that matters."""
        kinds = {type(origin.value) for origin in self._written.values()}
        group = dict(self._keys)
        group.update((key, origin) for key, origin in self.origins.items() if type(origin.value) in kinds)
        if len(group) > 1 and not all(origin.pinned for origin in group.values()):
            addresses = call(set, call(map, id, tuple_of(origin.read for origin in group.values())))
            self.require(call(len, addresses).equals(len(group)), "objects written or used as keys", "distinct")

    def _read_class(self, cls: type, name: str, after: type | None) -> Any:
        found = class_entry(cls, name, after, MISSING)
        if _flags(cls) & _IMMUTABLE_TYPE:
            return found
        kind, path, read = type(found), f"{cls.__name__}.{name}", call(class_entry, cls, name, after, MISSING)
        is_descriptor = class_entry(kind, "__get__", None, MISSING) is not MISSING
        if kind in values.SINGLETONS or kind is str or is_descriptor or callable(found):
            self.class_guard(cls).found[name, after] = found
            if kind not in values.SCALARS:
                self.pin(found, path, read)
            return found
        return self.adopt(found, self.load(read), path)

    def _unique(self, path: str) -> str:
        self._paths[path] += 1
        count = self._paths[path]
        return path if count == 1 else f"{path}#{count}"

    def _aggregate(self, value: Any, read: Expression, path: str, exact: bool) -> Any:
        cls = type(value)
        if cls is slice:
            self.require_type(read, cls, path)
            parts = ("start", "stop", "step")
            return slice(*(self.adopt(getattr(value, part), read.attribute(part), f"{path}.{part}") for part in parts))
        items = tuple(value if cls is frozenset else tuple.__iter__(value))
        exact = exact or not (cls is tuple or cls is torch.Size or hasattr(cls, "_make"))  # others hold no placeholders
        may_vary = not exact and len(items) <= _LONGEST_VARYING_TUPLE and any(type(x) in (int, float) for x in items)
        is_text = not exact and bool(items) and all(type(item) is str for item in items)  # such as the ids of a batch
        text_varies = is_text and self.history.value_varies(self._unique(f"{path}[:]"), items)
        if values.is_constant(value) and not (may_vary or text_varies):
            self.require_equal(read, value, path)
        else:
            self.require_type(read, cls, path)
            plain = read
            if cls is not tuple:
                plain = self.load(call(tuple, read if cls is frozenset else call(tuple.__iter__, read)))
            self.require_length(plain, len(items), f"len({path})")
            adopt = self.varying if text_varies else functools.partial(self.adopt, exact=exact)
            seen = [adopt(x, plain.item(i), f"{path}[{i}]") for i, x in enumerate(items)]
            if cls is torch.Size:
                seen = [self.as_symbol(size) for size in seen]
            if any(new is not old for new, old in zip(seen, items)):
                value = values.retuple(cls, seen)
        if id(value) not in self.origins:
            self.register(value, read, path)
        return value
