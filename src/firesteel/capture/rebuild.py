"""The code that follows the graph: it makes the trace's new objects again, around the graph's real outputs."""

from __future__ import annotations

import collections
import types
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import helpers, values
from firesteel.capture.arrays.border import is_array
from firesteel.capture.breaks import Break, title
from firesteel.capture.heap import Effect, Made, Opaque, own_dict
from firesteel.capture.transients import without_transient_writes
from firesteel.capture.values import Local, Number, Snapshot, Text
from firesteel.core.emitter import tuple_text
from firesteel.core.guards import attempt
from firesteel.core.premises import remade_by
from firesteel.interpreter import MISSING, Call
from firesteel.torch_private import capture as private
from firesteel.torch_private import nested, transforms

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_HEAP_TYPE = 1 << 9
_REVERSED_LIST: type = type(reversed([]))
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__module__", "__doc__")
_EXCEPTION_FIELDS = ("args", "__cause__", "__context__", "__suppress_context__", "__traceback__")


class Rebuilder:
    """`lines` assume that the sequence `out` holds a real value for each placeholder in `outputs`."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._heap, self._emitter = tracer, tracer.heap, tracer.guards.emitter
        self.lines: list[str] = []
        self.outputs: list[Any] = []
        self.keep_placeholders = False
        self._names: dict[int, str] = {}
        self._output_names: dict[int, str] = {}
        self._alive: list[Any] = []

    def commit(self) -> None:
        """Emit the trace's effects, in order."""
        for effect in without_transient_writes(self._heap.effects):
            text = self._effect(effect)
            if effect.result is None:
                self.lines.append(text)
            else:
                self._bind(effect.result, text)

    def is_rebuilt(self, value: Any) -> bool:
        return id(value) in self._names

    def call(self, call: Call) -> str:
        arguments = [self.value(arg) for arg in call.args]
        if call.kwargs:
            arguments.append("**" + self._dict(call.kwargs))
        return f"{self.value(call.function)}({', '.join(arguments)})"

    def value(self, value: Any) -> str:
        """An expression for a value of the trace."""
        cls, key = type(value), id(value)
        if cls in values.SCALARS:
            return self._emitter.constant(value)
        if cls is Number or cls is Local:
            return self._heap.guards.text(value.read)
        if key in self._names:
            return self._names[key]
        if cls is Snapshot:
            version = private.version(self._tracer.tensors.fake(value.tensor))
            return self.value(value.tensor if version == value.version >= 0 else value.copy)
        if cls is Text:
            return self._bind(value, self.call(Call(value.function, value.args, value.kwargs)))
        if (choice := self._tracer.sharing.choice(value)) and not self.keep_placeholders:
            if not (values.is_tensor(value) and (self._tracer.tensors.dict_of(value) or private.tensor_hooks(value))):
                return self._bind(value, self.call(choice))
        if self._tracer.is_placeholder(value):
            return self._emitter.name(value) if self.keep_placeholders else self._output(value)
        if key in self._heap.made:
            return self._made(self._heap.made[key])
        if key in self._heap.guards.origins:
            return self._heap.guards.text(self._heap.guards.origins[key].read)
        if values.is_constant(value):
            return self._emitter.name(value)
        if issubclass(cls, tuple) or cls in (slice, frozenset, types.MethodType) or _is_bound_native(value):
            return self._made(Made(value, 0))
        return self._emitter.name(value)

    def _bind(self, value: Any, expression: str) -> str:
        name = self._names[id(value)] = self._emitter.variable("n")
        self._alive.append(value)
        self.lines.append(f"{name} = {expression}")
        return name

    def _dict(self, entries: dict[Any, Any]) -> str:
        return "{" + ", ".join(f"{self.value(key)}: {self.value(item)}" for key, item in entries.items()) + "}"

    def _effect(self, effect: Effect) -> str:
        call = effect.call
        if not effect.stack:
            return self.call(call)
        text = f"{self.value(call.function)}, {self.value(call.args)}, {self._dict(call.kwargs)}"
        *outer, relay = [self._emitter.name(remade_by(helpers.relay, *frame)) for frame in effect.stack]
        for caller in reversed(outer):
            text, relay = f"{relay}, ({text}), {{}}", caller
        return f"{relay}({text})"

    def _output(self, value: Any) -> str:
        if id(value) in self._output_names:
            return self._output_names[id(value)]
        if values.is_tensor(value) and transforms.is_wrapped(value):
            reason = "a tensor from inside a torch.func transform outlives the graph"
            raise Break("escaping-object", reason, step=self._tracer.modes.last_transform)
        name = self._output_names[id(value)] = f"out[{len(self.outputs)}]"
        self.outputs.append(value)
        tensors = self._tracer.tensors
        if not values.is_tensor(value):
            return name
        if tensors.is_wrapper(value):
            for item in vars(value).values():  # the graph rebuilds a wrapper with these very objects
                if id(item) in self._heap.guards.origins and not values.is_tensor(item) and type(item) is not tuple:
                    self._heap.guards.pin(item)
            return name
        if (cls := tensors.class_of(value)) is not torch.Tensor:
            converted = f"{self.value(helpers.as_subclass)}({name}, {self.value(cls)})"
            name = self._output_names[id(value)] = self._emitter.variable("n")
            self.lines.append(f"{name} = {converted}")
        if id(value) in tensors.attributes and (attributes := tensors.dict_of(value)):
            self.lines.append(f"vars({name}).update({self._dict(attributes)})")
        if (gradient := tensors.grads.get(id(value))) is not None:
            self.lines.append(f"{name}.grad = {self.value(gradient[1])}")
        return name

    def _made(self, made: Made) -> str:
        value, cls = made.value, type(made.value)
        if made.recipe is not None:
            recipe = self.call(made.recipe)
            if id(value) in self._names:  # a cycle through the recipe has made it
                return self._names[id(value)]
            if cls is _REVERSED_LIST:  # it counts from the list's start, whatever has become of the end
                recipe = f"{self.value(helpers.rewind)}({recipe}, {value.__reduce__()[2:] or (-1,)})"
            elif made.taken:
                recipe = f"{self.value(helpers.advance)}({recipe}, {made.taken})"
            name = self._bind(value, recipe)
            self._fill_attributes(name, value)
            return name
        if cls is values.Jagged and not self.keep_placeholders:
            parts = value.rows, value.offsets, value.extremes, value.heads_first
            return self._bind(value, self.call(Call(nested.jagged, parts)))
        if is_array(value):
            return self._bind(value, self.call(self._tracer.arrays.recipe(made, self.keep_placeholders)))
        if cls is tuple:
            return self._bind(value, tuple_text(map(self.value, value)))
        if cls is slice:
            return self.call(Call(slice, (value.start, value.stop, value.step)))
        if cls is types.MethodType:
            return self.call(Call(cls, (value.__func__, value.__self__)))
        if cls is super:
            return self.call(Call(super, (value.__thisclass__, value.__self__)))
        if cls is types.BuiltinFunctionType and values.has_fixed_identity(value):
            return self._emitter.name(value)
        if _is_bound_native(value):
            return self.call(Call(helpers.bind_native, (value.__self__, value.__qualname__)))
        if cls is types.CellType:
            name = self._bind(value, f"{self.value(cls)}()")
            if (contents := attempt(getattr, ValueError, MISSING, value, "cell_contents")) is not MISSING:
                self.lines.append(f"{name}.cell_contents = {self.value(contents)}")
            return name
        if cls is types.FunctionType:
            return self._function(value)
        return self._instance(made)

    def _function(self, function: types.FunctionType) -> str:
        closure = self.value(function.__closure__)
        if id(function) in self._names:  # it is in its own closure
            return self._names[id(function)]
        parts = f"{self.value(function.__code__)}, {self.value(function.__globals__)}, None, None, {closure}"
        name = self._bind(function, f"{self.value(types.FunctionType)}({parts})")
        blank = types.FunctionType(function.__code__, function.__globals__, None, None, function.__closure__)
        for field in _FUNCTION_FIELDS:
            if getattr(function, field) is not getattr(blank, field):
                self.lines.append(f"{name}.{field} = {self.value(getattr(function, field))}")
        if annotate := getattr(function, "__annotate__", None):  # From Python 3.14, reading annotations runs this.
            self.lines.append(f"{name}.__annotate__ = {self.value(annotate)}")
        elif function.__annotations__:
            self.lines.append(f"{name}.__annotations__ = {self._dict(function.__annotations__)}")
        self._fill_attributes(name, function)
        return name

    def _instance(self, made: Made) -> str:
        value = made.value
        cls: Any = type(value)
        native: Any = next(base for base in cls.__mro__ if _is_native(base))
        container = values.container_base(cls)
        kind, maker = self.value(cls), self.value(native)
        if issubclass(cls, Opaque):
            raise Break("escaping-object", f"{value.what} outlives the graph", step=made.step)
        if issubclass(cls, tuple | frozenset):
            items = tuple_text(map(self.value, native.__iter__(value)))
            build = f"{self.value(values.retuple)}" if issubclass(cls, tuple) else "frozenset.__new__"
            name = self._bind(value, f"{build}({kind}, {items})")
        elif native is container or issubclass(native, BaseException) or native in (object, types.SimpleNamespace):
            if issubclass(native, BaseExceptionGroup):
                name = self._bind(value, self.call(Call(native.__new__, (cls, value.message, value.exceptions))))
            else:
                name = self._bind(value, {list: "[]", dict: "{}"}.get(cls, f"{maker}.__new__({kind})"))
        else:
            reason = f"a {title(cls)} is made here and outlives the graph, and it cannot be made again afterwards"
            raise Break("escaping-object", reason, step=made.step)
        if container is not None:
            self._fill_container(name, value, container)
        if issubclass(cls, BaseException):
            for field in _EXCEPTION_FIELDS:
                self.lines.append(f"object.__setattr__({name}, {field!r}, {self.value(getattr(value, field))})")
        for base in cls.__mro__:
            if not _is_native(base) or (issubclass(base, BaseException) and base is not BaseException):
                self._fill_slots(name, value, base)
        self._fill_attributes(name, value)
        return name

    def _fill_container(self, name: str, value: Any, base: Any) -> None:
        kind = self.value(base)
        if base is collections.deque or base is collections.defaultdict:
            option = ((), value.maxlen) if base is collections.deque else (value.default_factory,)
            self.lines.append(f"{kind}.__init__({name}, {', '.join(map(self.value, option))})")
        if issubclass(base, dict):
            for key in list(base.__iter__(value)):
                entry = f"{self.value(key)}, {self.value(dict.__getitem__(value, key))}"
                self.lines.append(f"{kind}.__setitem__({name}, {entry})")
        elif base.__len__(value):
            items = tuple_text(map(self.value, base.__iter__(value)))
            self.lines.append(f"{kind}.{'update' if base is set else 'extend'}({name}, {items})")

    def _fill_slots(self, name: str, value: Any, cls: type) -> None:
        if issubclass(cls, BaseExceptionGroup) and _is_native(cls):
            return
        for slot in vars(cls).values():
            if type(slot) is types.MemberDescriptorType:
                if (item := attempt(slot.__get__, AttributeError, MISSING, value)) is not MISSING:
                    if item is not None or not _is_native(cls):
                        self.lines.append(f"{self.value(slot)}.__set__({name}, {self.value(item)})")

    def _fill_attributes(self, name: str, value: Any) -> None:
        attributes = own_dict(value)
        if type(attributes) is dict and attributes:
            self.lines.append(f"{self.value(own_dict)}({name}).update({self._dict(attributes)})")


def _is_native(cls: type) -> bool:
    """Whether C code lays out a class's instances."""
    is_builtin = not cls.__flags__ & _HEAP_TYPE or cls in values.CONTAINERS
    return is_builtin or type(vars(cls).get("__new__")) is types.BuiltinFunctionType


def _is_bound_native(value: Any) -> bool:
    bound = type(value) in (types.BuiltinFunctionType, types.MethodWrapperType)
    return bound and not values.has_fixed_identity(value)
