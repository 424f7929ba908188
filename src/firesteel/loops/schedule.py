"""A finished schedule, as plain data: the steps in order, and the memory they use.

Every tensor is a Python variable, and whatever is known only at run time is the text of a Python expression. That text
may name earlier variables and the helpers of `runtime.support`.
"""

from typing import NamedTuple

from firesteel.core.graphs import OperatorUse
from firesteel.core.ir import Kernel, Routine


class Storage(NamedTuple):
    """A tensor that the runtime allocates before its first use. One that `escapes` may be returned to the user."""

    name: str
    dtype: str
    device: str
    sizes: str
    strides: str
    nbytes: int | str
    likely_bytes: int
    escapes: bool = False


class NativeStep(NamedTuple):
    """Each buffer argument starts `offsets` bytes into its tensor."""

    name: str
    device: str
    code: Kernel | Routine
    buffers: tuple[str, ...]
    offsets: tuple[int, ...]
    scalars: tuple[str, ...]
    operators: tuple[OperatorUse, ...]


class PythonStep(NamedTuple):
    """`tensors` are the variables that the lines read or assign."""

    lines: tuple[str, ...]
    tensors: tuple[str, ...] = ()


class Schedule(NamedTuple):
    """The last step returns the outputs. Lines may index `constants`, `functions` and `subgraphs`.

    `bound` pairs tensor variables with positions in `constants`, and `functions` routines with their devices.
    `prepare` takes the inputs at the positions `frozen`, and returns the last of `inputs`, which callers do not pass.
    """

    inputs: tuple[str, ...]
    input_bytes: tuple[int, ...]  # the likely bytes that dropping each would free
    storages: tuple[Storage, ...]
    steps: tuple[NativeStep | PythonStep, ...]
    constants: tuple[object, ...]
    bound: tuple[tuple[str, int], ...]
    functions: tuple[tuple[str, Routine], ...]
    subgraphs: tuple["Schedule", ...]
    library_ops: tuple[str, ...]
    messages: tuple[str, ...]  # of the error codes after `ir.ASSERTION`
    journalled: bool = False  # whether lines write to inputs through `journal`
    prepare: "Schedule | None" = None
    frozen: tuple[int, ...] = ()
