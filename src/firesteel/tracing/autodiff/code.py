"""Small generated functions."""

import itertools
import linecache
import string
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from firesteel.torch_private import autograd
from firesteel.tracing.autodiff import support
from firesteel.tracing.recording.names import Names

_serial = itertools.count()


def listed(parts: Iterable[str]) -> str:
    """The inside of a tuple display, for any number of parts."""
    return "".join(f"{part}, " for part in parts).rstrip()


def call_graph(names: Names, graph: str, arguments: Sequence[str]) -> list[str]:
    """Lines that leave the results of `graph` in `r`."""
    return [
        f"if {names.of(torch.is_grad_enabled)}() or {names.of(autograd.any_autocast)}():",
        f"    r = {names.of(support.quietly)}({graph}, {', '.join(arguments)})",
        "else:",
        f"    r = {graph}({', '.join(arguments)})",
    ]


def define(
    name: str,
    parameters: Sequence[str],
    templates: Sequence[str],
    variables: Mapping[str, str],
    names: Names,
    **extra: Any,
) -> Callable[..., Any]:
    """A function whose lines are `templates`, with `variables` put for the names in braces."""
    body = "".join(f"    {line.format_map(variables)}\n" for line in templates)
    text = f"def {name}({', '.join(parameters)}):\n{body}"
    file = f"<firesteel {name} {next(_serial)}>"
    scope = {**names.namespace, **extra}
    exec(compile(text, file, "exec"), scope)
    function = scope.pop(name)
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    weakref.finalize(function, linecache.cache.pop, file, None)
    return function


def mentions_only(template: str, variables: Mapping[str, str]) -> bool:
    return all(name is None or name in variables for _, name, _, _ in string.Formatter().parse(template))
