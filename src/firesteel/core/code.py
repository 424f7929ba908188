"""The generated code of one graph, as plain data: devices make it, `artifact` stores it and `runtime` loads it.

Nothing here holds an address or anything else of the process that made it.

On the CPU, every kernel is a function `i32 routine(ptr slots, ptr table)`. The 8-byte slots hold its arguments
(addresses, int64 or float64), the table holds the constants of its launch, and it returns zero or an error code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from firesteel.core import graphs, ir

OUT_OF_MEMORY = -1
"""The error code of a routine that could not allocate its working memory. It is raised as `MemoryError`."""

OUT_OF_BOUNDS = -2
"""The error code of an access outside its buffer, when those are checked."""

BOUNDS_FAILED, BOUNDS_LAUNCHER, BOUNDS_COUNT, BOUNDS_SINK, BOUNDS_EXTENTS, BOUNDS_LENGTH = 0, 1, 2, 8, 40, 128
"""Positions in `firesteel_bounds`, the table of int64 that tells a checked routine which addresses it may touch."""

SMALLEST_KEPT = 1 << 16
"""Below this many bytes the C allocator reuses memory well enough, so a buffer comes from none of our pools."""

SMALLEST_DRAWN = 1024
"""PyTorch draws a dropout mask of fewer elements sooner than its generator's state is copied out and back."""

SCALE_BLOCK = 128
"""The length of the blocks whose scales cuBLAS can apply."""


@dataclass(eq=False)
class ObjectFile:
    """Machine code, and the C symbols that it imports. While a device is at work, `code` may still be empty."""

    code: bytes
    imports: tuple[str, ...]

    def routine(self, name: str) -> "EntryPoint":
        return EntryPoint(self, name)

    def __repr__(self) -> str:
        return f"<{len(self.code)} bytes of object code>"


@dataclass(frozen=True)
class EntryPoint:
    file: ObjectFile
    name: str


@dataclass(frozen=True)
class NativeLaunch:
    """An argument `(n, offset)` is the run's nth value plus `offset`, which for a tensor is in bytes.

    An entry point in `table` stands for its address.
    """

    routine: EntryPoint
    args: Sequence[tuple[int, int]] = ()
    table: Sequence[int | EntryPoint] = field(default=(), repr=False)


class NativeRun(NamedTuple):
    """CPU launches that follow each other with no Python in between. Keeping the GIL suits only microseconds of work.

    If bounds are checked, `checks` has for each launch the positions of its tensors, and a description for the error.
    The run's values are then followed by the first and the end address of each tensor.
    """

    launches: Sequence[NativeLaunch]
    release_gil: bool = True
    checks: Sequence[tuple[Sequence[int], str]] = ()

    def split(self) -> list["NativeRun"]:
        """A run for each launch, with the same values."""
        return [NativeRun([each], self.release_gil, self.checks[n : n + 1]) for n, each in enumerate(self.launches)]


RunLoader = Callable[[NativeRun], Callable[..., int]]


class GpuRun(NamedTuple):
    """One kernel or routine, whose arguments are at `places` among the run's values: so many `tensors`, then `scalars`.

    It stays loop IR, because its Triton source depends on the sizes and the alignment of each call.
    """

    device: str
    kernel: ir.Kernel | ir.Routine
    places: tuple[int, ...]
    tensors: int
    scalars: int


class GpuTarget(NamedTuple):
    """A GPU: its compute capability (90 for 9.0), and how many multiprocessors it has."""

    capability: int
    processors: int


class TritonSource(NamedTuple):
    """All that a cubin depends on. `aligned` lists the arguments that are multiples of 16."""

    name: str
    text: str
    signature: tuple[str, ...]
    aligned: tuple[int, ...]
    warps: int
    capability: int


class Cubin(NamedTuple):
    code: bytes
    shared_bytes: int


GpuFunction = Callable[[int, Sequence[float]], None]
"""A loaded cubin. It takes the number of programs, and the arguments: addresses, then scalars."""


class LibraryCall(NamedTuple):
    """A step that allocates its own results: the function of `runtime.library` with this name, and its options."""

    name: str
    options: tuple[object, ...]
    routine: EntryPoint | None = None  # if there is one, it follows the options


@dataclass(frozen=True)
class GraphCode:
    """`source` is Python that defines `run`. It calls the helpers of `runtime.support`, and indexes the other fields.

    `kernels` has an entry for each launch of `runs`, in order; or none, if their names were not stored.
    `prepare` takes the inputs at the positions `frozen`. What it returns is kept, and follows the inputs in each call.
    """

    source: str
    runs: Sequence[NativeRun | GpuRun]
    functions: Sequence[LibraryCall]
    constants: Sequence[object]
    bound: Sequence[tuple[str, int]]  # variables of the source, and their positions in `constants`
    messages: Sequence[str]  # of the error codes after `ir.ASSERTION`
    subgraphs: Sequence["GraphCode"]
    kernels: Sequence[graphs.KernelInfo]
    library_ops: Sequence[str]
    prepare: "GraphCode | None" = None
    frozen: Sequence[int] = ()

    def __str__(self) -> str:
        runs = [f"# runs[{number}] = {run}" for number, run in enumerate(self.runs)]
        functions = [f"# functions[{number}] = {call}" for number, call in enumerate(self.functions)]
        subgraphs = [f"# subgraphs[{number}]:\n{graph}" for number, graph in enumerate(self.subgraphs)]
        prepare = [f"# prepare:\n{self.prepare}"] if self.prepare else []
        return "\n".join([self.source, *runs, *functions, *subgraphs, *prepare])
