"""`dynamic_shapes`, in `torch.export`'s form: which sizes of which inputs vary, and within what bounds."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import Dim

from firesteel.torch_private import exported as private
from firesteel.torch_private.sizes import expression_of, hint_of
from firesteel.tracing.recording import Recorder


@dataclass(eq=False)
class Integer:
    """An int among the inputs, with an identity of its own."""

    value: int


@dataclass(frozen=True)
class Declared:
    """One size, or one int, that may vary. `spec` is a `Dim`, or a hint such as `Dim.AUTO`."""

    name: str
    value: torch.Tensor | Integer
    dim: int | None
    spec: Any

    def __str__(self) -> str:
        return self.name if self.dim is None else f"size {self.dim} of {self.name}"

    def size_in(self, value: Any) -> Any:
        return value if self.dim is None else value.shape[self.dim]

    @property
    def example(self) -> int:
        return self.value.value if isinstance(self.value, Integer) else self.size_in(self.value)


def named_arguments(
    function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> dict[str, object]:
    signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    named = dict(signature.bind(*args, **kwargs).arguments)
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            named.update(named.pop(name, {}))
    return named


def declarations(named: dict[str, object], shapes: object) -> list[Declared]:
    if isinstance(shapes, dict):
        if unknown := [name for name in shapes if name not in named]:
            raise ValueError(f"dynamic_shapes names {unknown}, and the arguments are {list(named)}")
        return [found for name, spec in shapes.items() for found in _walk(name, named[name], spec)]
    if shapes is None:
        return []
    if not isinstance(shapes, list | tuple) or len(shapes) != len(named):
        raise ValueError(f"dynamic_shapes must be a dict, or have one entry for each of {list(named)}")
    return [found for (name, value), spec in zip(named.items(), shapes) for found in _walk(name, value, spec)]


def _walk(name: str, value: object, spec: object) -> Iterator[Declared]:
    if spec is None:
        return
    if isinstance(value, Integer):
        yield from filter(_varies, [Declared(name, value, None, spec)])
        return
    if isinstance(value, torch.Tensor):
        if not isinstance(spec, dict | list | tuple):
            raise ValueError(f"dynamic_shapes gives {spec!r} for {name}: use a dict from dimensions to Dims")
        for dim, part in spec.items() if isinstance(spec, dict) else enumerate(spec):
            if type(dim) is not int or not -value.dim() <= dim < value.dim():
                raise ValueError(f"dynamic_shapes names dimension {dim!r} of {name}, whose size is {list(value.shape)}")
            if _varies(Declared(name, value, dim % value.dim(), part)):
                yield Declared(name, value, dim % value.dim(), part)
        return
    children, _ = private.pytree.tree_flatten_with_path(value, is_leaf=lambda part: part is not value)
    if isinstance(spec, dict) and isinstance(value, dict):
        spec = [spec.get(key) for key in value]
    if not isinstance(spec, list | tuple) or len(spec) != len(children) or not (children and children[0][0]):
        raise ValueError(f"dynamic_shapes does not have the structure of {name}, a {type(value).__name__}")
    for (path, child), part in zip(children, spec):
        yield from _walk(name + private.pytree.keystr(path), child, part)


def _varies(declared: Declared) -> bool:
    spec, size = declared.spec, declared.example
    if type(spec) is int or isinstance(spec, private.StaticDim):
        if getattr(spec, "value", spec) != size:
            raise ValueError(f"{declared} is {size}, and dynamic_shapes says {spec}")
        return False
    if spec is None or _hint(spec) == "STATIC":
        return False
    if not isinstance(spec, Dim | private.DimHint):
        raise ValueError(f"dynamic_shapes gives {spec!r} for {declared}: use a Dim, an int or None")
    return size >= 2 or declared.dim is None or _hint(spec) != "AUTO"


def with_general_sizes(leaves: list[Any], declared: list[Declared]) -> tuple[list[Any], list[Declared]]:
    """The inputs to trace. PyTorch has shortcuts for sizes 0 and 1, so a varying size is traced as 2 or more."""
    small = [entry for entry in declared if entry.dim is not None and entry.example < 2]
    roots = {_root(entry.spec) for entry in small} - {None}
    grown = {id(leaf): leaf for leaf in leaves}
    for entry in declared:
        if entry.dim is not None and (entry.example < 2 or _root(entry.spec) in roots):
            tensor = grown[id(entry.value)]
            sizes = list(tensor.shape)
            sizes[entry.dim] += 2 * _factor(entry.spec) if 0 in (e.example for e in small) else _factor(entry.spec)
            grown[id(entry.value)] = tensor.new_zeros(sizes)
    return [grown[id(leaf)] for leaf in leaves], [replace(entry, value=grown[id(entry.value)]) for entry in declared]


def _root(spec: Any) -> str | None:
    return (spec.root if isinstance(spec, private.DerivedDim) else spec).__name__ if isinstance(spec, Dim) else None


def _factor(spec: Any) -> int:
    return spec.fn(1) - spec.fn(0) if isinstance(spec, private.DerivedDim) else 1


def _hint(spec: object) -> str | None:
    return spec.type.name if isinstance(spec, private.DimHint) else None


def constrain(recorder: Recorder, sizes: list[tuple[Declared, torch.SymInt]]) -> None:
    """Tell the recorder what the declarations say: bounds, equal names, and derived sizes."""
    roots: dict[str, Any] = {}
    for declared, size in sorted(sizes, key=lambda pair: isinstance(pair[0].spec, private.DerivedDim)):
        spec = declared.spec
        facts: list[tuple[Callable[[Any, Any], Any], Any]] = []
        if isinstance(spec, private.DerivedDim):
            if spec.root.__name__ in roots:
                facts.append((operator.eq, spec.fn(roots[spec.root.__name__])))
            elif (factor := _factor(spec)) > 1:
                if not recorder.decide((size - spec.fn(0)) % factor == 0):
                    raise ValueError(f"{declared} is {hint_of(size)} in the example, which is not {spec.__name__}")
        elif isinstance(spec, Dim):
            facts.append((operator.eq, roots.setdefault(spec.__name__, size)))
        bounds = ((operator.ge, spec.min or 0), (operator.le, spec.max))
        facts += [(compare, int(bound)) for compare, bound in bounds if bound is not None and bound != private.int_oo]
        if not all(recorder.decide(compare(size, other)) for compare, other in facts):
            raise ValueError(f"{declared} is {hint_of(size)} in the example, which {spec!r} does not allow")


def require_still_varying(sizes: list[tuple[Declared, torch.SymInt]], fixed_at: dict[int, tuple[str, int]]) -> None:
    for index, (declared, size) in enumerate(sizes):
        if expression_of(size).is_number and _hint(declared.spec) != "AUTO":
            place = "{}:{}: ".format(*fixed_at[index]) if index in fixed_at else ""
            raise ValueError(f"{place}{declared} is to vary, and the program fixes it at {expression_of(size)}")
