"""The border between NumPy's arrays and the graph.

The program may hold three kinds. An array from outside is a graph input, through a tensor on its memory. A *known*
array was computed from constants by NumPy, and stays real until the graph first uses its memory. An `Array` stands
for one that the graph computes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy
import torch

from firesteel.capture.arrays.dtypes import TO_NUMPY, TO_TORCH
from firesteel.capture.breaks import Break
from firesteel.capture.heap import Made
from firesteel.capture.values import Array
from firesteel.core.expressions import call
from firesteel.interpreter import Call
from firesteel.torch_private import fakes, transforms

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer  # a circle, of types only: the tracer holds its Arrays

RealArray: TypeAlias = numpy.ndarray[Any, Any]


def is_array(value: object) -> bool:
    return type(value) is Array or type(value) is numpy.ndarray


def tensor_on(array: RealArray) -> torch.Tensor | None:
    """A tensor on an array's memory, if PyTorch can have one."""
    is_regular = all(step >= 0 and step % array.itemsize == 0 for step in array.strides) if array.itemsize else False
    if is_regular and array.dtype in TO_TORCH and array.flags.writeable and array.flags.aligned:
        return torch.from_numpy(array)
    return None


def array_on(tensor: torch.Tensor) -> RealArray:
    return tensor.numpy()


def scalar_in(tensor: torch.Tensor) -> object:
    return tensor.numpy()[()]


def owner_of(array: RealArray) -> RealArray:
    while type(array.base) is numpy.ndarray:
        array = array.base
    return array


class Arrays:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._fakes: dict[int, tuple[RealArray, torch.Tensor]] = {}

    def is_known(self, array: object) -> bool:
        if type(array) is not numpy.ndarray or self._tracer.heap.is_old(array):
            return False
        return id(owner_of(array)) not in self._fakes

    def record(self, function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """Records operators as NumPy would run them, with no regard for autocast or a transform."""

        def numpy_function(*args: object, **kwargs: object) -> object:
            with torch.autocast("cpu", enabled=False):
                return function(*args, **kwargs)

        with transforms.suspended():
            return self._tracer.tensors.call(numpy_function, args, kwargs)

    def wrap(self, fake: torch.Tensor, as_scalar: bool) -> object:
        """What the program sees. A scalar that is a constant is a real one."""
        if not as_scalar or fake.dim():
            return self._tracer.heap.make(Array(fake, numpy.ndarray))
        dispatcher = self._tracer.recorder.dispatcher
        if (constant := dispatcher.evaluate(dispatcher.read(fake))) is not None:
            with fakes.plain_kernels():
                return scalar_in(constant)
        return self._tracer.heap.make(Array(fake, TO_NUMPY[fake.dtype].type))

    def fake(self, array: Array | RealArray) -> torch.Tensor:
        if isinstance(array, Array):
            return array.fake
        if id(array) not in self._fakes:
            is_input = self._tracer.heap.is_old(array)
            self._fakes[id(array)] = array, self._input(array) if is_input else self._hand_over(array)
        return self._fakes[id(array)][1]

    def recipe(self, made: Made, for_backward: bool) -> Call:
        """How an array that outlives the graph is made again, on the memory of one of its outputs."""
        array = made.value
        if for_backward or (type(array) is numpy.ndarray and tensor_on(array) is None):
            raise Break("escaping-object", "an array outlives the graph, which cannot hold it", step=made.step)
        return Call(array_on if self._tracer.type_of(array) is numpy.ndarray else scalar_in, (self.fake(array),))

    def _input(self, array: RealArray) -> torch.Tensor:
        guards = self._tracer.guards
        origin = guards.origin(array)
        with torch.inference_mode(self._tracer.modes.inference_on_entry), transforms.suspended():
            tensor = tensor_on(array)
        if tensor is None:
            reason = f"{origin.path} is an array that is read-only, runs backwards, or has a dtype that tensors lack"
            raise Break("unsupported-argument", reason)
        guards.adopt(tensor, guards.load(call(tensor_on, origin.read)), f"{origin.path}.data")
        fake: torch.Tensor = self._tracer.tensors.fake(tensor)
        return fake

    def _hand_over(self, array: RealArray) -> torch.Tensor:
        """From here on, the graph has the contents of this array and of all that share its memory."""
        tracer, owner = self._tracer, owner_of(array)
        step = tracer.heap.made[id(array)].step if id(array) in tracer.heap.made else None
        with transforms.suspended():
            tensor = tensor_on(array)
        if tensor is None and array.dtype in TO_TORCH and array is not owner:
            copy = self._backwards(array, owner)
            tracer.sharing.note(copy, [self.fake(owner)], "an array that is read-only or runs backwards")
            return copy
        if tensor is None or array.dtype != owner.dtype or tracer.recorder.bodies:
            reason = f"an array of {array.dtype} is made here, and the graph cannot hold it where it is used"
            raise Break("unsupported-argument", reason, step=step)
        return self.constant(array) if array is owner else self._window(owner, array)

    def constant(self, array: RealArray) -> torch.Tensor:
        """A tensor with the present contents and the layout of an array that owns its memory."""
        with transforms.suspended():
            tensor = tensor_on(array)
        if tensor is None:
            raise Break("unsupported-argument", f"tensors lack the dtype {array.dtype}")
        with self._tracer.recorder.recording(), transforms.suspended():
            fake: torch.Tensor = torch.ops.aten.lift_fresh.default(tensor)
        return fake

    def _window(self, owner: RealArray, array: RealArray) -> torch.Tensor:
        strides = [step // array.itemsize for step in array.strides]
        offset = (array.ctypes.data - owner.ctypes.data) // array.itemsize if array.size else 0
        fake: torch.Tensor = self.record(torch.as_strided, self.fake(owner), array.shape, tuple(strides), offset)
        return fake

    def _backwards(self, array: RealArray, owner: RealArray) -> torch.Tensor:
        dims = tuple(dim for dim, step in enumerate(array.strides) if step < 0)
        if array.dtype != owner.dtype:
            raise Break("unsupported-argument", "an array is a read-only view of another dtype")
        fake: torch.Tensor = self.record(torch.flip, self._window(owner, numpy.flip(array[...], dims)), dims)
        return fake
