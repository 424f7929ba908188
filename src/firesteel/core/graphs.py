"""What a back end is given, and what it gives back.

A back end takes a `torch.fx.GraphModule` in *functional form*:

- Every node has `meta["val"]`: a fake tensor with eager's sizes, strides and dtype, a number (symbolic or not), or a
  tuple or list of these. `meta["source"]`, where present, is the user's (file, line).
- Placeholders are plain tensors, ints and floats. A symbolic size is a placeholder too, or is read by
  `aten.sym_size.int` or `aten.sym_stride.int`. A caller passes tensors with exactly the placeholder's sizes and
  strides, at any storage offset. Inputs may overlap, unless one of them is written.
- Calls are `torch.ops` overloads that mutate nothing (views are allowed), `operator.getitem`, Python arithmetic on
  numbers (`operator`, `math`, `torch.sym_*`), and `higher_order.cond` and `while_loop`, whose subgraphs are `get_attr`
  nodes in the same form. Other `get_attr` nodes are constant tensors. A Scalar argument may be a number node.
- Nodes that assert (`aten._assert_scalar`, `aten._assert_async`, any operator that returns nothing) or draw random
  numbers are never dropped, merged or reordered among themselves.
- The one mutation is `aten.copy_(placeholder, value)`, at the end. Every other node sees the input's old contents, and
  no input is written until everything that can raise has run. The caller bumps version counters.
- The output is a flat tuple of tensors, numbers and None. A tensor output has the strides of its `meta["val"]`. It
  shares memory with an input or another output exactly where the graph's views say so, and is otherwise the caller's
  alone, for as long as the caller keeps it or a view of it.
- `module.meta["private_outputs"]`, where present, holds the positions of outputs that only our own backward will see.

The result is called with grad mode and autocast off, possibly from several threads at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx


class OperatorUse(NamedTuple):
    """An operator's name, such as "aten.sin.default", and the user's file and line that called for it."""

    name: str
    source: tuple[str, int] | None = None


@dataclass(frozen=True)
class KernelInfo:
    """What reports say about one launch of generated code. `lines` are the user's, each a file and a number."""

    name: str
    operators: tuple[str, ...]
    code: Callable[[], str]
    lines: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, name: str, uses: Sequence[OperatorUse], code: Callable[[], str]) -> "KernelInfo":
        lines = dict.fromkeys(use.source for use in uses if use.source)
        return cls(name, tuple(dict.fromkeys(use.name for use in uses)), code, tuple(lines))


@dataclass(frozen=True)
class CompiledGraph:
    """`run(*inputs)` returns the graph's outputs; `library_ops` are names such as "aten.sort.default".

    `consume(inputs)`, if there is one, is `run(*inputs)` that empties the list and frees each input after its last use.
    """

    run: Callable[..., Sequence[Any]]
    kernels: tuple[KernelInfo, ...] = ()
    library_ops: frozenset[str] = frozenset()
    consume: Callable[[list[Any]], Sequence[Any]] | None = None


Backend = Callable[[fx.GraphModule], CompiledGraph]
