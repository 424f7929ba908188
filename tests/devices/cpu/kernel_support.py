"""Writes kernels by hand, with PyTorch's result beside each."""

import itertools

import torch

from firesteel.core import ir
from firesteel.devices.cpu.backend import CpuDevice
from firesteel.loops.device import Launch, Run
from firesteel.runtime.driver import load_run


def dtype_name(tensor):
    return str(tensor.dtype).removeprefix("torch.")


class Writer:
    """A tensor is passed with one dimension for each loop, or for each outer loop; size 1 broadcasts.

    In a symbolic kernel, every extent and every stride but 0 and 1 is a scalar argument.
    """

    def __init__(self, outer, inner=(), symbolic=False, ordered=()):
        self.symbolic, self.ordered = symbolic, ordered
        self.tensors, self.scalars, self.body, self.in_pass = [], [], [], False
        self.outer, self.inner = (tuple(map(self.size, extents)) for extents in (outer, inner))

    def size(self, number):
        if not self.symbolic:
            return number
        self.scalars.append(number)
        return ir.Scalar(len(self.scalars) - 1)

    def op(self, op, *args, dtype=None, attr=None):
        self.body.append((self.in_pass, ir.Instruction(op, dtype or self.body[args[-1]][1].dtype, args, attr)))
        return len(self.body) - 1

    def const(self, value, dtype):
        return self.op("const", dtype=dtype, attr=value.hex() if isinstance(value, float) else value)

    def affine(self, strides, offset=0):
        strides = [stride if stride in (0, 1) else self.size(stride) for stride in strides]
        return ir.Affine((*strides, *[0] * (len(self.outer + self.inner) - len(strides))), offset)

    def index(self, *strides):
        return self.op("index", dtype="int64", attr=self.affine(strides))

    def access(self, tensor, strides=None, offset=0, shift=None, mask=None):
        if not any(tensor is each for each in self.tensors):
            self.tensors.append(tensor)
        position = next(k for k, each in enumerate(self.tensors) if each is tensor)
        if strides is None:
            strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride())]
        return ir.Access(position, self.affine(strides, offset), shift, mask)

    def load(self, tensor, **where):
        return self.op("load", dtype=dtype_name(tensor), attr=self.access(tensor, **where))

    def store(self, tensor, value, op="store", **where):
        self.op(op, value, attr=self.access(tensor, **where))
        return tensor

    def kernel(self):
        groups = itertools.groupby(self.body, key=lambda pair: pair[0])
        blocks = tuple(ir.Block(bool(inner), tuple(each for _, each in group)) for inner, group in groups)
        buffers = tuple(map(dtype_name, self.tensors))
        return ir.Kernel(self.outer, self.inner, buffers, ("int64",) * len(self.scalars), blocks, self.ordered)

    def run(self, target, check_bounds=False):
        kernel = self.kernel()
        buffers = tuple((position, 0) for position in range(len(self.tensors)))
        launch = Launch("test", kernel, buffers, tuple(range(len(self.scalars))))
        run = Run("cpu", len(self.tensors), kernel.scalars, (launch,))
        return load_run(*CpuDevice(target, load_run).generate([run], check_bounds))(*self.tensors, *self.scalars)


def sample(*shape, dtype=torch.float32):
    """Small integers, so that sums are exact in any order."""
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def blank(*shape, dtype=torch.float32):
    return torch.full(shape, 99).to(dtype)


def broadcast(symbolic, shape=(3, 5, 37)):
    x, row, column = sample(*shape), sample(1, 1, shape[2]), sample(*shape[:2], 1)
    k = Writer(shape, symbolic=symbolic)
    result = k.op("sub", k.op("mul", k.load(x), k.load(row)), k.load(column))
    return k, [(k.store(blank(*shape), result), x * row - column)]


def strided(symbolic):
    x, out = sample(7, 63, dtype=torch.float64)[:, ::3], blank(7, 42, dtype=torch.float64)
    k = Writer((7, 21), symbolic=symbolic)
    expected = out.clone()
    expected[:, ::2] = x.sqrt().nan_to_num(-1)
    root = k.op("sqrt", k.load(x))
    k.store(out[:, ::2], k.op("where", k.op("eq", root, root, dtype="bool"), root, k.const(-1.0, "float64")))
    return k, [(out, expected)]


def transposed(symbolic):
    x, y = sample(2, 131, 70).transpose(1, 2), sample(2, 70, 131)
    k = Writer((2, 70, 131), symbolic=symbolic)
    total = k.op("add", k.load(x), k.load(y))
    small = k.op("cast", total, dtype="float8_e4m3fn")
    flipped = k.store(blank(2, 131, 70, dtype=torch.float8_e4m3fn).transpose(1, 2), small)
    return k, [(k.store(blank(2, 70, 131), total), x + y), (flipped, (x + y).to(torch.float8_e4m3fn))]


def softmax(symbolic, shape=(5, 203), columns=False):
    x = sample(*reversed(shape)).t() if columns else sample(*shape)
    out = torch.empty_like(x)
    k = Writer(shape[:1], shape[1:], symbolic)
    k.in_pass = 1
    peak = k.op("reduce", k.load(x), attr="max")
    k.in_pass = 2
    grown = k.op("exp", k.op("sub", k.load(x), peak))
    k.store(out, grown)
    total = k.op("reduce", grown, attr="sum")
    k.in_pass = 3
    k.store(out, k.op("div", k.load(out), total))
    return k, [(out, x.softmax(1))]


def reduction(symbolic, x, outer):
    """A scaled sum, a minimum and a copy, with work before and after the pass."""
    shape, dims = x.shape, tuple(range(outer, x.dim()))
    scale, copy = sample(*shape[:outer], dtype=x.dtype), torch.empty_like(x)
    k = Writer(shape[:outer], shape[outer:], symbolic)
    factor = k.load(scale)
    k.in_pass = True
    value = k.load(x)
    k.store(copy, value)
    total, least = k.op("reduce", k.op("mul", value, factor), attr="sum"), k.op("reduce", value, attr="min")
    k.in_pass = False
    results = [
        (k.store(torch.empty_like(scale), k.op("add", total, factor)), x.sum(dims, dtype=x.dtype) * scale + scale)
    ]
    least = k.store(torch.empty_like(scale), least)
    return k, [*results, (copy, x), *([(least, x.amin(dims))] if x.numel() else [])]


def padded(symbolic, dtype):
    x = sample(4, 29, dtype=dtype)
    k = Writer((6, 45), symbolic=symbolic)
    column, row = k.index(0, 1), k.index(1, 0)
    inside = [
        k.op("le", k.const(3, "int64"), column, dtype="bool"),
        k.op("lt", column, k.const(32, "int64"), dtype="bool"),
    ]
    mask = k.op("and", k.op("and", *inside), k.op("lt", row, k.const(4, "int64"), dtype="bool"))
    value = k.load(x, offset=-3, mask=mask)
    copy = k.store(blank(4, 29, dtype=dtype), value, offset=-3, mask=mask)
    return k, [(k.store(blank(6, 45, dtype=dtype), value), torch.nn.functional.pad(x, (3, 13, 0, 2))), (copy, x)]


def gathered(symbolic):
    table, picks = sample(17, dtype=torch.int16), sample(53, dtype=torch.int64).abs() + 1
    k = Writer((53,), symbolic=symbolic)
    pick = k.load(picks)
    k.op("check", k.op("lt", k.const(0, "int64"), pick, dtype="bool"), attr=ir.INDEX_ERROR)
    return k, [(k.store(blank(53, dtype=torch.int16), k.load(table, strides=[0], shift=pick)), table[picks])]


def scattered(symbolic):
    rows, picks, out = sample(300, 515), sample(300, dtype=torch.int64).abs(), torch.zeros(9, 515)
    k = Writer((300, 515), symbolic=symbolic, ordered=(0,))
    shift = k.op("mul", k.load(picks), k.const(515, "int64"))
    k.store(out, k.load(rows), op="accumulate", strides=[0, 1], shift=shift)
    return k, [(out, torch.zeros(9, 515).index_add(0, picks, rows))]


CASES = {
    "broadcast": broadcast,
    "broadcast_threaded": lambda symbolic: broadcast(symbolic, (3, 7, 4099)),
    "broadcast_short_rows": lambda symbolic: broadcast(symbolic, (40, 9, 3)),
    "broadcast_empty": lambda symbolic: broadcast(symbolic, (2, 0, 5)),
    "strided": strided,
    "transposed": transposed,
    "softmax": softmax,
    "softmax_columns": lambda symbolic: softmax(symbolic, (19, 70), columns=True),
    "rows": lambda symbolic: reduction(symbolic, sample(70, 1031), 1),
    "columns": lambda symbolic: reduction(symbolic, sample(1031, 2, 45).permute(1, 2, 0), 2),
    "everything": lambda symbolic: reduction(symbolic, sample(100_003), 0),
    "channels": lambda symbolic: reduction(symbolic, sample(50, 3, 1100, dtype=torch.float64).transpose(0, 1), 1),
    "integer_rows": lambda symbolic: reduction(symbolic, sample(3, 77, dtype=torch.int8), 1),
    "empty_rows": lambda symbolic: reduction(symbolic, sample(3, 0), 1),
    "padded": lambda symbolic: padded(symbolic, torch.float32),
    "padded_bytes": lambda symbolic: padded(symbolic, torch.bool),
    "gathered": gathered,
    "scattered": scattered,
}


def assert_results(results):
    for actual, expected in results:
        torch.testing.assert_close(actual, expected)
