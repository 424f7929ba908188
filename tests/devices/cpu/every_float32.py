"""Holds the inline functions to their stated errors on every float32, or with an argument n, on every nth."""

import sys

import torch
from devices.cpu.test_maths import INLINE_ULPS, float32_ulps

CHUNK = 2**18


def worst_error(name, step):
    starts = range(-(2**31), 2**31, CHUNK * step)
    chunks = (torch.arange(start, min(start + CHUNK * step, 2**31), step) for start in starts)
    return max(float32_ulps(name, [chunk.int().view(torch.float32)]) for chunk in chunks)


if __name__ == "__main__":
    failed = False
    for name, bound in INLINE_ULPS.items():
        error = worst_error(name, int(sys.argv[1]) if len(sys.argv) > 1 else 1)
        print(f"{name:6} {error:.3f} ULP (stated: {bound})", flush=True)
        failed |= error > bound
    sys.exit(failed)
