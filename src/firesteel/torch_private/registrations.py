"""What has been registered for an operator through `torch.library`."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._library import autograd, custom_ops, simple_registry
from torch._ops import OperatorBase, OpOverload, OpOverloadPacket

OPERATOR_TYPES = (OperatorBase, OpOverloadPacket)
OWN_NAMESPACES = frozenset({"aten", "prim", "prims", "higher_order", "profiler", "_c10d_functional", "firesteel"})
GENERATED = "firesteel_functional."  # operators that are defined while tracing
_NEVER_TRACED = frozenset({"CPU", "CUDA", "CompositeExplicitAutograd", "Meta", "BackendSelect", "ADInplaceOrView"})
_ABOVE_RECORDING = ("Autograd", "Autocast", "CompositeImplicit")
_DEFINITION = ("_abstract_fn", "_setup_context_fn", "_backward_fn", "_vmap_fn", "_autocast_dtype")


def register_fake(name: str, rule: Callable[..., object], library: torch.library.Library) -> None:
    """`torch.library.register_fake`, without its search of every imported module for the caller's."""
    simple_registry.singleton.find(name).fake_impl.register(rule, "firesteel", lib=library)


def operator_path(operator: Any) -> str:
    """Its dotted name under `torch.ops`."""
    return str(operator) if isinstance(operator, OpOverload | OpOverloadPacket) else f"higher_order.{operator.name()}"


def overloads_of(operator: Any) -> list[OpOverload]:
    if isinstance(operator, OpOverloadPacket):
        return [getattr(operator, name) for name in operator.overloads()]
    return [operator] if isinstance(operator, OpOverload) else []


def operator_of(value: object) -> OpOverload | None:
    """The operator behind what `torch.library.custom_op` returns."""
    return value._opoverload if type(value) is custom_ops.CustomOpDef else None


def traced_definition(operator: OpOverload) -> list[object] | None:
    """All of a custom operator that a trace consults. None if some of it is in C++, or held only by the dispatcher."""
    name = operator.name()
    listed = torch._C._dispatch_dump(name).splitlines()
    keys = {line.partition(":")[0].partition("[")[0].partition(" ")[0] for line in listed}
    keys -= {"name", "schema", "debug", "alias"}
    described: list[object] = [str(operator._schema), sorted(map(str, operator.tags))]
    if operator.py_kernels.keys() - {torch._C.DispatchKey.Meta}:
        return None
    definition = custom_ops.OPDEFS.get(name)
    fake = getattr(simple_registry.singleton.find(name).fake_impl.kernel, "func", None)
    if definition is not None and keys <= _NEVER_TRACED | {"Autograd"} and not definition._torch_dispatch_fns:
        if getattr(fake, "__module__", None) == custom_ops.__name__:
            return [*described, *(getattr(definition, part) for part in _DEFINITION)]
    return [*described, fake] if fake is not None and keys <= _NEVER_TRACED else None


def owner_of_backward(function: types.FunctionType) -> str | None:
    """The name of the `custom_op` for which PyTorch has made this function, which calls its registered backward."""
    if function.__globals__ is not vars(autograd) or function.__code__.co_name != "backward":
        return None
    definition = inspect.getclosurevars(function).nonlocals.get("info")
    is_current = (
        type(definition) is custom_ops.CustomOpDef and custom_ops.OPDEFS.get(definition._qualname) is definition
    )
    return definition._qualname if is_current else None  # type: ignore[union-attr]


def backward_like_that_of(name: str) -> object:
    """Only the dispatcher holds the original, so PyTorch is asked to make another."""
    definition = custom_ops.OPDEFS[name]
    kernel = autograd.make_autograd_impl(definition._opoverload, definition)
    return inspect.getclosurevars(kernel).nonlocals["Generated"].backward


def overridden_operators() -> list[str]:
    """PyTorch's own operators that Python has given a kernel which a trace would run."""
    entries = (entry.split("/") for entry in [*torch.library._impls] if entry.startswith("aten/"))
    return sorted(name for _, name, key in entries if key.startswith(_ABOVE_RECORDING) or not key)
