"""What an operator's schema says, and the functional twin of an operator that writes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.core.forking import fork_safe_lock
from firesteel.torch_private.fakes import is_composite
from firesteel.tracing.recording.errors import Unsupported
from firesteel.tracing.recording.specs import mapped

aten = torch.ops.aten

_FACTORY_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def registrar(table: dict[Any, Any]) -> Callable[..., Callable[[Any], Any]]:
    """A decorator that files a function in `table` under each of the keys that it is given."""

    def under(*keys: Any) -> Callable[[Any], Any]:
        def register(function: Any) -> Any:
            table.update(dict.fromkeys(keys, function))
            return function

        return register

    return under


@dataclass(frozen=True)
class Description:
    builtin: bool
    composite: bool
    view: bool
    random: bool  # it draws whatever its arguments are; see `draws`
    data_dependent: bool
    written: tuple[tuple[int, str], ...]  # position and name of each argument that it writes
    has_effect: bool  # it runs even if nothing uses its result


@functools.cache
def describe(op: Any) -> Description:
    schema = op._schema
    builtin = op.namespace in ("aten", "prims")
    random = torch.Tag.nondeterministic_seeded in op.tags and all(a.name != "dropout_p" for a in schema.arguments)
    return Description(
        builtin=builtin,
        composite=is_composite(op),
        view=op.is_view,
        random=random,
        data_dependent=torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags,
        written=tuple((i, a.name) for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write),
        has_effect=random or not builtin or not schema.returns,
    )


_TAKING_INDICES = """
    index index_select index_put index_add index_copy index_fill index_reduce gather take put embedding
    scatter scatter_add scatter_reduce nll_loss_forward nll_loss2d_forward
"""
_INDEXING = frozenset(getattr(aten, name) for name in _TAKING_INDICES.split())
_DIVISIONS = frozenset({aten.div, aten.floor_divide, aten.remainder, aten.fmod})


def can_fail(op: Any, result: Any) -> bool:
    """Whether an index out of range, or an integer division by zero, could make a call raise."""
    packet = op.overloadpacket
    return packet in _INDEXING or (packet in _DIVISIONS and not result.dtype.is_floating_point)


def argument(op: Any, args: Any, kwargs: Any, name: str) -> Any:
    for position, declared in enumerate(op._schema.arguments):
        if declared.name == name:
            return args[position] if position < len(args) else kwargs.get(name, declared.default_value)
    raise KeyError(name)


def draws(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether a call of one of PyTorch's operators draws random numbers. Attention does so only for dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    return describe(op).random or argument(op, args, kwargs, "dropout_p") != 0


def _signature(op: Any, ignoring: tuple[str, ...] = ()) -> list[tuple[str, str]]:
    arguments = [a for a in op._schema.arguments if not a.is_out and not (a.kwarg_only and a.name in ignoring)]
    return [(a.name if a.kwarg_only else "", str(a.type)) for a in arguments]


@functools.cache
def functional_twin(op: Any) -> Any:
    """An operator with the same arguments, `out=` aside, that writes nothing.

    It returns those results of `op` that are not its arguments, and then the new contents of the written arguments.
    """
    if op.namespace == "aten":
        name = op.overloadpacket.__name__
        name = f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
        packets = [getattr(aten, n) for n in (f"{name}_functional", name) if hasattr(aten, n)]
        overloads = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
        fresh = [r for r in op._schema.returns if r.alias_info is None]
        for ignoring in ((), _FACTORY_OPTIONS):
            for other in overloads:
                counts = len(other._schema.returns) == len(fresh) + len(describe(op).written)
                if counts and not other._schema.is_mutable and _signature(other, ignoring) == _signature(op, ignoring):
                    return other
    return _define_twin(op)


_defining = fork_safe_lock()


@functools.cache
def _library() -> torch.library.Library:
    return torch.library.Library("firesteel_functional", "FRAGMENT")


def _define_twin(op: Any) -> Any:
    """An operator that runs `op` on copies of the arguments that it writes."""
    schema, written = op._schema, describe(op).written
    if any(a.is_out for a in schema.arguments) and op.namespace == "aten":
        raise Unsupported("unsupported-operator", f"{op} has no form without out=")
    name = str(op).replace(".", "_")
    declared = str(schema)
    declared = declared[declared.index("(") : declared.rindex(" -> ")]
    for a in schema.arguments:
        for alias in a.alias_info.before_set if a.alias_info else ():
            declared = declared.replace(f"({alias}!)", "")
    fresh = [i for i, r in enumerate(schema.returns) if r.alias_info is None]
    kinds = [schema.returns[i].type for i in fresh] + [schema.arguments[i].type for i, _ in written]
    spelled = {"List[Tensor]": "Tensor[]", "Optional[Tensor]": "Tensor?", "int": "SymInt", "number": "Scalar"}
    returns = ", ".join(spelled.get(str(kind), str(kind)) for kind in kinds)

    def on_copies(*given: Any, **kwargs: Any) -> Any:
        args, copies = list(given), []
        for position, argument_name in written:
            original = argument(op, given, kwargs, argument_name)
            copies.append(mapped(lambda t: None if t is None else t.clone(), original))
            if position < len(args):
                args[position] = copies[-1]
            else:
                kwargs[argument_name] = copies[-1]
        result = op(*args, **kwargs)
        results = [(result if len(schema.returns) > 1 else [result])[i] for i in fresh] + copies
        return results[0] if len(results) == 1 else tuple(results)

    return define_operator(name, f"{declared} -> ({returns})", on_copies)


@functools.cache
def in_grad_mode(op: Any) -> Any:
    """An operator that runs `op` with grad mode on, for kernels that otherwise leave out what their backward needs."""

    def run(*args: Any) -> Any:
        with torch.enable_grad():
            return op(*mapped(lambda a: a.detach() if isinstance(a, torch.Tensor) else a, args))

    schema = str(op._schema)
    return define_operator(str(op).replace(".", "_"), schema[schema.index("(") :], run)


def define_operator(name: str, signature: str, kernel: Any) -> Any:
    with _defining:
        library = _library()
        while hasattr(torch.ops.firesteel_functional, name):  # the operator has been defined anew
            name += "_again"
        library.define(name + signature)
        library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"firesteel_functional::{name}", kernel, lib=library)
    return getattr(torch.ops.firesteel_functional, name).default
