"""Finds or defines the functional twin of an operator that writes: one that returns the new contents instead."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from firesteel.core.forking import fork_safe_lock
from firesteel.core.premises import with_recipe
from firesteel.core.trees import mapped
from firesteel.operators import lookup
from firesteel.torch_private.rewriting import Operator, schema
from firesteel.tracing.recording.errors import Unsupported

aten = torch.ops.aten

ORIGINALS: dict[object, Operator] = {}  # for each twin that is defined here, the operator that it runs
_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def _signature(op: Operator, ignoring: tuple[str, ...] = ()) -> list[tuple[str, str]]:
    arguments = [a for a in schema(op).arguments if not a.is_out and not (a.kwarg_only and a.name in ignoring)]
    return [(a.name if a.kwarg_only else "", str(a.type)) for a in arguments]


@functools.cache
def functional_twin(op: Operator) -> Any:
    """An operator with the same arguments, `out=` aside, that writes nothing.

    It returns those results of `op` that are not its arguments, and then the new contents of the written arguments.
    """
    if op.namespace == "aten":
        name = op.overloadpacket.__name__
        name = f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
        packets = [getattr(aten, n) for n in (f"{name}_functional", name) if hasattr(aten, n)]
        overloads = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
        fresh = [r for r in schema(op).returns if r.alias_info is None]
        for ignoring in ((), _FACTORY_OPTIONS):
            for other in overloads:
                counts = len(schema(other).returns) == len(fresh) + len(lookup(op).written)
                if counts and not schema(other).is_mutable and _signature(other, ignoring) == _signature(op, ignoring):
                    return other
    return _define_twin(op)


_defining = fork_safe_lock()


@functools.cache
def _library() -> torch.library.Library:
    return torch.library.Library("firesteel_functional", "FRAGMENT")


def _define_twin(op: Operator) -> Any:
    """An operator that runs `op` on copies of the arguments that it writes."""
    op_schema, written = schema(op), lookup(op).written
    if any(a.is_out for a in op_schema.arguments) and op.namespace == "aten":
        raise Unsupported("unsupported-operator", f"{op} has no form without out=")
    name = str(op).replace(".", "_")
    declared = str(op_schema)
    declared = declared[declared.index("(") : declared.rindex(" -> ")]
    for a in op_schema.arguments:
        for alias in a.alias_info.before_set if a.alias_info else ():
            declared = declared.replace(f"({alias}!)", "")
    fresh = [i for i, r in enumerate(op_schema.returns) if r.alias_info is None]
    kinds = [op_schema.returns[i].type for i in fresh] + [op_schema.arguments[i].type for i, _ in written]
    spelled = {"List[Tensor]": "Tensor[]", "Optional[Tensor]": "Tensor?", "int": "SymInt", "number": "Scalar"}
    returns = ", ".join(spelled.get(str(kind), str(kind)) for kind in kinds)

    def on_copies(*given: Any, **kwargs: Any) -> Any:
        args, copies = list(given), []
        for position, argument_name in written:
            original = lookup(op).argument(given, kwargs, argument_name)
            copies.append(mapped(lambda t: None if t is None else t.clone(), original))
            if position < len(args):
                args[position] = copies[-1]
            else:
                kwargs[argument_name] = copies[-1]
        result = op(*args, **kwargs)
        results = [(result if len(op_schema.returns) > 1 else [result])[i] for i in fresh] + copies
        return results[0] if len(results) == 1 else tuple(results)

    twin = define_operator(name, f"{declared} -> ({returns})", on_copies)
    ORIGINALS[twin] = op
    return with_recipe(twin, functional_twin, op)


@functools.cache
def in_grad_mode(op: Operator) -> Any:
    """An operator that runs `op` with grad mode on, for kernels that otherwise leave out what their backward needs."""

    def run(*args: Any) -> Any:
        with torch.enable_grad():
            return op(*mapped(lambda a: a.detach() if isinstance(a, torch.Tensor) else a, args))

    op_schema = str(schema(op))
    defined = define_operator(str(op).replace(".", "_"), op_schema[op_schema.index("(") :], run)
    return with_recipe(defined, in_grad_mode, op)


def define_operator(name: str, signature: str, kernel: Callable[..., Any]) -> Any:
    with _defining:
        library = _library()
        while hasattr(torch.ops.firesteel_functional, name):  # the operator has been defined anew
            name += "_again"
        library.define(name + signature)
        library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"firesteel_functional::{name}", kernel, lib=library)
    return getattr(torch.ops.firesteel_functional, name).default
