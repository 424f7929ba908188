"""The processors that code is generated for."""

import dataclasses
import functools
import os
from dataclasses import dataclass

from firesteel.core import system


@dataclass(frozen=True)
class Target:
    """An instruction set, as LLVM names it, and the vector width to use on it."""

    name: str
    triple: str
    cpu: str
    features: frozenset[str]
    vector_bits: int
    checked: bool = False  # whether GEMMs test each access to memory; see `bounds`
    absent: frozenset[str] = frozenset()  # features not to use, although `cpu` or other features may imply them

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def lanes(self) -> int:
        """How many float32 values fill a vector."""
        return self.vector_bits // 32

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 16 if self.is_x86 and "avx512f" not in self.features else 32

    @property
    def has_bfloat16_dot(self) -> bool:
        return bool({"avx512bf16", "bf16"} & self.features)

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or "f16c" in self.features

    @property
    def streams_stores(self) -> bool:
        """Whether large results are written faster past the caches. That has been measured on AMD's Zen alone."""
        return self.cpu.startswith("znver")

    def masks_memory(self, element_bits: int) -> bool:
        """Whether one instruction loads or stores chosen lanes of elements this wide."""
        return "avx512bw" in self.features or ("avx2" in self.features and element_bits >= 32)

    def with_lanes(self, lanes: int) -> "Target":
        """The same instructions at another width. LLVM splits wide vectors, so any width runs anywhere."""
        return dataclasses.replace(self, name=f"{self.name}x{lanes}", vector_bits=32 * lanes)


_SSE2 = frozenset({"sse", "sse2"})
_AVX2 = _SSE2 | {"sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2"}
_AVX512 = _AVX2 | {"avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd"}
_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

NAMED = {
    target.name: target
    for target in (
        Target("sse2", _X86, "x86-64", _SSE2, 128),
        Target("avx2", _X86, "x86-64", _AVX2, 256),
        Target("avx512", _X86, "x86-64", _AVX512, 512),
        Target("avx512_bf16", _X86, "x86-64", _AVX512 | {"avx512bf16"}, 512),
        Target("neon", _ARM, "generic", frozenset({"neon"}), 128),
        Target("neon_bf16", _ARM, "generic", frozenset({"neon", "bf16"}), 128),
    )
}


@functools.cache
def detected() -> Target:
    import llvmlite.binding as llvm

    try:
        known = llvm.get_host_cpu_features()
    except RuntimeError:
        known = {}
    features = frozenset(name for name, present in known.items() if present)
    target = Target("generic", llvm.get_process_triple(), llvm.get_host_cpu_name(), features, 128)
    if target.is_arm:
        # Fixed 128-bit vectors are all that is generated, so scalable ones are left off.
        features = frozenset(name for name in features if not name.startswith(("sve", "sme"))) | {"neon"}
        target = dataclasses.replace(target, cpu="generic", features=features | system.arm_features())
    elif target.is_x86:
        if not _AVX512 <= features:  # Its extensions are of no use if a part of it is hidden.
            features = frozenset(name for name in features if not name.startswith(("avx512", "avx10")))
        absent = frozenset(known) - features
        target = dataclasses.replace(target, cpu=target.cpu if known else "x86-64", features=features, absent=absent)
    if family := _covered_by(target):
        return dataclasses.replace(target, name=family[-1].name, vector_bits=family[-1].vector_bits)
    return target


def _covered_by(machine: Target) -> list[Target]:
    return [
        dataclasses.replace(target, triple=machine.triple)
        for target in NAMED.values()
        if (target.is_x86, target.is_arm) == (machine.is_x86, machine.is_arm) and target.features <= machine.features
    ]


def platform_of(triple: str) -> tuple[bool, bool, str]:
    """What must be equal for object code to load: the architecture and the kind of operating system."""
    return triple.startswith("x86_64"), triple.startswith(("aarch64", "arm64")), system.system_of(triple)


def for_this_system(name: str) -> Target:
    """A named target, for this operating system if it has this machine's architecture, and otherwise for Linux."""
    target, here = NAMED[name], detected()
    return dataclasses.replace(target, triple=here.triple) if target.is_arm == here.is_arm else target


def runnable() -> list[Target]:
    """Every named target that this machine can run, least capable first."""
    return _covered_by(detected())


@functools.cache
def host() -> Target:
    """This machine, held down to what `ATEN_CPU_CAPABILITY` allows PyTorch's own kernels."""
    limit = {"default": "sse2", "avx2": "avx2"}.get(os.environ.get("ATEN_CPU_CAPABILITY", ""))
    return next((target for target in runnable() if target.name == limit), detected())
