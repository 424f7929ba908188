"""Which call of which submodule made each node, in the form that `torch.export.unflatten` reads."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(eq=False)
class ModuleCall:
    module: torch.nn.Module
    # For a call whose signature is preserved: the tape's nodes, or constants, with their pytree spec.
    inputs: tuple[list[Any], Any] | None = None
    outputs: tuple[list[Any], Any] | None = None

    @property
    def border(self) -> list[Any]:
        return [*self.inputs[0], *self.outputs[0]] if self.inputs and self.outputs else []


class CallSite(tuple[str, int]):
    """The user's file and line, with the frames and the calls of modules that were running there."""

    stack: list[tuple[str, int, str]]
    calls: list[ModuleCall]


class CallNames:
    """A module's first call that makes a node has its name, and later ones `name@1`, `name@2` and so on."""

    def __init__(self, root: torch.nn.Module | None) -> None:
        self._root = root
        self._aliases: dict[int, list[str]] = collections.defaultdict(list)
        for name, module in root.named_modules(remove_duplicate=False) if root is not None else ():
            self._aliases[id(module)].append(name)
        self._counts: collections.Counter[str] = collections.Counter()
        self.names: dict[ModuleCall, str] = {}

    def stack(self, calls: list[ModuleCall]) -> dict[str, tuple[str, str]]:
        """A node's `nn_module_stack`."""
        stack, outer = {"L__self__": ("", _class_name(self._root))}, ""
        for call in calls:
            # A shared module goes by its name inside the module that calls it. One with none there is inlined.
            path = next((name for name in self._aliases[id(call.module)] if name and name.startswith(outer)), None)
            if path is None:
                continue
            if call not in self.names:
                self.names[call] = f"{path}@{self._counts[path]}" if self._counts[path] else path
                self._counts[path] += 1
            stack[f"L__self__{self.names[call]}"], outer = (path, _class_name(call.module)), f"{path}."
        return stack


def _class_name(module: torch.nn.Module | None) -> str:
    cls = torch.nn.Module if module is None else type(module)
    return f"{cls.__module__}.{cls.__qualname__}"


def preserved_modules(root: torch.nn.Module | None, names: tuple[str, ...]) -> list[torch.nn.Module]:
    if isinstance(names, str):
        raise TypeError(f"preserve_module_call_signature takes a tuple of names, such as ({names!r},)")
    known = dict(root.named_modules(remove_duplicate=False)) if root is not None else {}
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"preserve_module_call_signature names {unknown}, and the model has no such submodule")
    return [known[name] for name in names if name]
