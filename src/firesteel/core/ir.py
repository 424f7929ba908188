"""The kernels that devices generate code from: small, immutable, hashable and free of PyTorch objects.

A kernel means this loop nest:

    for i in outer:                  # any number of loops, outermost first; none means one iteration
        for block in blocks:
            if block.inner:
                for r in inner:      # one pass over the row
                    block.body
            else:
                block.body

A pointwise kernel has one outer block. Softmax has three passes, with outer blocks between them. A column sum has
unit strides along an *outer* loop; a full reduction has no outer loops. Loops come ordered and merged for locality;
vectorising, tiling and threading are left to the code generator. Any symbolic extent may be 0.

Instructions are numbered through the whole kernel, and `args` holds such numbers. A value of an outer block is visible
from there on. A value of an inner block is visible in that block alone, except that of a `reduce`, which is visible
only after its block. Iterations are independent, except along the `ordered` loops. Within one outer iteration memory
operations keep their order: a later pass may load what an earlier one stored. Two buffers of a kernel may be the same
memory only if each iteration loads an element before it stores that same element. When there are few outer iterations
and the row is long, a kernel has one inner block, so that a generator can split the row among threads.

Operations, with `dtype` the type of the result:

    const             attr: a bool, an int, or a float as `float.hex()` text (see `constant`)
    scalar            attr: position among the kernel's scalar arguments
    index             attr: an `Affine`; its int64 value
    load              attr: an `Access`; 0 where the mask is false, and then memory is not touched
    store             args: (value,); attr: an `Access`; no result
    accumulate        as store, but adds to what is there
    check             args: (ok,); attr: an error code. If `ok` is false the kernel goes on, safely, and in the end
                      reports that code, or the code of any other failed check
    reduce            args: (value,); attr: a key of `COMBINERS`. Long float sums must be as accurate as a pairwise or
                      blocked sum; max and min propagate NaN, and on bool are or and and
    scan              as reduce, but its value is the result so far, in each iteration of the one inner loop. Float sums
                      and products are carried in float64. Only kernels for the host have it
    cast              as `Tensor.to`, bit for bit; a narrow float is cast only to or from float32
    bitcast           between types of one width
    where             args: (condition, if true, if false)
    eq ne lt le       bool result; with a NaN only `ne` is true
    add sub mul neg abs   integers wrap; `abs` and `neg` of a float touch only the sign bit
    max min           propagate NaN
    div               floats: IEEE division. Integers: truncating; lowering keeps the divisor from 0 and from overflow
    rem               integers only, the remainder of `div`
    and or xor not    bool and integers
    shl shr           the count is within the width; `shr` is arithmetic for signed types
    fma               a * b + c, rounded once where the hardware can
    sqrt floor ceil trunc round    floats; `round` is to even
    and the functions of `MATH`, on float32 and float64, as far as the device lists them

An `erf` or `exp` with the attribute `ABSOLUTE` is about to be added to 1, so only its error beside that sum counts.

The operands of an operation have one type. Narrow floats meet only load, store, cast and bitcast; bool is one byte
in memory, and meets no arithmetic. No operation may be reassociated, contracted or assumed finite.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from firesteel.core.layout import Layout

INTEGERS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
FLOATS = ("float32", "float64")
NARROW_FLOATS = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
ITEM_SIZES = {
    **dict.fromkeys(("bool", "uint8", "int8", *NARROW_FLOATS[2:]), 1),
    **dict.fromkeys(("uint16", "int16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("uint32", "int32", "float32"), 4),
    **dict.fromkeys(("uint64", "int64", "float64"), 8),
}

COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
"""The operation that each kind of reduction repeats."""
MATH = frozenset(
    "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc lgamma "
    "pow atan2 hypot fmod".split()
)

ABSOLUTE = "absolute"

INDEX_ERROR, BOUNDS_ERROR, ZERO_DIVISION, ASSERTION = 1, 2, 3, 4
ERRORS: dict[int, tuple[type[Exception], str]] = {
    INDEX_ERROR: (IndexError, "index out of range"),
    BOUNDS_ERROR: (RuntimeError, "index out of bounds"),
    ZERO_DIVISION: (RuntimeError, "ZeroDivisionError"),
    ASSERTION: (RuntimeError, "an assertion on a tensor's values failed"),
}
"""By code. On the host, a code beyond `ASSERTION` is an assertion with a message of its own. Elsewhere
such a check holds the message itself.
"""

LOAD_GROUP = 32
"""A routine's load may divide its last counter by a multiple of this, as for a scale that a group of weights shares."""


class Scalar(NamedTuple):
    """A size, stride or offset known only at run time: the int64 scalar argument at `position`."""

    position: int


KernelSize = int | Scalar


class Affine(NamedTuple):
    """`offset + sum(strides[k] * counter[k])`, with one stride for each outer loop, then one for each inner loop."""

    strides: tuple[KernelSize, ...]
    offset: KernelSize = 0


class Access(NamedTuple):
    """Element `index + shift` of the buffer argument at position `buffer`.

    `shift` numbers an int64 value, which carries all that is not affine: divisions, remainders, and indices loaded
    from memory (already checked). `mask` numbers a bool value.
    """

    buffer: int
    index: Affine  # type: ignore[assignment]
    shift: int | None = None
    mask: int | None = None


class Instruction(NamedTuple):
    """For a store `dtype` is that of the value stored; for a check it is bool."""

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    attr: Any = None

    @property
    def inputs(self) -> tuple[int, ...]:
        """Every value read, those of the `Access` included."""
        if isinstance(self.attr, Access):
            return self.args + tuple(value for value in (self.attr.shift, self.attr.mask) if value is not None)
        return self.args


class Block(NamedTuple):
    inner: bool
    body: tuple[Instruction, ...]


@dataclass(frozen=True)
class Kernel:
    """`buffers` and `scalars` are the types of the arguments; a scalar is an int64 or a float64.

    `ordered` lists the outer loops along which two iterations may write one element, as in a scatter. They run in
    order on one thread, or else `accumulate` is atomic.
    """

    outer: tuple[KernelSize, ...]
    inner: tuple[KernelSize, ...]
    buffers: tuple[str, ...]
    scalars: tuple[str, ...]
    blocks: tuple[Block, ...]
    ordered: tuple[int, ...] = ()

    @cached_property
    def instructions(self) -> tuple[Instruction, ...]:
        return tuple(instruction for block in self.blocks for instruction in block.body)

    @cached_property
    def text(self) -> str:
        """A readable form, the same in every process, and equal only for equal kernels."""
        arguments = [f"b{k}: {dtype}[]" for k, dtype in enumerate(self.buffers)]
        arguments += [f"s{k}: {dtype}" for k, dtype in enumerate(self.scalars)]
        lines = [f"kernel({', '.join(arguments)}):", f"  {_loops_text(self.outer, 0)}"]
        if self.ordered:
            lines[-1] += "  # in order: " + ", ".join(f"i{k}" for k in self.ordered)
        number = 0
        for block in self.blocks:
            if block.inner:
                lines.append(f"    {_loops_text(self.inner, len(self.outer))}")
            for instruction in block.body:
                lines.append(" " * (6 if block.inner else 4) + _instruction_text(number, instruction))
                number += 1
        return "\n".join(lines)


KernelLayout = Layout[KernelSize, str]
"""A strided tensor, `offset` elements into its buffer argument."""


@dataclass(frozen=True)
class Routine:
    """A step for which a device has code of its own, such as a matrix product.

    The buffer arguments are the operands, the results, and then the buffers of `store` and of each of `loads`. Those
    kernels' scalars are the first of the routine's.

    `store` is to run on each block of the first result once that is written, and may overwrite it. Its two loops are
    over that result's rows and columns: the columns are its innermost dimension, and the rows all the others.

    `loads` pairs the positions of operands that have no memory with kernels whose last value is their element. The
    loops are the operand's dimensions, with the one of unit stride moved to the end.
    """

    name: str
    options: tuple[Any, ...]
    operands: tuple[KernelLayout, ...]
    results: tuple[KernelLayout, ...]
    scalars: tuple[str, ...] = ()
    store: Kernel | None = None
    loads: tuple[tuple[int, Kernel], ...] = ()

    @property
    def buffer_count(self) -> int:
        kernels = filter(None, [self.store, *dict(self.loads).values()])
        return len(self.operands) + len(self.results) + sum(len(kernel.buffers) for kernel in kernels)

    @cached_property
    def text(self) -> str:
        head = f"{self.name}{self.options!r}{self.scalars!r}"
        layouts = [f"  {'in' if k < len(self.operands) else 'out'} {_layout_text(layout)}"
                   for k, layout in enumerate(self.operands + self.results)]  # fmt: skip
        loads = [f"load {position}: {kernel.text}" for position, kernel in self.loads]
        return "\n".join([head, *layouts, *loads, *([f"store: {self.store.text}"] if self.store else [])])


def constant(instruction: Instruction) -> bool | int | float:
    """The value of a `const`. Floats are kept as text so that 0.0 and -0.0 differ, and NaN equals itself."""
    value = instruction.attr
    return float.fromhex(value) if isinstance(value, str) else value


def size_text(size: KernelSize) -> str:
    return f"s{size.position}" if isinstance(size, Scalar) else str(size)


def _layout_text(layout: KernelLayout) -> str:
    sizes, strides = (", ".join(map(size_text, sizes)) for sizes in (layout.sizes, layout.strides))
    return f"{layout.dtype}[{sizes}] strides [{strides}] offset {size_text(layout.offset)}"


def _loops_text(extents: tuple[KernelSize, ...], first: int) -> str:
    loops = ", ".join(f"i{first + k} < {size_text(extent)}" for k, extent in enumerate(extents))
    return f"for {loops}:" if loops else "once:"


def _affine_text(index: Affine) -> str:
    terms = [f"i{k}" if step == 1 else f"{size_text(step)}*i{k}" for k, step in enumerate(index.strides) if step != 0]
    if index.offset != 0 or not terms:
        terms.append(size_text(index.offset))
    return " + ".join(terms)


def _instruction_text(number: int, instruction: Instruction) -> str:
    op, dtype, args, attr = instruction
    parts = [f"v{arg}" for arg in args]
    if isinstance(attr, Access):
        shift = "" if attr.shift is None else f" + v{attr.shift}"
        mask = "" if attr.mask is None else f" if v{attr.mask}"
        parts.insert(0, f"b{attr.buffer}[{_affine_text(attr.index)}{shift}]{mask}")
    elif isinstance(attr, Affine):
        parts.append(_affine_text(attr))
    elif op == "const":
        parts.append(repr(constant(instruction)))
    elif attr is not None:
        parts.append(f"s{attr}" if op == "scalar" else repr(attr) if op == "check" else str(attr))
    call = f"{op}({', '.join(parts)})"
    return call if op in ("store", "accumulate", "check") else f"v{number}: {dtype} = {call}"
