"""What `torch._scaled_mm` demands on CUDA. The CPU operator demands almost none of it."""

from collections.abc import Iterator

import torch
from torch import Tensor

ALIGNMENT = 16
BLOCK = 128
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_HALVES = (torch.bfloat16, torch.float16)


def broken_rules(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> list[str]:
    """Why a GPU of compute capability 9.0 would refuse this call; empty if it would not."""
    (rows, depth), columns = a.shape, b.shape[1]
    rules = {
        "the operands must be e4m3fn or e5m2": {a.dtype, b.dtype} <= {_E4M3, _E5M2},
        "the operands must not both be e5m2": _E4M3 in (a.dtype, b.dtype),
        "a must be row-major": a.stride(1) == 1 and (a.stride(0) >= depth or rows == 1),
        "b must be column-major": b.stride(0) == 1 and b.stride(1) >= depth,
        "the contracted size must be a multiple of 16": depth % ALIGNMENT == 0,
        "b's number of columns must be a multiple of 16": columns % ALIGNMENT == 0,
        "each row of a and column of b must start at a multiple of 16 bytes": not any(
            number % ALIGNMENT
            for number in (a.storage_offset(), b.storage_offset(), a.stride(0) * (rows > 1), b.stride(1))
        ),
        "the scales must be float32": scale_a.dtype == scale_b.dtype == torch.float32,
        "the result must be float32, bfloat16 or float16": out_dtype in (torch.float32, *_HALVES),
        "a bias needs a 16-bit result of its own dtype": bias is None
        or (bias.dtype == out_dtype and out_dtype in _HALVES),
        "a bias needs one value for each column": bias is None or bias.numel() == columns,
    }
    rules.update(_scale_rules(a, b, scale_a, scale_b, use_fast_accum))
    return [rule for rule, holds in rules.items() if not holds]


def _scale_rules(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, fast: bool) -> Iterator[tuple[str, bool]]:
    (rows, depth), columns = a.shape, b.shape[1]
    runs = -(-depth // BLOCK)
    if scale_a.numel() == scale_b.numel() == 1:
        return
    if (scale_a.shape, scale_b.shape) == ((rows, 1), (1, columns)):
        yield "rowwise scales must be contiguous", scale_a.is_contiguous() and scale_b.is_contiguous()
        yield "rowwise scales need b in e4m3fn", b.dtype == _E4M3
    elif scale_a.shape == (rows, runs) and scale_b.shape in ((runs, columns), (runs, -(-columns // BLOCK))):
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
