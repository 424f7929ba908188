"""The arguments of `compile`, checked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from firesteel.api import backends
from firesteel.core.graphs import Backend

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_SWITCHES = ("check_bounds", "fused_random", "freeze", "grow_in_place", "reuse_blocks")
OPTIONS = ("recompile_limit", *_SWITCHES)


@dataclass(frozen=True)
class Options:
    fullgraph: bool
    dynamic: bool | None
    backend_name: str | Callable[..., Any]
    mode: str
    recompile_limit: int
    check_bounds: bool
    fused_random: bool = False  # The default also serves pickles that lack the field.
    name: str | None = None
    freeze: bool = False
    grow_in_place: bool = False
    reuse_blocks: bool = False

    @classmethod
    def checked(
        cls,
        fullgraph: bool = False,
        dynamic: bool | None = None,
        backend: Any = None,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
        recompile_limit: int | None = None,
    ) -> Options:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name is {name!r}: use a string")
        if mode is not None and mode not in MODES:
            raise ValueError(f"unknown mode {mode!r}: use one of {_listed(MODES)}")
        if dynamic is not None and type(dynamic) is not bool:
            raise TypeError(f"dynamic is {dynamic!r}: use None, True or False")
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"options is {options!r}: use a dict with keys among {_listed(OPTIONS)}")
        for option in options or ():
            if option not in OPTIONS:
                raise ValueError(f"unknown option {option!r}: the options are {_listed(OPTIONS)}")
        limit = (options or {}).get("recompile_limit", 8) if recompile_limit is None else recompile_limit
        if type(limit) is not int or limit < 1:
            raise ValueError(f"recompile_limit is {limit!r}: use an int of at least 1")
        switches = {name: bool((options or {}).get(name)) for name in _SWITCHES}
        checked = cls(bool(fullgraph), dynamic, "native", mode or "default", limit, name=name, **switches)
        return checked.with_backend(backend)

    def with_backend(self, backend: str | Callable[..., Any] | None) -> Options:
        if backend is not None and not callable(backend) and backend not in backends.NAMES:
            raise ValueError(f"unknown backend {backend!r}: use one of {_listed(backends.NAMES)}, or a callable")
        if backend == "cudagraphs":
            return replace(self, backend_name="native", mode="reduce-overhead")
        if backend is None or backend in backends.NATIVE:
            backend = "eager" if self.mode == "lite" else "native"
        return replace(self, backend_name=backend)

    @property
    def optimise(self) -> bool:
        return self.backend_name not in ("eager", "debug")

    @property
    def gives_plain_code(self) -> bool:
        """Whether graphs are compiled to data, which can be stored."""
        return self.backend_name in backends.NATIVE and self.mode not in backends.REPLAYING_MODES

    def backend(self) -> Backend:
        return backends.resolve(self.backend_name, self.mode, self.check_bounds, self.fused_random)


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(map(repr, names))
