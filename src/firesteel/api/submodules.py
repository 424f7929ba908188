"""While a method of a compiled module runs, the submodules that it calls run compiled.

A method such as `generate` reaches its submodules by any path, so they cannot be swapped for stand-ins. For the time of
the method, each gets the hook through which `Module.compile` works. The hook acts only in the thread of that method.
"""

import collections
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from firesteel.core.forking import fork_safe_lock
from firesteel.torch_private import controls

_lock = fork_safe_lock()
_users: collections.Counter[int] = collections.Counter()  # for each hooked module, the methods now running


class _Running(threading.local):
    submodules: "Submodules | None" = None


running = _Running()
"""Whose method this thread is in. It is nobody's within compiled code, so that a call at a break stays uncompiled."""


class Submodules:
    """Those of one compiled module. `compile` is given each when it is first called."""

    def __init__(self, root: nn.Module, compile: Callable[[Callable[..., object]], Callable[..., object]]) -> None:
        self._root, self._compile = root, compile
        self._members: dict[int, nn.Module] = {}
        self.compiled: dict[int, Callable[..., object]] = {}

    def run(self, method: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        outer = running.submodules
        if outer is self:
            return method(*args, **kwargs)
        members = self._members = controls.module_tree(self._root)
        hooked: list[nn.Module] = []
        try:
            with _lock:
                self.compiled = {key: call for key, call in self.compiled.items() if key in members}
                for key, module in members.items():
                    if key in _users or controls.COMPILED_CALL not in vars(module):
                        hooked.append(module)
                        _users[key] += 1
                        vars(module).setdefault(controls.COMPILED_CALL, functools.partial(_hook, module))
            running.submodules = self
            return method(*args, **kwargs)
        finally:
            running.submodules = outer
            with _lock:
                for module in hooked:
                    _release(module)

    def call_of(self, module: nn.Module) -> Callable[..., object]:
        found = self.compiled.get(id(module))
        if found is None:
            found = types.MethodType(controls.call_module, module)
            if id(module) in self._members:
                with _lock:
                    found = self.compiled.setdefault(id(module), self._compile(found))
        return found


def _release(module: nn.Module) -> None:
    _users[id(module)] -= 1
    if _users[id(module)] <= 0:
        del _users[id(module)]
        if getattr(vars(module).get(controls.COMPILED_CALL), "func", None) is _hook:  # or the method has replaced it
            del vars(module)[controls.COMPILED_CALL]


def _hook(module: nn.Module, /, *args: object, **kwargs: object) -> Any:
    if (caller := controls.calling_module()) is not None:
        module = caller  # It differs if the method has copied a module's `__dict__`, and this hook with it.
    if running.submodules is None:
        return controls.call_module(module, *args, **kwargs)
    return running.submodules.call_of(module)(*args, **kwargs)
