"""The float8 layers that compiled code uses, and how much they clip.

Counting clipped values inside the graphs would change the kernels that the report is about. So the second call of a
compiled function, and every sixteenth after it, runs uncompiled under `float8.diagnose`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from firesteel.capture.replay import RealInterpreter
from firesteel.core.starts import Entry, Start
from firesteel.runtime.segment import Segment

ROLES = ("input", "weight", "grad_output")
_SAMPLE_EVERY = 16


@dataclass
class Layer:
    name: str
    module: nn.Module
    samples: list[dict[str, Any]] = field(default_factory=list)

    def history(self, role: str) -> list[float]:
        """The recorded amaxes, oldest first. Only delayed scaling has any."""
        buffer = dict(self.module.named_buffers(recurse=False)).get(f"fp8_amax_history_{role}")
        return [] if buffer is None else [amax for amax in reversed(buffer.tolist()) if amax]

    def clipped(self, role: str) -> float | None:
        shares = [sample[role].clipped for sample in self.samples if role in sample]
        return sum(shares) / len(shares) if shares else None


@dataclass
class _Calls:
    count: int
    latest: dict[str, object]


class Float8Layers:
    def __init__(self) -> None:
        self.layers: dict[int, Layer] = {}
        self._calls: dict[int, _Calls] = {}
        self._wrapped: list[tuple[Segment, Callable[..., object]]] = []

    def discover(self, origins: Iterable[Any]) -> None:
        float8 = sys.modules.get("firesteel.float8")
        for origin in origins:
            if float8 and issubclass(type(origin.value), float8.Float8Module):
                name = origin.path.removeprefix("self.")
                self.layers.setdefault(id(origin.value), Layer(name, origin.value))

    def sample_calls(self, start: Start, segment: Segment) -> None:
        if not isinstance(start, Entry):
            return
        run, function = segment.run, start.function
        calls = self._calls.setdefault(id(function), _Calls(1, start.kwargs))

        def sampled(args: tuple[object, ...], kwargs: dict[str, object]) -> object:
            is_new = kwargs is not calls.latest  # one call may try several segments
            calls.count, calls.latest = calls.count + is_new, kwargs
            if not (self.layers and is_new and calls.count % _SAMPLE_EVERY == 2):
                return run(args, kwargs)
            from firesteel import float8

            layers = list(self.layers.values())
            with float8.diagnose(nn.ModuleList(layer.module for layer in layers)) as diagnosis:
                for index, layer in enumerate(layers):
                    layer.samples.append(diagnosis.layers[str(index)])
                return RealInterpreter().replay(Entry(function, args, kwargs))[0]

        segment.run = sampled
        self._wrapped.append((segment, run))

    def close(self) -> None:
        for segment, run in self._wrapped:
            segment.run = run
