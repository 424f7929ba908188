"""The shapes of register tiles and cache blocks."""

import functools
from dataclasses import dataclass
from pathlib import Path

from firesteel.core import faults
from firesteel.devices.cpu.gemm.native import ELEMENT, LINE
from firesteel.devices.cpu.targets import Target

_ASSUMED_CACHE = 512 << 10


@dataclass(frozen=True)
class Tiling:
    """Operands are packed as 32-bit elements: float32 values, or with `pairs` two bfloat16 that follow in depth.

    A target without a bfloat16 dot product emulates one, which is of use only for testing the layout.
    """

    target: Target
    pairs: bool
    rows: int
    vectors: int
    by_lane: bool  # whether the left operand is loaded a vector at a time, which takes a register for each row

    @property
    def lanes(self) -> int:
        return self.target.lanes

    @property
    def fits_registers(self) -> bool:
        """False for a target that is wider than its instructions, as in tests."""
        features = self.target.features
        return self.target.vector_bits <= (512 if "avx512f" in features else 256 if "avx" in features else 128)

    @property
    def whole_lines(self) -> bool:
        """Whether a vector fills a cache line."""
        return self.lanes * ELEMENT == LINE

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def pack_factor(self) -> int:
        """How many of an operand's values make one packed element."""
        return 2 if self.pairs else 1

    @property
    def chunk(self) -> int:
        """The rows that are packed, multiplied and stored in one go: whole tiles and whole vectors."""
        return self.rows * 16

    @property
    def depth(self) -> int:
        """The usual depth of a block, in packed elements."""
        return 768 if self.whole_lines else 512

    @property
    def block_elements(self) -> int:
        """The size of a packed block of the right operand, which stays in the second-level cache."""
        return min(second_level_cache() * (4 if self.whole_lines else 3) // 8, 1 << 20) // ELEMENT


def tiling_for(target: Target, pairs: bool = False) -> Tiling:
    """As many sums as the registers hold: 6x16 on AVX2, 6x64 on AVX-512 and 5x16 on Arm."""
    return Tiling(target, pairs, 5 if target.is_arm else 6, target.registers // 8, by_lane=target.is_arm)


@functools.cache
def second_level_cache() -> int:
    """Bytes, for one core."""
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        try:
            if (folder / "level").read_text().strip() == "2":
                size = (folder / "size").read_text().strip()
                return max(int(size[:-1]) << {"K": 10, "M": 20}[size[-1]], 256 << 10)
        except (OSError, ValueError, LookupError) as error:
            faults.reraise_interruption(error)
    return _ASSUMED_CACHE
