"""Ahead-of-time packages: an exported program as machine code and weights in one file."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def package(program: "ExportedProgram", path: str | os.PathLike[str], *, target: str | None = None) -> None:
    """Compiles an exported program for the CPU and writes it, with its weights, to the file `path`.

    By default the code uses everything that this processor has. For a package that runs on other machines, name a
    `target`: "sse2", "avx2", "avx512", "avx512_bf16", "neon" or "neon_bf16". The file appears whole or not at all.
    """
    from firesteel.packaging.building import build

    build(program, os.fspath(path), target)


def load(path: str | os.PathLike[str]) -> Callable[..., Any]:
    """The function in a package. It takes the arguments of the exported program, and computes no gradients.

    A package holds code, so load only those that you trust.
    """
    from firesteel.packaging.loading import Package

    return Package(os.fspath(path))
