"""The report's page. It has no script, and loads nothing."""

from __future__ import annotations

import collections
import importlib.resources
import linecache
import os
from collections.abc import Iterator
from typing import Any

import torch

from firesteel.core.breaks import REMEDIES
from firesteel.core.graphs import CompiledGraph
from firesteel.reporting.event_log import Compilation, EventLog, Timing
from firesteel.reporting.float8_layers import ROLES
from firesteel.reporting.html import Markup, folded, table, tag
from firesteel.reporting.listing import listing, source_of, type_of

_STAGES = ("capture", "autodiff", "passes", "code generation")
_STEADY = "Keep that value the same between calls. A size or a number becomes an input after its first change."


def render(log: EventLog) -> str:
    style = importlib.resources.files(__package__).joinpath("page.css").read_text()
    counts = [
        _count(len(log.compilations), "compilation"),
        _count(len(log.breaks), "graph break"),
        _count(len(log.recompilations), "recompilation"),
    ]
    body = tag(
        "body",
        tag("h1", "firesteel report"),
        tag("p", f"{', '.join(counts)} in {log.ended - log.began:.1f} s", class_="soft"),
        _section("Timeline", _timeline(log)),
        _section("Graph breaks and recompilations", list(_findings(log)) or tag("p", "There were none.")),
        _section("Not stored on disk", _not_stored(log)) if log.not_stored else None,
        _section("Float8 layers", _float8(log)) if log.float8.layers else None,
        _section("Segments", [_segment(log, *numbered) for numbered in enumerate(log.compilations, 1)]),
    )
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>firesteel report</title>'
    return "<!doctype html>" + tag("html", tag("head", Markup(head), tag("style", Markup(style))), body, lang="en")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _short(text: str) -> str:
    """With paths relative to the current folder."""
    return text.replace(f" {os.getcwd()}{os.sep}", " ")


def _section(title: str, content: Any) -> Markup:
    return tag("section", tag("h2", title), content or tag("p", "Nothing was compiled."))


def _own_spans(stages: list[tuple[str, float, float]]) -> Iterator[tuple[str, float, float]]:
    """The stretches of time in which each stage was the innermost one running."""
    edges = sorted(edge for index, (_, start, end) in enumerate(stages) for edge in ((start, index), (end, index)))
    running: list[int] = []
    for (moment, index), (following, _) in zip(edges, edges[1:]):
        running = [other for other in running if other != index] if index in running else [*running, index]
        if running:
            yield stages[running[-1]][0], moment, following


def _timeline(log: EventLog) -> list[Markup]:
    spans = list(_own_spans(log.stages))
    if not spans:
        return []
    first, length = spans[0][1], spans[-1][2] - spans[0][1]
    lanes = []
    for stage in _STAGES:
        own = [(start - first, end - start) for name, start, end in spans if name == stage]
        bars = [
            tag("span", style=f"left:{at / length:.2%};width:{took / length:.2%}", title=f"{took:.3f} s at {at:.2f} s")
            for at, took in own
        ]
        label = tag("label", stage, " ", tag("small", f"{sum(took for _, took in own):.2f} s", class_="soft"))
        lanes.append(tag("div", label, tag("div", bars, class_="track"), class_="lane"))
    return [*lanes, tag("p", f"{length:.2f} s from the first compilation to the end of the last.", class_="soft")]


def _findings(log: EventLog) -> Iterator[Markup]:
    for found in log.breaks:
        record = found.record
        stack = "\n".join(f"{file}:{line} in {name}" for file, line, name in found.stack)
        more = folded(f"Stack [{record.id}]", tag("pre", stack))
        yield _finding("Graph break", record.file, record.line, record.reason, REMEDIES[record.id], more)
    for event, times in collections.Counter(log.recompilations).items():
        cause = event.cause + f" ({times} times)" * (times > 1)
        yield _finding("Recompilation", event.file, event.line, cause, _STEADY, None)


def _not_stored(log: EventLog) -> list[Markup]:
    found = dict.fromkeys(log.not_stored)
    return [tag("p", _short(f"Each process traces {event.title} again, because {event.reason}.")) for event in found]


def _finding(kind: str, file: str, line: int, cause: str, remedy: str, more: Markup | None) -> Markup:
    nearby = [(number, linecache.getline(file, number)) for number in range(max(line - 1, 1), line + 2)]
    rows = [tag("mark" if number == line else "span", f"{number:4}  {text}") for number, text in nearby if text]
    return tag(
        "div",
        tag("p", tag("strong", f"{kind} at {os.path.basename(file)}:{line}", title=file), ": ", _short(cause)),
        tag("pre", rows) if rows else None,
        tag("p", remedy),
        more,
        class_=f"finding {kind.lower().replace(' ', '-')}",
    )


def _segment(log: EventLog, number: int, compilation: Compilation) -> Markup:
    segment = compilation.segment
    guards = "\n".join(map(str, segment.checks))
    parts = [
        tag("h3", f"{number}. {_short(compilation.title)}"),
        folded(_count(len(segment.checks), "guard"), tag("pre", guards)),
    ]
    if compilation.before_passes:
        parts.append(folded("The graph before the passes", tag("pre", compilation.before_passes)))
    for label, module, compiled in segment.graphs:
        if module is not None:
            parts.append(folded(f"The {label} graph after the passes", tag("pre", listing(module, label))))
            parts += _saved(module)
        if compiled.kernels or compiled.library_ops:
            parts.append(_kernels(log, label, compiled))
    return tag("article", parts)


def _saved(forward: Any) -> list[Markup]:
    outputs = forward.graph.output_node().args[0]
    nodes = [outputs[index] for index in forward.meta.get("private_outputs", ())]
    if not nodes:
        return []
    rows, total = [], 0
    for node in nodes:
        value = node.meta["val"]
        size = value.numel() * value.element_size()
        is_input = node.op == "placeholder"
        total += 0 if is_input or isinstance(size, torch.SymInt) else size
        rows.append((node.name, tag("code", type_of(value)), str(size), "an input" if is_input else source_of(node)))
    summary = f"Saved for backward: {_count(len(nodes), 'tensor')}, {total:,} bytes of fixed size beside the inputs"
    return [folded(summary, table(("value", "type", "bytes", "from"), rows))]


def _kernels(log: EventLog, label: str, compiled: CompiledGraph) -> Markup:
    rows, total = [], 0.0
    for kernel in compiled.kernels:
        timing = log.timings.get(id(kernel), Timing())
        fastest = timing.fastest * 1e6 if timing.launches else 0.0
        total += fastest
        code = folded(kernel.name, tag("pre", kernel.code()))
        rows.append((code, ", ".join(kernel.operators), timing.launches, f"{fastest:,.1f}" if timing.launches else ""))
    library = tag("p", f"Left to PyTorch: {', '.join(sorted(compiled.library_ops))}") if compiled.library_ops else None
    summary = f"{_count(len(rows), f'{label} kernel')}, {total:,.1f} µs a call"
    return folded(summary, table(("kernel", "operators", "launches", "fastest µs"), rows), library)


def _float8(log: EventLog) -> list[Markup]:
    rows = []
    for layer in log.float8.layers.values():
        for role in ROLES:
            history, clipped = layer.history(role), layer.clipped(role)
            span = f" {min(history):.3g} to {max(history):.3g}" if history else "none kept"
            share = "not sampled" if clipped is None else f"{clipped:.3%}"
            rows.append((layer.name if role == ROLES[0] else "", role, [_sparkline(history), span], share))
    method = "Clipping is counted on the second call and every sixteenth after it, which run uncompiled."
    return [table(("layer", "tensor", "amax history", "clipped"), rows), tag("p", method, class_="soft")]


def _sparkline(values: list[float]) -> Markup | None:
    if len(values) < 2:
        return None
    points = [
        f"{120 * i / (len(values) - 1):.1f},{17 - 16 * value / max(values):.1f}" for i, value in enumerate(values)
    ]
    exact = tag("title", ", ".join(f"{value:.4g}" for value in values))
    return tag("svg", exact, tag("polyline", points=" ".join(points)), width=120, height=18)
