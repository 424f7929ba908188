"""What `torch._scaled_mm` demands on each GPU, in torch 2.11 to 2.13. The CPU operator demands almost none of it."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
from torch import Tensor

from firesteel.float8 import autograd, experts, gpu_products, hardware, products

ALIGNMENT = 16
BLOCK = 128
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_HALVES = (torch.bfloat16, torch.float16)


@contextlib.contextmanager
def as_gpu(architecture, toolkit, only_compiled=False):
    """Within this, the float8 library takes CPU tensors to be on that GPU."""

    def unit_of(device):
        row = hardware.row_of(device) if torch.compiler.is_compiling() or not only_compiled else None
        return None if row is None else hardware._UNITS[row][2]

    hardware._find_row.cache_clear()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(hardware, "_describe", lambda _: (architecture, toolkit)))
        for module in (autograd, experts, gpu_products, products):
            stack.enter_context(mock.patch.object(module, "unit_of", unit_of))
        yield


def multiplied(a, b, scale_a, scale_b):
    """The product in float32, for each kind of scales."""
    if scale_a.dtype == torch.float8_e8m0fnu:
        scale_a, scale_b = _mx_scales(scale_a, *a.shape), _mx_scales(scale_b, *b.t().shape).t()
    elif scale_a.dim() == 2 and scale_a.shape[1] > 1:
        scale_b = scale_b.repeat_interleave(b.shape[1] // scale_b.shape[1], 1)
        scale_a, scale_b = scale_a.repeat_interleave(BLOCK, 1), scale_b.repeat_interleave(BLOCK, 0)
    return torch.mm(a.float() * scale_a, b.float() * scale_b)


def _mx_scales(tiled, rows, depth):
    """Each value's scale, from the place that cuBLAS's manual gives for it."""
    row, column = torch.arange(rows)[:, None], torch.arange(depth) // 32
    tile = row // 128 * -(-depth // 128) + column // 4
    return tiled.float()[512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + column % 4]


def broken_rules(
    gpu: tuple[str, str],
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> list[str]:
    """Why a GPU of this architecture and toolkit would refuse the call; empty if it would not."""
    (rows, depth), columns, (name, toolkit) = a.shape, b.shape[1], gpu
    capability = int(name[3:]) if name.startswith("sm_") else 0
    has_new_cublas = capability // 10 == 9 and tuple(map(int, toolkit.split("."))) >= (12, 9)
    e4m3, e5m2 = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz) if name == "gfx942" else (_E4M3, _E5M2)
    rules = {
        "the GPU must have a float8 unit": capability >= 89 or name[:6] in ("gfx942", "gfx950", "gfx120"),
        "the operands must be in the GPU's formats": {a.dtype, b.dtype} <= {e4m3, e5m2},
        "the operands must not both be e5m2": e4m3 in (a.dtype, b.dtype),
        "a must be row-major": a.stride(1) == 1 and (a.stride(0) >= depth or rows == 1),
        "b must be column-major": b.stride(0) == 1 and b.stride(1) >= depth,
        "the contracted size must be a multiple of 16": depth % ALIGNMENT == 0,
        "b's number of columns must be a multiple of 16": columns % ALIGNMENT == 0,
        "each row of a and column of b must start at a multiple of 16 bytes": not any(
            number % ALIGNMENT
            for number in (a.storage_offset(), b.storage_offset(), a.stride(0) * (rows > 1), b.stride(1))
        ),
        "the result must be float32, bfloat16 or float16": out_dtype in (torch.float32, *_HALVES),
        "a bias needs a 16-bit result of its own dtype": bias is None
        or (bias.dtype == out_dtype and out_dtype in _HALVES),
        "a bias needs one value for each column": bias is None or bias.numel() == columns,
    }
    if scale_a.dtype == scale_b.dtype == torch.float8_e8m0fnu:
        counts = [-(-lines // 128) * -(-depth // 128) * 512 for lines in (rows, columns)]
        rules["MX scales need Blackwell, and whole blocks"] = capability >= 100 and depth % 32 == 0
        rules["MX scales come in whole tiles"] = [scale_a.numel(), scale_b.numel()] == counts
    else:
        rules["the scales must be float32"] = scale_a.dtype == scale_b.dtype == torch.float32
        rules.update(_scale_rules(a, b, scale_a, scale_b, use_fast_accum, has_new_cublas, e4m3, out_dtype))
    return [rule for rule, holds in rules.items() if not holds]


def _scale_rules(a, b, scale_a, scale_b, fast, has_new_cublas, e4m3, out_dtype) -> Iterator[tuple[str, bool]]:
    (rows, depth), columns = a.shape, b.shape[1]
    runs = -(-depth // BLOCK)
    if scale_a.numel() == scale_b.numel() == 1:
        return
    if (scale_a.shape, scale_b.shape) == ((rows, 1), (1, columns)):
        yield "rowwise scales must be contiguous", scale_a.is_contiguous() and scale_b.is_contiguous()
        yield "rowwise scales need b in e4m3", b.dtype == e4m3
        yield (
            "only cuBLAS has rowwise products in other types than bfloat16",
            has_new_cublas or out_dtype == torch.bfloat16,
        )
    elif scale_a.shape == (rows, runs) and scale_b.shape in ((runs, columns), (runs, -(-columns // BLOCK))):
        yield "block scales need Hopper and CUDA 12.9", has_new_cublas
        yield "a's block scales must be column-major", scale_a.t().is_contiguous()
        if scale_b.shape[1] == columns:
            yield "b's block scales must be row-major", scale_b.is_contiguous()
        else:
            yield (
                "b's square block scales must be column-major, in fours",
                scale_b.t().is_contiguous() and runs % 4 == 0,
            )
        yield "block scales need a multiple of 4 rows and whole blocks", rows % 4 == 0 and depth % BLOCK == 0
        yield "block scales rule out fast accumulation", not fast
    else:
        yield "the scales must be two numbers, a column and a row, or one for each 128 contracted values", False
