"""Stand-ins for values of which only a part is known before the graph runs. A trace interprets their methods.

Any use that they do not provide for is a break at the instruction that made them.
"""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from firesteel.capture.breaks import Break
from firesteel.capture.heap import Opaque
from firesteel.core.trees import leaves

_ARITHMETIC = ("add", "sub", "mul", "truediv")
_TENSOR_FUNCTIONS = frozenset(
    form.format(name) for name in (*_ARITHMETIC, "div") for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
)


def refuse(value: "Undecided", *args: object) -> NoReturn:
    raise Break("data-dependent-branch", f"the program needs {value.what}, which depends on data", step=value.step)


class Undecided(Opaque):
    """`isinstance` asks for `__class__` before it says no."""

    __class__: Any = property(refuse)

    def __init__(self, what: str, step: int) -> None:
        self.what, self.step = what, step


for _name in (
    "getattr bool int float index complex hash repr str format len iter getitem call round neg pos abs eq ne lt le"
    " gt ge add sub mul truediv floordiv mod pow radd rsub rmul rtruediv rfloordiv rmod rpow"
).split():
    setattr(Undecided, f"__{_name}__", refuse)


class TensorOrNumber(Undecided):
    """What `max(tensor, number)` returns. `tensor` has the value in either case, and serves in arithmetic."""

    def __init__(self, tensor: torch.Tensor, number: float, step: int) -> None:
        self.what, self.step = "the result of max or min of a tensor and a number", step
        self.tensor, self.number = tensor, number

    def beside(self, other: object) -> torch.Tensor:
        """The tensor, if the number in its place would give a result of the same dtype and `requires_grad`."""
        if not isinstance(other, torch.Tensor) or other.device != self.tensor.device:
            refuse(self)
        is_count = self.tensor.dtype == torch.int64 and other.dtype in (torch.float32, torch.float64)
        if not (other.dtype == self.tensor.dtype or is_count) or (
            self.tensor.requires_grad and not other.requires_grad
        ):
            refuse(self)
        return self.tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in _TENSOR_FUNCTIONS or len(args) != 2 or type(args[1]) is not cls or kwargs:
            refuse(next(leaf for leaf in leaves((args, kwargs)) if type(leaf) is cls))
        return function(args[0], args[1].beside(args[0]))


def derived(origin: TensorOrNumber, tensor: torch.Tensor, number: float) -> TensorOrNumber:
    return TensorOrNumber(tensor, number, origin.step)


def _method(operation: Callable[[Any, Any], Any], order: int) -> Callable[[TensorOrNumber, Any], Any]:
    def method(self: TensorOrNumber, other: Any) -> Any:
        if type(other) is not int and type(other) is not float:
            return operation(*(self.beside(other), other)[::order])
        if operation is operator.truediv and (other if order == 1 else self.number) == 0:
            refuse(self)
        return derived(self, operation(*(self.tensor, other)[::order]), operation(*(self.number, other)[::order]))

    return method


for _name in _ARITHMETIC:
    setattr(TensorOrNumber, f"__{_name}__", _method(getattr(operator, _name), 1))
    setattr(TensorOrNumber, f"__r{_name}__", _method(getattr(operator, _name), -1))
