"""The arguments of `compile`, checked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from firesteel.api import backends
from firesteel.core.graphs import Backend

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
OPTIONS = ("recompile_limit", "check_bounds", "fused_random")


@dataclass(frozen=True)
class Options:
    fullgraph: bool
    dynamic: bool | None
    backend_name: str | Callable[..., Any]
    mode: str
    recompile_limit: int
    check_bounds: bool
    fused_random: bool = False  # The default also serves pickles that lack the field.

    @classmethod
    def checked(
        cls, fullgraph: bool, dynamic: bool | None, backend: Any, mode: str | None, options: Mapping[str, Any] | None
    ) -> Options:
        if not callable(backend) and backend not in backends.NAMES:
            raise ValueError(f"unknown backend {backend!r}: use one of {_listed(backends.NAMES)}, or a callable")
        if mode is not None and mode not in MODES:
            raise ValueError(f"unknown mode {mode!r}: use one of {_listed(MODES)}")
        if dynamic is not None and type(dynamic) is not bool:
            raise TypeError(f"dynamic is {dynamic!r}: use None, True or False")
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"options is {options!r}: use a dict with keys among {_listed(OPTIONS)}")
        for name in options or ():
            if name not in OPTIONS:
                raise ValueError(f"unknown option {name!r}: the options are {_listed(OPTIONS)}")
        limit = (options or {}).get("recompile_limit", 8)
        if type(limit) is not int or limit < 1:
            raise ValueError(f"recompile_limit is {limit!r}: use an int of at least 1")
        switches = {name: bool((options or {}).get(name)) for name in ("check_bounds", "fused_random")}
        return cls(bool(fullgraph), dynamic, backend, mode or "default", limit, **switches)

    @property
    def optimise(self) -> bool:
        return self.backend_name not in ("eager", "debug")

    def backend(self) -> Backend:
        return backends.resolve(self.backend_name, self.mode, self.check_bounds, self.fused_random)


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(map(repr, names))
