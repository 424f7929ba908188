"""The shapes of register tiles and cache blocks."""

import functools
from dataclasses import dataclass
from pathlib import Path

from firesteel.cpu.products.native import WORD
from firesteel.cpu.targets import Target

_ASSUMED_CACHE = 512 << 10


@dataclass(frozen=True)
class Tiling:
    """Operands are packed as 32-bit words: float32 values, or with `pairs` two bfloat16 that follow in depth.

    A target without a bfloat16 dot product emulates one, which is of use only for testing the layout.
    """

    target: Target
    pairs: bool = False

    @property
    def lanes(self) -> int:
        return self.target.lanes

    @property
    def rows(self) -> int:
        """Arm multiplies by a lane of a register, so there each row takes a register that x86 does not need."""
        return 5 if self.target.is_arm else 6

    @property
    def vectors(self) -> int:
        return self.target.registers // 8

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def per_word(self) -> int:
        return 2 if self.pairs else 1

    @property
    def chunk(self) -> int:
        """The rows that are packed, multiplied and stored in one go: whole tiles and whole vectors."""
        return self.rows * 16

    @property
    def depth(self) -> int:
        """The most words of depth in a block."""
        return 512 if second_level_cache() >= 1 << 20 else 384

    @property
    def block_words(self) -> int:
        """The size of a packed block of the right operand, which stays in the second-level cache."""
        return min(second_level_cache() // 2, 1 << 20) // WORD


@functools.cache
def second_level_cache() -> int:
    """Bytes, for one core."""
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        try:
            if (folder / "level").read_text().strip() == "2":
                size = (folder / "size").read_text().strip()
                return max(int(size[:-1]) << {"K": 10, "M": 20}[size[-1]], 256 << 10)
        except (OSError, ValueError, LookupError):
            continue
    return _ASSUMED_CACHE
