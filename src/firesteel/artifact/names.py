"""Names by which another process can find an object: a module, and a path of attributes from there.

A name only says where to look. Whether what is found there will do is for `anatomy` to say.
"""

import functools
import importlib
import os
import sys
import types
from collections.abc import Sequence

from firesteel.core.breaks import OWN_FOLDER
from firesteel.core.class_guards import module_of
from firesteel.torch_private import registrations

NOT_FOUND = object()
_NAMESPACE = "__dict__"
_BACKWARD_OF = "the backward of"  # in place of a module, before the name of a custom operator
_OWN = __name__.partition(".")[0]
# Where objects that do not know their own names are looked for, before firesteel's own modules.
_SEARCHED = (
    "builtins",
    "types",
    "_collections_abc",
    "sys",
    "operator",
    "_thread",
    "weakref",
    "contextvars",
    "torch",
    "torch._C",
)
_LOW_FIRST = ("core", "torch_private", "runtime", "interpreter")


def find(name: Sequence[str], may_import: bool = False) -> object:
    """Runs no `__getattr__`. With `may_import`, a module of Python's, PyTorch's or our own is imported if need be."""
    module, *path = name
    if module == _BACKWARD_OF:
        return registrations.backward_like_that_of(*path)
    found: object = sys.modules.get(module, NOT_FOUND)
    if found is NOT_FOUND and may_import and module.partition(".")[0] in {_OWN, "torch", *sys.stdlib_module_names}:
        found = importlib.import_module(module)
    for part in path:
        if not issubclass(type(found), types.ModuleType | type):
            return NOT_FOUND
        found = vars(found) if part == _NAMESPACE else vars(found).get(part, NOT_FOUND)
        if type(found) is staticmethod or type(found) is classmethod:
            found = found.__func__
    return found


def holder_of(code: types.CodeType) -> object | None:
    """The function of our own that has this code, or has it among its constants."""
    if not code.co_filename.startswith(OWN_FOLDER):
        return None
    module = os.path.splitext(code.co_filename.removeprefix(OWN_FOLDER))[0].replace(os.sep, ".")
    found = find([f"{_OWN}.{module}", *code.co_qualname.partition(".<")[0].split(".")])
    return found if type(found) is types.FunctionType else None


class Namer:
    """Finds names, in the modules that were loaded when it first had to search."""

    def name(self, value: object, search: bool) -> list[str] | None:
        """With `search`, also for an object that does not say where it lives."""
        if type(value) is types.FunctionType and (owner := registrations.owner_of_backward(value)):
            return [_BACKWARD_OF, owner]
        for name in _own_names(value):
            if find(name) is value:
                return name
        module, entries = self._globals.get(id(value), ("", {})) if search else ("", {})
        return next(([module, name] for name, held in reversed(entries.items()) if held is value), None)

    @functools.cached_property
    def _globals(self) -> dict[int, tuple[str, dict[str, object]]]:
        """For the id of each global, its module and a copy of that module's namespace."""
        own = sorted((name for name in [*sys.modules] if name.startswith(f"{_OWN}.")), key=_height)
        found: dict[int, tuple[str, dict[str, object]]] = {}
        for module in reversed([*_SEARCHED, *own]):
            entries = dict(getattr(sys.modules.get(module), _NAMESPACE, {}))
            found.update(dict.fromkeys(map(id, entries.values()), (module, entries)))
        return found


def _height(module: str) -> tuple[int, str]:
    """A name in a low package spares the loading process the import of a high one."""
    package = module.split(".")[1]
    return _LOW_FIRST.index(package) if package in _LOW_FIRST else len(_LOW_FIRST), module


def _own_names(value: object) -> list[list[str]]:
    names: list[tuple[object, object]] = []
    if type(value) is types.FunctionType:
        names = [(dict.get(value.__globals__, "__name__"), value.__code__.co_qualname)]
        names.append((value.__module__, value.__qualname__))
    elif type(value) is types.BuiltinFunctionType:
        owner = value.__self__.__name__ if type(value.__self__) is types.ModuleType else None
        names = [(value.__module__, value.__name__), (owner, value.__name__), ("torch._C", value.__qualname__)]
    elif issubclass(type(value), type):
        names = [(module_of(value), vars(type)["__qualname__"].__get__(value))]  # type: ignore[arg-type]
    elif issubclass(type(value), types.ModuleType):
        names = [(vars(value).get("__name__"), "")]
    elif type(value) is dict:
        names = [(value.get("__name__"), _NAMESPACE)]
    elif module_of(type(value)) in ("functools", "numpy"):  # a cached function, or one of NumPy's
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
        names = [(getattr(value, "__module__", module_of(type(value))), name)]
    texts = [(module, path) for module, path in names if type(module) is str and type(path) is str]
    return [[module, *filter(None, path.split("."))] for module, path in texts]
