"""The operator registry: one `OperatorEntry` for each operator, which every stage asks instead of keeping a list.

`firesteel.operators` fills it. What an operator's schema and tags say needs no declaring. One that is not PyTorch's own
has effects until it is declared `pure`.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from firesteel.core.layout import Spec
from firesteel.torch_private.rewriting import Operator, schema

Function = TypeVar("Function", bound=Callable[..., Any])
Infer = Callable[[Operator, Any, Any], Spec]  # from an operator and its args and kwargs to its result
Conditions = Iterator[bool | torch.SymBool]


@dataclass(frozen=True, eq=False)
class OperatorEntry:
    """What is known about one overload. The default values describe a target that is no operator, such as `getitem`."""

    # Read from the schema and the tags. `define` corrects them where those are silent.
    op: Operator | None = None
    builtin: bool = False  # it is PyTorch's own
    pure: bool = True  # it does no more than its schema says: no hidden state, random numbers or I/O
    seeded: bool = False  # it may draw from a generator; see `draws_random`
    written: tuple[tuple[int, str], ...] = ()  # the position and name of each argument that it writes
    returns: Literal["nothing", "tensors", "other"] = "other"
    aliases: bool = False  # the result shares memory with the first argument
    pointwise: bool = False
    data_dependent: bool = False  # the data decides a size or a Python result

    # Memory and errors
    identity: bool = False  # a view that changes nothing
    in_place_of: Operator | None = None  # the view that it turns its own argument into
    query: str = ""  # the `Tensor` method whose number it returns, such as "size"
    reads_layout_only: bool = False  # it ignores the elements of its tensor
    reads_storage: bool = False  # it addresses the memory under its tensor, and so notices strides and neighbours
    uninitialised: bool = False  # the result holds whatever was in its memory
    fills_with: str | int | None = None  # every element of the result is this number, or the argument of this name
    fails_on: Literal["index", "zero_divisor"] | None = None  # the data for which it raises

    # Tracing. docs/internals/operators.md explains the ways to infer a result.
    inference: Literal["miniature", "like_first", "unique", "impossible"] | None = None
    integers: Literal["indices", "offsets"] | None = None  # what its integer tensors are, if zeros in them are harmless
    stand_in: Operator | None = None  # gives results of the same layout, and draws no random numbers
    layout: Callable[..., Any] | None = None  # the result's layout for symbolic sizes
    precondition: Callable[..., Conditions] | None = None  # from `Infer` and the arguments: what the kernel requires
    inverse: Callable[..., Any] | None = None  # of a view: its parent's contents after a write through it
    answer: Callable[..., object] | None = None  # gives the result of an operator that computes nothing
    recording: Callable[..., Any] | None = None  # records something else in its place

    # Passes and code generation
    decomposition: Callable[..., Any] | None = None
    from_table: bool = False  # it is decomposed by PyTorch's table
    dtypes: Literal["exact", "float", "norm", "indexed", "moments"] | None = None  # see `operators/decomposing.py`
    lowering: Callable[..., Any] | None = None
    cheap: bool = False  # though not pointwise, it makes each element from at most one other
    patchable: bool = False  # it changes part of its first operand, and the runtime's `Journal` can do that in place
    scatters_into: Operator | None = None  # the view of the first operand that it replaces
    routine: str = ""  # what a device may have a routine for, such as "gemm" or "attention"
    collective: Literal["gather", "reduce_scatter", "other", "wait"] | None = None  # it runs until its "wait"
    reads_host_state: bool = False  # on a GPU, it takes a generator's state in CPU tensors

    @property
    def has_effects(self) -> bool:
        """Whether every call writes, asserts or is not known. Such a call runs exactly once and in its turn."""
        return bool(self.written) or self.returns == "nothing" or not self.pure

    @property
    def has_loops(self) -> bool:
        """Whether calls become loops or views. The lowering may still leave an unusual call to PyTorch."""
        return self.lowering is not None and self.returns == "tensors" and not self.written

    @property
    def is_primitive(self) -> bool:
        """Decompositions end in these."""
        return self.has_loops or (self.aliases and not self.written)

    @property
    def fuses_pointwise(self) -> bool:
        return self.pointwise and self.is_primitive and not self.seeded

    @property
    def is_cheap(self) -> bool:
        """Whether it costs nothing but arithmetic when it is fused into the loop that reads its result."""
        return self.fuses_pointwise or (self.cheap and self.is_primitive)

    def argument(self, args: Sequence[object], kwargs: Mapping[str, object], name: str) -> Any:
        """A call's argument of this name, or its default; None if the operator has no such argument."""
        for position, declared in enumerate(schema(self.op).arguments if self.op else ()):
            if declared.name == name:
                return args[position] if position < len(args) else kwargs.get(name, declared.default_value)
        return None

    def draws_random(self, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
        """Attention is `seeded`, but draws only for dropout."""
        return self.seeded and self.argument(args, kwargs, "dropout_p") != 0


DECLARED: dict[str, dict[str, Any]] = {}
"""The facts given to `define`, under names such as "aten.sum.default", or "aten.sum" for all its overloads."""

_NO_OPERATOR = OperatorEntry()


def define(*operators: str | Operator, **facts: object) -> None:
    """Sets fields of `OperatorEntry`. A string holds names apart by spaces: "sum amax.default prims::sum".

    A name without an overload stands for all of them, and one without a namespace is ATen's. It need not exist in this
    version of PyTorch.
    """
    for operator in operators:
        for name in operator.split() if isinstance(operator, str) else [str(operator).replace(".", "::", 1)]:
            known = DECLARED.setdefault(name.replace("::", ".") if "::" in name else f"aten.{name}", {})
            if repeated := known.keys() & facts.keys():
                raise ValueError(f"{name} is given {min(repeated)} twice")
            known.update(facts)
    lookup.cache_clear()


def _rule(field: str, *operators: str | Operator, **facts: object) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        define(*operators, **{field: function}, **facts)
        return function

    return register


# Decorators that make a function that field of the operators' entries. They take the arguments of `define`.
layout_rule = functools.partial(_rule, "layout")
precondition = functools.partial(_rule, "precondition")
inverse = functools.partial(_rule, "inverse")
recording = functools.partial(_rule, "recording")
decomposition = functools.partial(_rule, "decomposition")
lowering = functools.partial(_rule, "lowering")


@functools.cache
def lookup(target: object) -> OperatorEntry:
    """The entry for what a graph's node calls. A fact about one overload wins over one about all of them."""
    if not isinstance(target, Operator):
        return _NO_OPERATOR
    assert DECLARED, "the registry is filled by importing the operators package"
    name, signature, tags = str(target), schema(target), target.tags
    builtin, kinds = target.namespace in ("aten", "prims"), [str(result.type) for result in signature.returns]
    written = [(i, a.name) for i, a in enumerate(signature.arguments) if a.alias_info and a.alias_info.is_write]
    facts: dict[str, Any] = {
        "builtin": builtin,
        "pure": builtin,
        "seeded": torch.Tag.nondeterministic_seeded in tags,
        "written": tuple(written),
        "returns": "nothing" if not kinds else "tensors" if all("Tensor" in kind for kind in kinds) else "other",
        "aliases": any(result.alias_info is not None for result in signature.returns),
        "pointwise": torch.Tag.pointwise in tags,
        "data_dependent": torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags,
    }
    return OperatorEntry(target, **facts | DECLARED.get(name.rpartition(".")[0], {}) | DECLARED.get(name, {}))
