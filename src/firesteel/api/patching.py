"""`patch_torch`: what calls `torch.compile` or `Module.compile` gets firesteel."""

import contextlib
import functools
import inspect
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import nn

from firesteel.api import functions
from firesteel.api.backends import REPLAYING_MODES
from firesteel.api.compiled import CompiledFunction, dispatchers_of, is_found_by_name, recipe_of
from firesteel.api.options import OPTIONS
from firesteel.torch_private import controls

_noticed: set[str] = set()  # the options that have been said to be ignored
_functions: dict[Hashable, Callable[..., object]] = {}
_blocks: weakref.WeakValueDictionary[Hashable, CompiledFunction] = weakref.WeakValueDictionary()


class TorchPatch(contextlib.ExitStack):
    """Call it to undo the patch, or use it as a context."""

    def __call__(self) -> None:
        self.close()


def patch_torch() -> TorchPatch:
    """Make `torch.compile` and `nn.Module.compile` call firesteel, in the whole process. Returns the undo.

    What is compiled by then stays as it is, and so does a name that `from torch import compile` has bound.
    """
    patch = TorchPatch()
    patch.callback(_functions.clear)
    patch.callback(_noticed.clear)
    replacements = (torch, "compile", _compile), (nn.Module, "compile", _compile_in_place)
    for owner, name, replace in (*replacements, (torch.compiler, "reset", _reset)):
        theirs = getattr(owner, name)
        patch.callback(setattr, owner, name, theirs)
        setattr(owner, name, functools.wraps(theirs)(replace(theirs)))
    return patch


def _compile(theirs: Callable[..., object]) -> Callable[..., object]:
    def compile(model: Any = None, **arguments: Any) -> object:
        # Uncompiled, `torch.cond` and its like call Dynamo to turn their branches into graphs.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith(("torch._", "torch.nn.attention")):
            return theirs(model, **arguments)
        decorate = functools.partial(_compile_shared, arguments=_translated(arguments))
        return decorate if model is None else decorate(model)

    return compile


def _compile_shared(target: Any, arguments: dict[str, Any]) -> object:
    """As in PyTorch, compiling a function again finds the code that it has, unless `isolate_recompiles` is set."""
    if arguments.get("isolate_recompiles") or not (inspect.isfunction(target) and is_found_by_name(target)):
        return functions.compile(target, **arguments)
    key = target, _key(arguments)
    if key not in _functions:
        _functions[key] = functions.compile(target, **arguments)
    return _functions[key]


def _compile_in_place(theirs: Callable[..., object]) -> Callable[..., None]:
    def compile(self: nn.Module, **arguments: Any) -> None:
        """The blocks of a model that are alike share their code, since guards hold for any module of that form."""
        arguments = _translated(arguments)
        compiled = functions.compile(controls.call_module, **arguments)
        if not isinstance(compiled, CompiledFunction):
            return
        # Frozen weights and CUDA graphs belong to one module, and would be prepared again at each change of module.
        options = recipe_of(compiled)[1]
        if not (options.freeze or options.mode in REPLAYING_MODES or arguments.get("isolate_recompiles")):
            form = tuple((name, tensor.shape) for name, tensor in self.named_parameters() if not _is_lazy(tensor))
            key: tuple[Any, ...] = self.__class__, form, _key(arguments)
            shared = _blocks.setdefault(key, compiled)
            if shared is not compiled:
                dispatchers_of(shared)[0].limit += dispatchers_of(compiled)[0].limit
            compiled = shared
        vars(self)[controls.COMPILED_CALL] = types.MethodType(compiled, self)

    return compile


_is_lazy = torch.nn.parameter.is_lazy


def _reset(theirs: Callable[[], None]) -> Callable[[], None]:
    def reset() -> None:
        theirs()
        functions.reset()

    return reset


def _translated(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `torch.compile`, as those of ours."""
    options = arguments.get("options") or {}
    if not isinstance(options, Mapping):
        raise TypeError(f"options is {options!r}: use a dict")
    if new := [name for name in options if name not in OPTIONS and name not in _noticed]:
        _noticed.update(new)
        warnings.warn(f"torch.compile runs firesteel, which ignores these options: {', '.join(new)}", stacklevel=3)
    ours = {**arguments, "options": {name: value for name, value in options.items() if name in OPTIONS}}
    if ours.get("recompile_limit") is None and "recompile_limit" not in options:
        ours["recompile_limit"] = controls.recompile_limit()
    return ours


def _key(arguments: dict[str, Any]) -> Hashable:
    """A back end may not be hashable. What is compiled with it keeps it, and so its id, alive."""
    return id(backend) if callable(backend := arguments.get("backend")) else None, repr(sorted(arguments.items()))
