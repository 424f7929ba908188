"""`firesteel profile` on the user's own script or model: the time of each kernel, beside its source lines."""

import argparse
import contextlib
import linecache
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

import firesteel
from firesteel.cli.arguments import CommandError
from firesteel.cli.scripts import run_script
from firesteel.core import events
from firesteel.core.graphs import KernelInfo
from firesteel.core.guards import SourceLine
from firesteel.runtime.segment import Segment

_LINES_OF_A_KERNEL = 4


@dataclass
class _Row:
    seconds: float = 0.0
    launches: int = 0


@dataclass
class _Profile:
    """Kernels with one name and the same lines share a row, as those of a model's repeated blocks do."""

    rows: dict[tuple[str, tuple[SourceLine, ...]], _Row] = field(default_factory=dict)
    segments: list[Segment] = field(default_factory=list)

    def note(self, event: object) -> None:
        if isinstance(event, events.Launched):
            kernel: KernelInfo = event.kernel
            row = self.rows.setdefault((kernel.name, kernel.lines), _Row())
            row.seconds += event.seconds
            row.launches += 1
        elif isinstance(event, events.Compiled):
            self.segments.append(event.segment)

    def lines(self, top: int) -> Iterator[str]:
        ranked = sorted(self.rows.items(), key=lambda item: -item[1].seconds)
        total = sum(row.seconds for _, row in ranked)
        yield f"\n{1e3 * total:,.2f} ms in {sum(row.launches for _, row in ranked):,} launches of generated kernels\n"
        yield f"{'ms':>10}{'share':>8}{'launches':>10}{'us each':>10}  kernel"
        for (name, sources), row in ranked[:top]:
            share, each = row.seconds / (total or 1), 1e6 * row.seconds / row.launches
            yield f"{1e3 * row.seconds:10,.2f}{share:8.1%}{row.launches:10,}{each:10,.1f}  {name}"
            for file, line in sources[:_LINES_OF_A_KERNEL]:
                yield f"{'':42}{os.path.basename(file)}:{line}  {linecache.getline(file, line).strip()[:100]}"
            if len(sources) > _LINES_OF_A_KERNEL:
                yield f"{'':42}and {len(sources) - _LINES_OF_A_KERNEL} more"
        if rest := ranked[top:]:
            yield f"{1e3 * sum(row.seconds for _, row in rest):10,.2f}{'':30}{len(rest)} more, which --top shows"
        library = {name for segment in self.segments for _, _, graph in segment.graphs for name in graph.library_ops}
        if library:
            yield f"\nLeft to PyTorch, and not timed: {', '.join(sorted(library))}"


def profile_script(script: str, function: str, arguments: argparse.Namespace) -> None:
    """Runs the script, or else the model that its `function` makes."""
    with _profiled(arguments.top), firesteel.patch_torch():
        if not function:
            run_script(script, arguments.args)
            return
        make = run_script(script, arguments.args, "profiled").get(function)
        made = make() if callable(make) and not isinstance(make, torch.nn.Module) else None
        if not (isinstance(made, tuple) and len(made) == 2 and callable(made[0])):
            raise CommandError(f"{script} needs a function {function}() that returns a model and its inputs")
        _call(firesteel.compile(made[0]), made[1], arguments.steps)


def _call(model: Callable[..., object], inputs: object, steps: int) -> None:
    with torch.no_grad():
        for _ in range(steps):
            model(**inputs) if isinstance(inputs, dict) else model(*inputs if type(inputs) is tuple else [inputs])


@contextlib.contextmanager
def _profiled(top: int) -> Iterator[None]:
    """The table is also shown if the script exits, fails or is interrupted."""
    profile = _Profile()
    events.listeners.append(profile.note)
    try:
        yield
    finally:
        events.listeners.remove(profile.note)
        if profile.rows:
            print(*profile.lines(top), sep="\n")
    if not profile.rows:
        raise CommandError("no kernel ran: compile something in the script, or give FILE:FUNCTION")
