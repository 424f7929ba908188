"""The border between the program's values and the recorder's.

The program holds the user's real tensors, and fakes only for the tensors that it computes. Inputs are swapped for
their fakes on the way into an operator, and back on the way out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import values
from firesteel.capture.breaks import Break, title
from firesteel.capture.modes import OVERRIDES
from firesteel.capture.values import Number, Text, is_tensor
from firesteel.core import faults
from firesteel.core.guards import Origin
from firesteel.interpreter import MISSING
from firesteel.torch_private import capture as private
from firesteel.torch_private import transforms
from firesteel.tracing.recording import Recorder

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer  # a circle, of types only: the tracer holds its Tensors

_PASSED_AS_IS = (*values.VALUE_TYPES, *values.IDENTITY_TYPES)
_FROM_DATA = ("tensor", "as_tensor", "asarray")


class Tensors:
    def __init__(
        self,
        tracer: Tracer,
        recorder: Recorder,
        add_tensor: Callable[[torch.Tensor, frozenset[int]], Any],
        add_number: Callable[[int | float], Any],
    ) -> None:
        self._tracer, self.recorder = tracer, recorder
        self._add_tensor, self._add_number = add_tensor, add_number
        self.inputs: list[Origin | Number] = []
        self.first_uses: list[tuple[str, int] | None] = []  # the user's line, for each input
        self._fakes: dict[int, Any] = {}
        self._numbers: list[Number] = []  # kept alive, as their ids are keys
        self._reals: dict[int, Any] = {}
        self._classes: dict[int, tuple[torch.Tensor, type]] = {}
        self.attributes: dict[int, tuple[torch.Tensor, dict[str, Any]]] = {}
        self.grads: dict[int, tuple[torch.Tensor, Any]] = {}  # of fakes
        self.late_changes: list[tuple[torch.Tensor, int, int]] = []  # a fake, its version, and the step

    def is_fake(self, value: Any) -> bool:
        """Whether a value is a fake tensor, or a wrapper around fakes, of this trace."""
        return is_tensor(value) and self.recorder.owns(value)

    def is_wrapper(self, fake: torch.Tensor) -> bool:
        return not private.is_fake_class(type(fake)) and not transforms.is_wrapped(fake)

    def class_of(self, tensor: torch.Tensor) -> type:
        cls = type(tensor)
        if private.is_fake_class(cls) and self.recorder.owns(tensor):
            return self._classes[id(tensor)][1] if id(tensor) in self._classes else torch.Tensor
        return cls

    def as_class(self, fake: torch.Tensor, cls: type) -> torch.Tensor:
        """Let a fake that the program has not seen yet pass for an instance of a subclass."""
        self._classes[id(fake)] = fake, cls
        return fake

    def dict_of(self, fake: torch.Tensor) -> dict[str, Any]:
        """The attributes that the program has set on a fake, kept apart from the fake's own."""
        if self.is_wrapper(fake):
            return vars(fake)
        return self.attributes.setdefault(id(fake), (fake, {}))[1]

    def fake(self, value: Any) -> Any:
        """The recorder's form of a tensor or varying number. Other values are returned as they are."""
        fake = self._fakes.get(id(value))
        if fake is not None:
            return fake
        if type(value) is Number:
            is_numpy = type(value.hint) not in (int, float)
            number = Number(value.hint.item(), value.read.method("item"), value.path) if is_numpy else value
            fake = self._add_number(number.hint)
            self.inputs.append(number)
            self._numbers.append(value)
        elif is_tensor(value) and not self.recorder.owns(value):
            if torch.nn.parameter.is_lazy(value):
                raise Break("unsupported-tensor", "a parameter is not initialised yet")
            if private.is_fake_class(type(value)) and any(type(size) is not int for size in value.shape):
                raise Break("unsupported-tensor", "a fake tensor of another tracer is read")
            guards = self._tracer.guards
            origin = guards.origin(value)
            with private.without_torch_function():
                dims = guards.history.varying_dims(origin.path, value) | guards.expected_dims.get(origin.path, set())
                fake = self._add_tensor(value, dims)
            self.inputs.append(origin)
            self._reals[id(fake)] = value
        else:
            return value
        self._fakes[id(value)] = fake
        self.first_uses.append(self._tracer.line())
        return fake

    def has_fake(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._fakes

    def lower(self, value: Any, exact: bool = False) -> Any:
        """An argument as an operator takes it. With `exact`, numbers are specialised."""
        cls = type(value)
        if cls in values.SCALARS:
            return value
        if cls is Text or (exact and cls is Number):
            return self._tracer.concrete(value)
        if cls is Number or cls in values.SYMBOLS or issubclass(cls, torch.Tensor):
            return self.fake(value)
        if issubclass(cls, tuple):
            items = [self.lower(item, exact) for item in tuple.__iter__(value)]
            return torch.Size(items) if cls is torch.Size else tuple(items)
        if issubclass(cls, list):
            return [self.lower(item, exact) for item in list.__iter__(self._tracer.heap.contents(value))]
        if cls is slice:
            return slice(*self.lower((value.start, value.stop, value.step), exact))
        if cls is values.Array and value.cls.__name__ != "ndarray":  # PyTorch takes a NumPy scalar as a number
            return self.call(torch.Tensor.item, (value.fake,), {})
        if issubclass(cls, _PASSED_AS_IS) or values.is_value_type(cls):
            return value
        name = title(self._tracer.type_of(value))
        raise Break("unsupported-argument", f"an operator is given a {name}, which a graph cannot hold")

    def lift(self, value: Any) -> Any:
        """A value from PyTorch as the program sees it."""
        cls = type(value)
        if cls in values.SCALARS:
            return value
        if issubclass(cls, torch.Tensor):
            return self._reals.get(id(value), value)
        heap = self._tracer.heap
        if id(value) in heap.made or id(value) in heap.guards.origins:
            return value
        if cls is list:
            return heap.make([self.lift(item) for item in value])
        if cls is dict:
            return heap.make({key: self.lift(item) for key, item in value.items()})
        if issubclass(cls, tuple):
            items = [self.lift(item) for item in value]
            return heap.fresh(values.retuple(cls, items) if any(a is not b for a, b in zip(items, value)) else value)
        return value

    def lower_result(self, value: Any) -> Any:
        """What a callback returns to PyTorch: fakes in place of tensors, and other objects untouched."""
        cls = type(value)
        if cls is list:
            return [self.lower_result(item) for item in self._tracer.heap.contents(value)]
        if cls is dict:
            return {key: self.lower_result(item) for key, item in self._tracer.heap.contents(value).items()}
        if issubclass(cls, tuple):
            return values.retuple(cls, [self.lower_result(item) for item in tuple.__iter__(value)])
        return self._tracer.concrete(value) if cls is Text else self.fake(value)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record a native PyTorch call. One that fails is left to fail for real, with eager's own error."""
        self._tracer.note_source()
        # NumPy scalars bring their own dtype to a new tensor, which the graph's Python numbers would not.
        is_typed = getattr(function, "__name__", "") in _FROM_DATA and kwargs.get("dtype") is None
        if is_typed and self._holds_numpy_number((*args, *kwargs.values())):
            data = args[0] if args else kwargs.get("data", kwargs.get("obj"))
            kwargs = {**kwargs, "dtype": self._tracer.real(function, self._example(data, function)).dtype}
        for exact in (False, True):
            lowered = [self.lower(arg, exact) for arg in args]
            named = {name: self.lower(arg, exact) for name, arg in kwargs.items()}
            try:
                return self.lift(self.recorder.call(function, tuple(lowered), named))
            except TypeError as error:  # perhaps a parameter that takes no symbol
                faults.reraise_interruption(error)
                failure: Exception = error
            except Exception as error:
                failure = error
                break
        raise failed(title(function), failure)

    def _holds_numpy_number(self, value: object) -> bool:
        if type(value) is list or type(value) is tuple:
            return any(map(self._holds_numpy_number, self._tracer.heap.contents(value)))
        return type(value) is values.Array or (type(value) is Number and type(value.hint) not in (int, float))

    def _example(self, data: object, function: object) -> object:
        """The data as it is in this call. The guards fix only the types of its varying numbers."""
        if type(data) is list or type(data) is tuple:
            return [self._example(item, function) for item in self._tracer.heap.contents(data)]
        return data.hint if type(data) is Number else self._tracer.plain(data, function)

    def require_late_changes_hold(self, differentiating: bool = False) -> None:
        """Hooks and `retain_grad` that wait for the end of the graph must not miss anything before it."""
        for fake, version, step in self.late_changes:
            if differentiating or private.version(fake) != version:
                reason = "a hook or retain_grad is set on a tensor that the same graph then writes or differentiates"
                raise Break("autograd-state", reason, step=step)

    def overriding(self, args: Any) -> list[Any]:
        """The arguments whose class overrides `__torch_function__`, if such overrides are on."""
        found = []
        for arg in args:
            cls = type(arg)
            if cls in values.SCALARS or cls in values.VARYING or cls is torch.Tensor or cls is torch.nn.Parameter:
                continue
            if cls is tuple or cls is list:
                found += self.overriding(self._tracer.heap.contents(arg))
            elif (cls := self._tracer.type_of(arg)) is not torch.Tensor and not issubclass(cls, _PASSED_AS_IS):
                method = self._tracer.class_attribute(cls, "__torch_function__")
                if method is not MISSING and method is not private.disabled_torch_function:
                    self._tracer.modes.depend_on(OVERRIDES)
                    if private.torch_function_state() == private.TORCH_FUNCTION_ON:
                        found.append(arg)
        return found

    def function_mode_is_on(self) -> bool:
        if not self._tracer.modes.function_modes:
            return False
        self._tracer.modes.depend_on(OVERRIDES)
        return private.torch_function_state() != private.TORCH_FUNCTION_OFF


def failed(what: str, error: Exception) -> Break:
    """The break for a call that PyTorch refuses. Any other `error` is raised again."""
    faults.reraise_unless_refusal(error)
    summary = str(error).strip().partition("\n")[0]
    found = Break("operator-error", f"{what} raises {type(error).__name__}: {summary}")
    found.__cause__ = error
    return found
