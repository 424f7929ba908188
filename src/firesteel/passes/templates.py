"""Records a Python function of fake tensors as a list of primitive calls, to be stamped into a graph many times."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from firesteel.core.trees import leaves
from firesteel.operators import lookup
from firesteel.operators.decomposing import find_decomposition
from firesteel.passes.values import SYMBOLIC, layout, symbols, tensors
from firesteel.torch_private.rewriting import Interceptor, can_decompose, on_fake_tensors

aten = torch.ops.aten


class NoTemplate(Exception):
    """The function needs something other than primitives, or its results are not the ones that were asked for."""


class Slot:
    """A tensor in a template: an input or the result of a step, and its position if that is a tuple."""

    __slots__ = ("base", "index", "part")

    def __init__(self, index: int, part: int | None = None, base: "Slot | None" = None) -> None:
        self.index, self.part, self.base = index, part, base or self


class TemplateStep(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    val: Any


class Template(NamedTuple):
    """Slots count the tensors among the arguments first, then the steps. `result` is a slot or a tuple of them."""

    steps: list[TemplateStep]
    result: Any

    @property
    def numbers(self) -> list[Any]:
        """The symbolic numbers among the steps' arguments."""
        arguments = [(step.args, list(step.kwargs.values())) for step in self.steps]
        return [leaf for leaf in leaves(arguments) if isinstance(leaf, SYMBOLIC)]


def record(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], wanted: Any, mode: Any) -> Template:
    """Runs `function` on fake tensors. Its results get memory of their own, laid out exactly as those in `wanted`."""
    recorder = _TemplateRecorder()
    with on_fake_tensors(mode, symbolic=bool(symbols([args, list(kwargs.values()), wanted]))):
        args, kwargs = fx.node.map_aggregate((args, kwargs), recorder.admit)
        with recorder.mode:
            result = function(*args, **kwargs)
    if result is NotImplemented:
        raise NoTemplate("the decomposition declined")
    if isinstance(wanted, torch.Tensor):
        return Template(recorder.steps, recorder.conform(result, wanted))
    return Template(recorder.steps, tuple(recorder.conform(*pair) for pair in zip(result, wanted, strict=True)))


class _TemplateRecorder:
    def __init__(self) -> None:
        self.mode = Interceptor(self._handle)
        self.steps: list[TemplateStep] = []
        self._inputs: list[torch.Tensor] = []
        self._slots: dict[int, Slot] = {}
        self._taken: set[Slot] = set()

    def admit(self, item: Any) -> Any:
        """Gives an input its slot. Different nodes may share one fake tensor, but different slots may not."""
        if not isinstance(item, torch.Tensor):
            return item
        if id(item) in self._slots or item.requires_grad:
            item = item.detach()
        self._slots[id(item)] = slot = Slot(len(self._inputs))
        self._inputs.append(item)
        self._taken.add(slot)
        return item

    def _handle(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.prim.device.default:
            return op(*args)
        function = find_decomposition(op) or (
            op.decompose if can_decompose(op) and not lookup(op).is_primitive else None
        )
        if function is not None:
            with self.mode:
                result = function(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if not lookup(op).is_primitive and lookup(op).routine not in ("gemm", "attention"):
            raise NoTemplate(f"{op} is not a primitive")
        step_args, step_kwargs = fx.node.map_aggregate((args, kwargs), self._slot)
        result = op(*args, **kwargs)
        index = self._add(TemplateStep(op, step_args, step_kwargs, result))
        base = step_args[0].base if lookup(op).aliases else None
        for part, tensor in enumerate(tensors(result)):
            self._slots.setdefault(id(tensor), Slot(index, None if tensor is result else part, base))
        return result

    def _add(self, step: TemplateStep) -> int:
        self.steps.append(step)
        return len(self._inputs) + len(self.steps) - 1

    def _slot(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        if id(item) not in self._slots:
            raise NoTemplate("a constant tensor")
        return self._slots[id(item)]

    def conform(self, result: torch.Tensor | None, wanted: torch.Tensor | None) -> Slot | None:
        if result is None or wanted is None:
            return None
        slot, have, want = self._slot(result), layout(result), layout(wanted)
        if have.sizes != want.sizes or have.device != want.device or want.offset != 0:
            raise NoTemplate(f"the result is {have}, not {want}")
        if have.dtype != want.dtype and not (have.dtype.is_floating_point and want.dtype.is_floating_point):
            raise NoTemplate(f"the result is {have.dtype}, not {want.dtype}")
        if have != want or slot.base in self._taken:
            options = {"dtype": want.dtype, "device": want.device}
            blank = self._add(
                TemplateStep(aten.empty_strided.default, ([*wanted.shape], [*wanted.stride()]), options, wanted)
            )
            slot = Slot(self._add(TemplateStep(aten.copy.default, (Slot(blank), slot), {}, wanted)))
        self._taken.add(slot.base)
        return slot
