"""The interpreter's host during a trace."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from firesteel.capture import abandoned, breaks, computed, values
from firesteel.capture.arrays.border import Arrays
from firesteel.capture.breaks import ASSERTED, Break, Fault, Raised, title
from firesteel.capture.guards import Guards
from firesteel.capture.heap import Heap, Opaque
from firesteel.capture.history import History
from firesteel.capture.locks import Hold
from firesteel.capture.loops import LoopBudget
from firesteel.capture.modes import Modes
from firesteel.capture.natives import native_handler, portability, python_handler  # a circle: handlers name Tracer
from firesteel.capture.sharing import Sharing
from firesteel.capture.tensors import Tensors
from firesteel.capture.values import Local, Number, Snapshot, Text
from firesteel.core import faults, signals
from firesteel.core.class_guards import defines
from firesteel.core.expressions import (
    Operation,
    call,
)
from firesteel.core.guards import attempt, identical
from firesteel.interpreter import MISSING, Call, Deferred, Frame, Generator, Host, Machine
from firesteel.torch_private import nested
from firesteel.tracing.recording import Recorder, Unsupported
from firesteel.tracing.recording.foresight import foresee

_ABSENCE = (AttributeError, LookupError, ValueError, ImportError)


class Tracer(Host):
    """Reads add guards, writes go to the heap's overlay, and native calls take their meaning from the table."""

    exporting = False
    is_interruption = staticmethod(faults.is_interruption)

    def __init__(
        self,
        recorder: Recorder,
        history: History,
        add_tensor: Callable[[torch.Tensor, frozenset[int]], Any],
        add_number: Callable[[int | float], Any],
        earlier: Heap | None = None,
    ) -> None:
        self.recorder = recorder
        self.guards = Guards(history, self.is_placeholder)
        self.guards.where = self.line
        self.heap = Heap(self.guards, self.step, self.concrete, earlier)
        self.modes = Modes(self.guards)
        self.tensors = Tensors(self, recorder, add_tensor, add_number)
        self.guards.as_symbol = self.tensors.fake
        self.arrays = Arrays(self)
        self.sharing = Sharing(self.step)
        self.loops = LoopBudget(set())
        self.machines: list[Machine] = []
        self.resumed = False
        self.locks: dict[int, Hold] | None = {}  # None where they cannot be held: in a backward
        self.class_writes: dict[str, dict[int, Any]] = {}
        # Python objects that a backward will be handed, with the step that gave each to autograd.
        self.backward_roots: dict[int, tuple[Any, int]] = {}

    # Where the trace is

    def step(self) -> int:
        return self.machines[0].steps if self.machines else 0

    def frames(self) -> list[Frame]:
        return [frame for machine in self.machines for frame in machine.frames]

    def caller(self) -> Frame | None:
        """The innermost frame that is not one of the interpreter's own."""
        return next((frame for frame in reversed(self.frames()) if not frame.is_twin), None)

    def line(self) -> tuple[str, int] | None:
        return breaks.user_line(self.machines[-1].frames) if self.machines and self.machines[-1].frames else None

    def note_source(self) -> None:
        self.recorder.source = breaks.user_line(self.frames())

    def run(self, function: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Any:
        """Interpret a call to its end, beneath native code. Its exceptions are raised as they are."""
        machine = Machine.calling(self, function, tuple(args), kwargs or {})
        self.machines.append(machine)
        try:
            return machine.run()
        except Break as found:
            found.stack = found.stack or self.frames()
            raise
        finally:
            self.machines.pop()

    def run_whole(self, what: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Interpret Python in place of a native call. If it raises, the call is left to raise its own error."""
        try:
            return self.run(function, args, kwargs)
        except Exception as error:
            faults.reraise_interruption(error)
            raise Break("operator-error", f"{what} raises {type(error).__name__}") from error

    # Values

    def is_placeholder(self, value: Any) -> bool:
        cls = type(value)
        return cls in values.SYMBOLS or (issubclass(cls, torch.Tensor) and self.recorder.owns(value))

    def real(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a native function now. An exception is the program's own."""
        try:
            return function(*args, **kwargs)
        except Exception as error:
            faults.reraise_interruption(error)
            raise Raised(self.heap.fresh(error.with_traceback(None))) from None

    def concrete(self, value: Any) -> Any:
        """The present value of a varying number or string, on which the segment then depends."""
        cls = type(value)
        if cls is Number:
            self.guards.require_equal(value.read, value.hint, value.path)
            return value.hint
        if cls is Text:
            return self.real(value.function, *self.plain(value.args), **self.plain(value.kwargs))
        if cls is Snapshot:
            raise Break("data-dependent-branch", "the program uses the text of a tensor, which depends on its data")
        return self.recorder.decide(value) if cls in values.SYMBOLS else value

    def plain(self, value: Any, function: Any = None) -> Any:
        """A value that a pure native function may read to any depth, without reaching Python or outside state."""
        cls = type(value)
        if cls in values.SCALARS:
            return value
        if values.is_value_type(cls) or values.has_fixed_identity(value):
            portability.note_native_read(self, value)
            return value
        if cls in values.VARYING or cls is Snapshot:
            return self.concrete(value)
        if cls is slice:
            return slice(*self.plain((value.start, value.stop, value.step)))
        if issubclass(cls, tuple):
            portability.note_native_read(self, value)
            items = [self.plain(item, function) for item in tuple.__iter__(value)]
            return value if all(a is b for a, b in zip(items, tuple.__iter__(value))) else values.retuple(cls, items)
        if cls is list or cls is set or cls is frozenset:
            return cls(self.plain(item, function) for item in self.heap.contents(value))
        if cls is dict:
            return {key: self.plain(item, function) for key, item in self.heap.contents(value).items()}
        if id(value) in self.heap.made and self.heap.made[id(value)].recipe:
            return self.heap.contents(value)
        if cls is types.FunctionType and function is None:
            return value
        callee = "a native function" if function is None else title(function)
        if values.is_tensor(value):
            raise Break("data-dependent-branch", f"{callee} needs the value of a tensor")
        raise Break("native-call", f"{callee} is given a {title(cls)}, and may read or run any part of it")

    def observe(self, function: Any, *args: Any, path: str = "", exact: bool = False) -> Any:
        """Make a call that only reads outside state, now and again among the guards of every later call."""
        args = tuple(self.concrete(arg) for arg in args)
        reads = [self.heap.expression(part) for part in (function, *args)]
        if not all(reads):
            raise Break("native-call", f"{title(function)} reads outside state through an object made in this call")
        read = call(attempt, reads[0], _ABSENCE, MISSING, *reads[1:])
        path = path or f"{title(function)}({', '.join(map(self.heap.path, args))})"
        try:
            value = function(*args)
        except Exception as error:
            faults.reraise_interruption(error)
            if isinstance(error, _ABSENCE):
                self.guards.require_same(read, MISSING, path)
            raise Raised(self.heap.fresh(error.with_traceback(None))) from None
        return self.guards.adopt(value, self.guards.load(read), path, exact=exact)

    def truth(self, value: Any) -> bool:
        """Decide a condition, which may be a tensor.

        If it depends on data and one outcome raises, the graph asserts the other. If that fails, the call is replayed.
        """
        try:
            if values.is_tensor(value):
                return self.tensors.call(torch.Tensor.__bool__, (value,), {})
            return bool(self.recorder.decide(value))
        except Unsupported as unsupported:
            caller = self.caller()
            outcome = caller.asserted_truth() if caller and unsupported.id == "data-dependent-branch" else None
            if outcome is None and type(value) is torch.SymBool and not self.exporting:
                if (foreseen := foresee(self.recorder, value)) is not None:
                    return foreseen
            if outcome is None:
                raise
        if values.is_tensor(value):
            condition = self.tensors.fake(value if outcome else self.tensors.call(torch.logical_not, (value,), {}))
        else:
            condition = self.recorder.arithmetic(bool if outcome else operator.not_, value)
        self.recorder.check(condition, ASSERTED)
        return outcome

    # Hooks

    def type_of(self, value: Any) -> type:
        cls = type(value)
        if cls in values.VARYING:
            return type(value.hint) if cls is Number else str if cls is Text else values.SYMBOLS[cls]
        if cls is values.Array or cls is values.Jagged:
            return value.cls if cls is values.Array else nested.jagged_class()
        return self.tensors.class_of(value) if issubclass(cls, torch.Tensor) else cls

    def class_attribute(self, cls: type, name: str, after: type | None = None) -> Any:
        if type(name) is not str:
            name = self._name(name)
        if id(cls) not in self.heap.made and name not in self.class_writes:
            return self.guards.class_attribute(cls, name, after)
        mro = cls.__mro__
        if id(cls) not in self.heap.made:
            self.guards.class_defines(cls, name)  # which also guards its bases
        bases = mro if after is None else mro[mro.index(after) + 1 :]
        owner = next((base for base in bases if self.class_defines(base, name)), None)
        if owner is None or id(owner) in self.heap.made:
            return MISSING if owner is None else vars(owner)[name]
        if id(owner) in self.class_writes.get(name, ()):
            self.heap.writes_seen += 1
            return self.class_writes[name][id(owner)]
        return self.guards.class_attribute(owner, name, None)

    def class_defines(self, cls: type, name: str) -> bool:
        """Whether a class itself, and not just a base, has an entry by now."""
        if id(cls) in self.heap.made:
            return defines(cls, name)
        if id(cls) in self.class_writes.get(name, ()):
            return self.class_writes[name][id(cls)] is not MISSING
        return self.guards.class_defines(cls, name)

    def dict_of(self, instance: Any) -> Any:
        if type(instance) in values.VARYING:
            return None
        if type(instance) is values.Jagged:
            raise Break("unsupported-tensor", "the attributes of a jagged tensor are used")
        if type(instance) is Opaque:
            raise Break("escaping-object", f"{instance.what} is used", step=self.heap.made[id(instance)].step)
        if self.tensors.is_fake(instance):
            found = self.tensors.dict_of(instance)
            return found if id(found) in self.heap.made else self.heap.make(found, Call(vars, (instance,)))
        return self.heap.dict_of(instance)

    def read_attribute(self, instance: Any, name: str) -> Any:
        if type(instance) is values.Jagged and hasattr(nested.jagged_class(), self._name(name)):
            return MISSING
        attributes = self.heap.dicts.get(id(instance))
        if attributes is None and (attributes := self.dict_of(instance)) is None:
            return MISSING
        found = self.heap.get_item(attributes, name if type(name) is str else self._name(name))
        return self.tensors.lift(found) if values.is_tensor(found) else found

    def write_attribute(self, instance: Any, name: str, value: Any) -> None:
        self.heap.set_item(self.dict_of(instance), self._name(name), self._hook(self.stored_in, instance, value))

    def stored_in(self, instance: Any, value: Any) -> Any:
        """What an attribute of `instance` holds for `value`. PyTorch takes wrappers apart, so they hold fakes."""
        if value is not MISSING and self.tensors.is_fake(instance) and self.tensors.is_wrapper(instance):
            return self.tensors.fake(self.concrete(value) if type(value) in (Number, Text) else value)
        return value

    def read_name(self, namespace: dict[str, Any], name: str) -> Any:
        if id(namespace) not in self.guards.origins and id(namespace) not in self.heap.made:
            self.guards.pin(namespace, f"vars({dict.get(namespace, '__name__', 'globals')})")
        return self.heap.get_item(namespace, name)

    def write_name(self, namespace: dict[str, Any], name: str, value: Any) -> None:
        self.heap.set_item(namespace, name, value)

    def read_cell(self, cell: types.CellType) -> Any:
        found = attempt(getattr, ValueError, MISSING, cell, "cell_contents")
        if not self.heap.is_old(cell):
            return found

        def read() -> Any:
            origin = self.guards.origin(cell)
            contents = self.guards.load(call(attempt, getattr, ValueError, MISSING, origin.read, "cell_contents"))
            present = self.heap.pending_field(cell, "cell_contents", found)
            return self.guards.adopt(present, contents, origin.path.lstrip("&"))

        return self.heap.read_field(cell, "cell_contents", read)

    def write_cell(self, cell: types.CellType, value: Any) -> None:
        if self.heap.is_old(cell):
            self.heap.write_field(cell, "cell_contents", value, Call(_REAL.write_cell, (cell, value)))
        else:
            super().write_cell(cell, value)

    def read_field(self, value: Any, name: str) -> Any:
        if id(value) not in self.guards.origins and (id(value) in self.heap.made or type(value) in _TRANSIENT):
            found = getattr(value, name)
            return self.heap.fresh(found) if name in ("keywords", "__kwdefaults__") else found
        return self.heap.read_field(value, name, lambda: self._read_field(value, name))

    def intercept(self, function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.loops.check_size(self.step(), self.recorder.node_count)
        handler = python_handler(function)
        if handler is None:
            return MISSING
        self.read_field(function, "__code__")
        return self._hook(handler, self, function, args, kwargs)

    def call_native(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signals.raise_held()
        handler = native_handler(function)
        if handler is None:
            raise breaks.unknown_native(function)
        return self._hook(handler, self, function, args, kwargs)

    def made(self, value: Any) -> Any:
        if (
            type(value) is Generator and len(self.machines) == 1
        ):  # to break where it is made is to make the call for real
            self.heap.make(value)
            self.heap.made[id(value)].step = self.machines[0].frames[-1].entered_at or self.step()
        return value if id(value) in self.guards.origins or id(value) in self.heap.made else self.heap.make(value)

    def items(self, mapping: dict[Any, Any]) -> tuple[tuple[Any, Any], ...]:
        return tuple(dict.items(self.heap.contents(mapping)))

    def is_abandoned(self, generator: Any, frames: list[Frame]) -> bool:
        return abandoned.is_abandoned(generator, self.frames(), self.heap, self.resumed)

    def raising(self, error: BaseException) -> None:
        if id(error) in self.guards.origins:
            raise Break("native-call", "an exception from outside the graph is raised", silent=self.resumed)

    def same(self, left: Any, right: Any) -> bool:
        if left is right:
            return True
        if type(left) in values.VARYING or type(right) in values.VARYING:
            if self.type_of(left) is not self.type_of(right):
                return False
            if self.type_of(left) is int and (type(left) in values.SYMBOLS or type(right) in values.SYMBOLS):
                # Tuples of sizes are compared like this, and must not fix the sizes.
                equal = self._hook(self.recorder.arithmetic, operator.eq, *map(self.tensors.fake, (left, right)))
                return self._hook(self.concrete, equal)
            return self._hook(computed.evaluate, self, identical, (left, right))
        if values.is_tensor(left) and values.is_tensor(right):
            self.sharing.require_own_identity(left)
            self.sharing.require_own_identity(right)
        if type(left) is type(right):
            one, other = self.guards.origins.get(id(left)), self.guards.origins.get(id(right))
            if one and other and not (one.pinned and other.pinned):
                self.guards.require(Operation("is not", one.read, other.read), one.path, f"not {other.path}", one.read)
        return False

    def force(self, deferred: Deferred) -> Any:
        assert isinstance(deferred, Local)
        if deferred.seen is MISSING:
            deferred.seen = self.guards.adopt(deferred.value, deferred.read, deferred.path)
        return deferred.seen

    def back_edge(self) -> None:
        self.loops.count(self.machines, self.recorder.node_count)

    def _hook(self, handler: Callable[..., Any], *args: Any) -> Any:
        """Run a handler, and sort what it raises into the program's exceptions, breaks and our own defects."""
        try:
            return handler(*args)
        except Raised as raised:
            error = raised.error
        except Unsupported as unsupported:
            raise Break(unsupported.id, unsupported.reason) from None
        except Exception as defect:
            raise Fault() from defect
        raise error

    def _name(self, name: Any) -> str:
        return self._hook(self.concrete, name)

    def _read_field(self, owner: Any, name: str) -> Any:
        guards, found = self.guards, self.heap.pending_field(owner, name, getattr(owner, name))
        origin = guards.origin(owner)
        read, path = origin.read.attribute(name), f"{origin.path}.{name}"
        if name in ("__globals__", "__builtins__"):
            if name == "__globals__" and not origin.pinned:
                guards.require_same(read, found, path)
            guards.pin(found, f"vars({dict.get(found, '__name__', 'globals')})", read)
        elif name == "__closure__":
            self.read_field(owner, "__code__")  # which fixes the number of cells
            for index, (cell, variable) in enumerate(zip(found or (), owner.__code__.co_freevars)):
                if origin.pinned:
                    guards.pin(cell, f"&{variable}", read.item(index))
                else:
                    guards.adopt(cell, read.item(index), f"&{variable}")
        elif origin.pinned and type(owner) in _IMMUTABLE:
            if type(found) not in values.SCALARS:
                guards.pin(found, path, read)
        else:
            return guards.adopt(found, read, path, exact=name == "__defaults__" and origin.pinned)
        return found


_REAL = Host()
_IMMUTABLE = (property, classmethod, staticmethod, types.MethodType, types.BuiltinFunctionType, types.CodeType)
# Made by the interpreter or by a native call, and immutable: there is nothing to guard.
_TRANSIENT = (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType, super, slice)
