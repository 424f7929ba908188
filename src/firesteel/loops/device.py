"""What the scheduler asks of a device."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import fx

from firesteel.core.code import GpuRun, LibraryCall, NativeRun
from firesteel.core.ir import Kernel, Routine


class Prepack(NamedTuple):
    """The native routine that turns a frozen operand, once, into a flat buffer of this type and length."""

    name: str
    options: tuple[object, ...]
    dtype: str
    elements: int


class Operand(NamedTuple):
    """A tensor that a routine reads. Any strides may arrive, 0 included, unless it asks for a copy otherwise.

    `order` asks for a dense tensor with these dimensions from outermost to innermost; `unit` only for stride 1 along
    that dimension. With `load` and `unit`, it may come as one of `Routine.loads`, or as the narrower tensor that it is
    an exact cast of. With `prepack`, for a node that `is_frozen`, the routine gets that one's result in its place.
    """

    node: fx.Node
    order: tuple[int, ...] | None = None
    unit: int | None = None
    load: bool = False
    prepack: Prepack | None = None
    dtype: str | None = None  # with `order`: the type to convert it to


@dataclass(frozen=True)
class Match:
    """A node that a device has a routine for. `name` and `options` (plain data) come back in a `Routine`.

    The results are the tensors of the node's `meta["val"]`, in order, with Nones skipped. Each gets a dense layout in
    its entry of `orders`, or where there is none, the strides of `meta["val"]`. A native routine is launched like a
    kernel. Any other is called through `Device.function`, and allocates its own results.
    `library` says whether the operator is to be reported as left to PyTorch, and `store` whether the routine can run
    a `Routine.store`, for which its first result needs an order. With a `dtype`, it writes its results in that type,
    and they are converted afterwards.

    `band` is its role in a chain (`loops.chains`): a line of its result takes a "window" of its first operand's lines,
    or each "pixel" takes the same pixel, or it can only come "first".
    """

    name: str
    operands: tuple[Operand, ...]
    options: tuple[Hashable, ...] = ()
    orders: tuple[tuple[int, ...] | None, ...] = ()
    native: bool = True
    library: bool = False
    store: bool = False
    dtype: str | None = None
    band: Literal["window", "pixel", "first"] | None = None


CHAIN = "chain"
"""The name of a routine whose options are `ChainStage`s."""


class ChainStage(NamedTuple):
    """For each of the routine's buffers, its position among the chain's, or None for one that passes band by band."""

    routine: Routine
    buffers: tuple[int | None, ...]

    def __repr__(self) -> str:
        return f"\nwith buffers {self.buffers}: {self.routine.text}"


class Launch(NamedTuple):
    """One step of a `Run`. A buffer is (position among the run's tensors, bytes past that tensor's `data_ptr()`)."""

    name: str
    code: Kernel | Routine
    buffers: tuple[tuple[int, int], ...]
    scalars: tuple[int, ...]  # positions among the run's scalars


class Run(NamedTuple):
    """Launches that follow each other with no Python in between. A scalar is an "int64" or a "float64"."""

    device: str
    tensors: int
    scalars: tuple[str, ...]
    launches: tuple[Launch, ...]


class Device(Protocol):
    math: frozenset[str]
    """The functions of `ir.MATH` that it generates. Operators that need another run in PyTorch."""

    dtypes: frozenset[str]
    """The keys of `ir.ITEM_SIZES` that it handles."""

    host: bool
    """Whether this is the host's memory and threads. Then runs are long, temporaries lie at byte offsets in one uint8
    tensor, memory is pooled, and `ordered` loops are cheap. Otherwise a run is one launch, every byte offset is 0 and
    every tensor has its buffer's dtype."""

    def match(self, node: fx.Node) -> Match | None:
        """Asked first, for every call of an ATen operator whose results are on this device."""

    def generate(self, runs: Sequence[Run], check_bounds: bool = False) -> Sequence[NativeRun | GpuRun]:
        """The code for all the runs of one graph. Once loaded, each takes `(*tensors, *scalars)`, from any thread.

        It stops after the first launch with a failed check and returns that code of `ir.ERRORS`, or else 0.
        """

    def function(self, routine: Routine) -> LibraryCall:
        """For a match that is not native. The call's results are copied if their strides are not the routine's."""

    def source(self, code: Kernel | Routine) -> str:
        """The generated code, for people to read."""


DeviceFinder = Callable[[torch.device], Device | None]
