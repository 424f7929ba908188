"""Markdown tables and the SVG chart."""

import os
import platform
import re
from html import escape
from pathlib import Path

import torch

COLOURS = ("#9aa0a6", "#d9480f", "#1c64b8")


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 1e-3 else f"{seconds * 1e3:.{1 if seconds < 0.1 else 0}f} ms"


def megabytes(size: float) -> str:
    return f"{size / 2**20:.0f} MiB"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{named[1] if named else platform.machine()} ({torch.backends.cpu.get_cpu_capability()}), "
        f"{torch.get_num_threads()} threads on {os.cpu_count()} CPUs, "
        f"torch {torch.__version__}, Python {platform.python_version()}"
    )


def chart(title: str, groups: dict[str, dict[str, float]]) -> str:
    """Horizontal bars of ratios: one group per key of `groups`, and in each a bar per series."""
    left, span, bar, top = 130, 480, 13, 56
    series = list(next(iter(groups.values())))
    longest = max(value for group in groups.values() for value in group.values())
    pitch = bar * (len(series) + 1)
    parts = [f'<text x="10" y="20" font-size="14" font-weight="bold">{escape(title)}</text>']
    for index, (name, colour) in enumerate(zip(series, COLOURS)):
        parts.append(f'<rect x="{left + 120 * index}" y="32" width="10" height="10" fill="{colour}"/>')
        parts.append(f'<text x="{left + 120 * index + 15}" y="41">{escape(name)}</text>')
    for row, (label, group) in enumerate(groups.items()):
        y = top + row * pitch
        parts.append(f'<text x="{left - 8}" y="{y + pitch // 2 - 2}" text-anchor="end">{escape(label)}</text>')
        for name, colour in zip(series, COLOURS):
            length = span * group[name] / longest
            parts.append(f'<rect x="{left}" y="{y}" width="{length:.1f}" height="{bar - 2}" fill="{colour}"/>')
            parts.append(f'<text x="{left + length + 4:.1f}" y="{y + bar - 3}">{group[name]:.2f}x</text>')
            y += bar
    size = f'width="{left + span + 60}" height="{top + pitch * len(groups)}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
