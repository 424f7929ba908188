"""Which float8 products each GPU has in PyTorch 2.11 and later.

The facts are those of `aten/src/ATen/native/cuda/ScaledBlas.cpp` and `torch/testing/_internal/common_cuda.py`. Where
versions of PyTorch differ, a row holds what all of them accept.
"""

import functools
import warnings
from typing import NamedTuple

import torch

from firesteel.torch_private.float8 import observed

_OCP = (torch.float8_e4m3fn, torch.float8_e5m2)
_FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_BFLOAT16 = (torch.bfloat16,)


class Float8Unit(NamedTuple):
    formats: tuple[torch.dtype, torch.dtype] = _OCP  # its e4m3 and its e5m2
    rowwise_results: tuple[torch.dtype, ...] = ()  # of a product with a scale for each row
    rowwise_is_cutlass: bool = False  # That kernel is slow unless it may accumulate at reduced precision.
    has_mx: bool = False  # e8m0 scales for blocks of 32
    has_grouped: bool = False  # rowwise products of all experts in one call


# The start of an architecture's name, the oldest CUDA or ROCm for the row, and its unit. The first fit counts.
_UNITS = (
    ("sm_89", (0, 0), Float8Unit(_OCP, _BFLOAT16, rowwise_is_cutlass=True)),
    ("sm_9", (12, 9), Float8Unit(_OCP, (torch.bfloat16, torch.float16, torch.float32), has_grouped=True)),
    ("sm_9", (0, 0), Float8Unit(_OCP, _BFLOAT16, rowwise_is_cutlass=True, has_grouped=True)),
    ("sm_10", (12, 8), Float8Unit(_OCP, _BFLOAT16, rowwise_is_cutlass=True, has_mx=True)),
    ("sm_12", (12, 8), Float8Unit(_OCP, _BFLOAT16, rowwise_is_cutlass=True, has_mx=True)),
    ("sm_1", (0, 0), Float8Unit()),  # A newer GPU has tensorwise products at least.
    ("gfx942", (0, 0), Float8Unit(_FNUZ, _BFLOAT16)),
    ("gfx950", (6, 5), Float8Unit(_OCP, _BFLOAT16)),
    ("gfx120", (6, 5), Float8Unit()),
)


def unit_of(device: torch.device) -> Float8Unit | None:
    """None for a device whose float8 products are emulated."""
    row = row_of(device) if device.type == "cuda" else None
    return None if row is None else _UNITS[row][2]


def row_of(device: torch.device) -> int | None:
    return observed(_ask, device)


def _ask(device: torch.device) -> int | None:
    return _find_row(*_describe(device))


@functools.cache
def _describe(device: torch.device) -> tuple[str, str]:
    """The architecture, and the version of CUDA or ROCm."""
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.partition(":")[0], torch.version.hip
    return f"sm_{properties.major}{properties.minor}", torch.version.cuda or "0.0"


@functools.cache
def _find_row(architecture: str, toolkit: str) -> int | None:
    version = tuple(map(int, toolkit.split(".")[:2]))
    for row, (start, oldest, _) in enumerate(_UNITS):
        if architecture.startswith(start) and version >= oldest:
            return row
    warnings.warn(f"PyTorch has no float8 products on this GPU ({architecture}): they are emulated", stacklevel=2)
    return None
