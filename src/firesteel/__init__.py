"""A just-in-time compiler for PyTorch programs, with float8 training built in.

The public API is what `__all__` names. Every other module is internal, and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from firesteel import float8
    from firesteel.api.functions import compile, reset
    from firesteel.api.patching import patch_torch
    from firesteel.api.reports import explain, stats
    from firesteel.core.breaks import GraphBreakError
    from firesteel.core.markers import disable, graph_break, mark_dynamic
    from firesteel.exporting import export
    from firesteel.packaging import load, package
    from firesteel.reporting import report

__version__ = "0.1.0"
__all__ = [
    "GraphBreakError",
    "compile",
    "disable",
    "explain",
    "export",
    "float8",
    "graph_break",
    "load",
    "mark_dynamic",
    "package",
    "patch_torch",
    "report",
    "reset",
    "stats",
]

# Names load on first use, so that the interpreter imports without torch and float8 without the compiler.
_HOMES = {
    "GraphBreakError": "core.breaks",
    "export": "exporting",
    "load": "packaging",
    "package": "packaging",
    "report": "reporting",
    "compile": "api.functions",
    "reset": "api.functions",
    "patch_torch": "api.patching",
    "disable": "core.markers",
    "graph_break": "core.markers",
    "mark_dynamic": "core.markers",
    "explain": "api.reports",
    "stats": "api.reports",
}


def __getattr__(name: str) -> Any:
    if name == "float8":
        return importlib.import_module("firesteel.float8")
    if name not in _HOMES:
        raise AttributeError(f"module 'firesteel' has no attribute {name!r}")
    from firesteel.core.collection import import_uncollected

    # Compiled code is guarded on the names that it reads here, so the markers are bound before any is compiled.
    for loaded in (name, "disable", "graph_break", "mark_dynamic"):
        globals()[loaded] = getattr(import_uncollected(f"firesteel.{_HOMES[loaded]}"), loaded)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
