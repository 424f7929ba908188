"""A stand-in for an H100 on CPU tensors: kernels run in Triton's interpreter, and float8 products obey CUDA's rules.

The interpreter differs from a GPU in known ways, and each is mended here, so that no comparison needs a wider
tolerance: it rounds casts to float8 and bfloat16 wrongly, rounds twice in `fma`, gives a comparison the type of
its operands, multiplies bfloat16 matrices as integers, and has neither libdevice nor assembly.
"""

import contextlib
import functools
import types
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from devices.cuda import rules
from devices.cuda.rules import as_gpu
from triton.runtime import interpreter

from firesteel.core import ir
from firesteel.core.code import GpuTarget
from firesteel.devices.cuda import building, casts
from firesteel.devices.cuda.backend import CudaDevice
from firesteel.torch_private import float8 as private_float8

H100 = GpuTarget(90, 132)
_TORCH_TYPES = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
    tl.bfloat16: torch.bfloat16,
    tl.float16: torch.float16,
    tl.float32: torch.float32,
}


class DeviceAssertion(IndexError, RuntimeError):
    """Of both types, since eager raises either on a CPU."""


def convert_as_a_gpu(values, source, goal, rounding):
    """To nearest even, and saturating for float8, as `cvt.rn.satfinite` does."""
    numbers = torch.from_numpy(np.array(values)).view(_TORCH_TYPES[source]).float()
    dtype = _TORCH_TYPES[goal]
    if dtype.itemsize == 1:
        numbers = numbers.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return numbers.to(dtype).view(getattr(torch, f"uint{goal.primitive_bitwidth}")).numpy()


def _tensor(data, dtype):
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _reduce(self, operands):
    """A tree of whole-array steps, where the interpreter would call the function once an element."""
    (values,), axis = operands, self.axis or 0
    if self.axis is None:
        values = _tensor(values.handle.data.flatten(), values.dtype)
    while values.handle.data.shape[axis] > 1:
        values = self.combine_fn(*(_tensor(half, values.dtype) for half in np.split(values.handle.data, 2, axis)))
    return [tl.tensor(values.handle, values.dtype) if self.axis is None else values]


def _dot(self, left, right, total, *_):
    a, b = (convert_as_a_gpu(each.data, each.dtype.scalar, tl.float32, None).view(np.float32) for each in (left, right))
    return interpreter.TensorHandle(a @ b + total.data, tl.float32)


def _fma(self, *operands):
    a, b, c = (operand.data.astype(np.longdouble) for operand in operands)
    return interpreter.TensorHandle((a * b + c).astype(operands[2].data.dtype), operands[2].dtype.scalar)


def _binary(self, left, right, operation, original=interpreter.InterpreterBuilder.binary_op):
    result = original(self, left, right, operation)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _assembly(code, constraints, operands, *_):
    (x,) = operands
    meanings = {
        casts.ROUND_TO_BFLOAT16: lambda: x.to(tl.bfloat16).to(tl.float32),
        casts.WIDEN_BFLOAT16: lambda: (x.to(tl.int32) << 16).to(tl.float32, bitcast=True),
        casts.SATURATE_TO_FLOAT8.format("e4m3"): lambda: x.to(tl.float8e4nv).to(tl.uint8, bitcast=True),
        casts.SATURATE_TO_FLOAT8.format("e5m2"): lambda: x.to(tl.float8e5).to(tl.uint8, bitcast=True),
    }
    return meanings[code]()


def _assert(condition, message):
    if not condition.handle.data.all():
        raise DeviceAssertion(message)


def _library_function(name):
    function = getattr(torch, {"rint": "round"}.get(name, name))

    def call(*operands):
        result = function(*(torch.from_numpy(np.array(operand.handle.data)) for operand in operands)).numpy()
        if any(operand.type.is_block() for operand in operands):
            return _tensor(result, operands[0].dtype)
        return tl.tensor(interpreter.TensorHandle(result, operands[0].dtype), operands[0].dtype)

    return call


_LIBDEVICE = types.SimpleNamespace(**{name: _library_function(name) for name in (*ir.MATH, "rint", "trunc")})


def _argument(value, kind):
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def _interpret(kernel, source, programs, arguments):
    builder = interpreter.interpreter_builder
    scope = interpreter._patch_lang(kernel)
    scope.set_attr(interpreter, "_convert_float", convert_as_a_gpu)
    scope.set_attr(interpreter.ReduceOps, "apply_impl", _reduce)
    scope.set_attr(interpreter.InterpreterBuilder, "create_fma", _fma)
    scope.set_attr(interpreter.InterpreterBuilder, "create_dot", _dot)
    scope.set_attr(interpreter.InterpreterBuilder, "binary_op", _binary)
    scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
    scope.set_attr(tl, "device_assert", _assert)
    scope.set_attr(tl, "inline_asm_elementwise", _assembly)
    scope.set_attr(tl, "range", functools.partial(_range, "i64" if "tl.cast(tl." in source.text else "i32"))
    scope.set_attr(builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False))
    try:
        for place in source.aligned:
            assert arguments[place] % 16 == 0, f"argument {place} was promised to be a multiple of 16"
        values = [_argument(value, kind) for value, kind in zip(arguments, source.signature, strict=True)]
        builder.set_grid_dim(programs, 1, 1)
        with np.errstate(all="ignore"):
            for program in range(programs):
                builder.set_grid_idx(program, 0, 0)
                kernel(*values)
    finally:
        scope.restore()


def _range(kind, *limits):
    return (_argument(step, kind) for step in range(*limits))


class Simulator:
    """Collects every source in `sources`. With `run` false it launches nothing, so that any size is cheap."""

    device = torch.device("cpu")
    name = "simulated"

    def __init__(self, target=H100, run=True):
        self.target, self.run = target, run
        self.sources, self.launches, self.products = {}, 0, []

    def load(self, sources):
        return [self.sources.setdefault(source, functools.partial(self._launch, source)) for source in sources]

    def build(self):
        return building.build(self.sources)

    def _launch(self, source, programs, arguments):
        self.launches += 1
        if self.run:
            scope = {"tl": tl, "libdevice": _LIBDEVICE, "triton": types.SimpleNamespace(jit=lambda function: function)}
            exec(source.text, scope)
            _interpret(scope[source.name], source, programs, arguments)

    def scaled_mm(self, a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
        gpu = f"sm_{self.target.capability}", "13.0"
        broken = rules.broken_rules(gpu, a, b, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum)
        assert not broken, f"CUDA would refuse a product of {list(a.shape)} and {list(b.shape)}: {broken}"
        self.products.append((a.shape[0], *b.shape))
        if not self.run:
            return torch.empty(a.shape[0], b.shape[1], dtype=out_dtype)
        result = rules.multiplied(a, b, scale_a, scale_b)
        return (result if bias is None else result + bias).to(out_dtype)

    @contextlib.contextmanager
    def installed(self):
        """Within this, CPU tensors compile as CUDA tensors would."""
        with (
            mock.patch("firesteel.devices.cpu.device", lambda _: CudaDevice(self)),
            mock.patch.object(private_float8, "scaled_mm", self.scaled_mm),
            as_gpu(f"sm_{self.target.capability}", "13.0", only_compiled=True),
        ):
            yield self
