"""What the graph passes need of PyTorch: schemas, decomposition tables, symbols and dispatch modes."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload as Operator
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

schema: Callable[[Operator], torch.FunctionSchema] = operator.attrgetter("_schema")
table_decomposition: Callable[[Operator], Callable[..., Any] | None] = decomposition_table.get
can_decompose = Operator._can_decompose  # whether PyTorch defines it by other operators, which `op.decompose` calls


class NewGuard(Exception):
    """Going on would have assumed something about a symbolic size."""


class _Refusal(BaseException):
    """Carries a `NewGuard` past PyTorch's handlers, which would log it."""


class Interceptor(TorchDispatchMode):
    """Hands each operator call to `handle(op, args, kwargs)`, which runs outside the mode."""

    def __init__(self, handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that this asks for imports Dynamo.

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return self.handle(op, args, kwargs or {})


def expression(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """The sympy expression of a number.

    One that depends on data is returned as it was made: what was learnt about it since holds only after a runtime
    assert has passed.
    """
    node = number.node
    return node._expr if node._hint is None else node.expr


def size_hint(size: int | torch.SymInt) -> int:
    """The value that a size had when it was traced, for estimating costs. One that depends on data counts as large."""
    hint = size if isinstance(size, int) else size.node._hint
    return 4096 if hint is None else hint


@contextlib.contextmanager
def on_real_tensors() -> Iterator[None]:
    """Operators run as they would in a program that has set no mode."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        yield


@contextlib.contextmanager
def on_fake_tensors(mode: Any, symbolic: bool) -> Iterator[None]:
    """Operators run in a fake tensor mode, and raise `NewGuard` where they would add a guard or a runtime assert."""

    def refuse(expr: Any, value: Any) -> None:
        raise _Refusal(f"{expr} == {value}")

    with on_real_tensors(), mode, contextlib.ExitStack() as stack:
        if symbolic:
            stack.enter_context(enable_python_dispatcher())
            mode.shape_env._check_frozen = refuse
            stack.callback(delattr, mode.shape_env, "_check_frozen")
        try:
            yield
        except _Refusal as refusal:
            raise NewGuard(str(refusal)) from None
