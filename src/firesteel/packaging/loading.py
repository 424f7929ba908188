"""Runs a package. Nothing here imports a stage of the compiler, sympy or the model."""

import dataclasses
import functools
import importlib
import math
from typing import Any, NoReturn

import torch

from firesteel.artifact import archive, trees
from firesteel.artifact.graphs import read_graph
from firesteel.core import system
from firesteel.core.c_symbols import MissingSymbol
from firesteel.core.code import GraphCode
from firesteel.core.emitter import PythonFunction, define
from firesteel.devices.cpu import targets
from firesteel.packaging import assumptions
from firesteel.runtime import support
from firesteel.runtime.loader import load_graph
from firesteel.torch_private.tensor_state import has_memory, unusual_keys

_FLOAT32 = {"torch": "float32"}
_CONSTANTS = (int, float, bool, str, type(None))


class Package:
    """A loaded package. It may be called from several threads, unless the program updates its own buffers."""

    def __init__(self, path: str) -> None:
        with archive.reading(path) as file, torch.inference_mode(False):
            manifest = file.manifest
            if reason := _lacking_processor(manifest["target"]) or _lacking_operator(manifest["operators"]):
                raise archive.UnusablePackage(RuntimeError(f"{path} {reason}"))
            try:
                code = _with_early_assertions(read_graph(file, manifest["graph"]))
                graph = load_graph(dataclasses.replace(code, prepare=None))
                prepare = code.prepare and load_graph(code.prepare)
            except MissingSymbol as error:
                message = f"{path} was built with torch {manifest['torch']}, and {error}"
                raise archive.UnusablePackage(RuntimeError(message)) from error
            entry = "\n".join(assumptions.with_least_sizes(manifest["entry"]))
            scope = {"torch": torch, "math": math, **{helper.__name__: helper for helper in _HELPERS}}
            weights = list(file.value(manifest["weights"]))
            self._entry = define(PythonFunction("entry", entry, scope), graph=graph.run, weights=weights)
            (self._args, self._kwargs), self._outputs = manifest["inputs"][2], manifest["outputs"]
            if len(trees.leaf_names(manifest["inputs"], "")) != self._entry.__code__.co_argcount:
                raise ValueError("its description of the arguments does not fit its code")
            trees.leaf_names(self._outputs, "")  # It fails here, and not in a call, if that is no description.
            # Only PyTorch's own operators consult it.
            self._default_dtype = manifest["operators"] and file.value(manifest.get("default_dtype", _FLOAT32))
            frozen = [weights[number] for number in manifest.get("frozen", ())]
            for number in manifest.get("spent", ()):
                weights[number] = None
        self._path = path
        if prepare:
            if prepare.library_ops:
                self._require_default_dtype()
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                weights += prepare.run(*frozen)

    def _require_default_dtype(self) -> None:
        if self._default_dtype and torch.get_default_dtype() is not self._default_dtype:
            raise RuntimeError(
                f"{self._path} needs the default dtype {self._default_dtype}, but it is {torch.get_default_dtype()}"
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        trees.flatten(self._args, args, "args", leaves)
        trees.flatten(self._kwargs, kwargs, "kwargs", leaves, any_order=True)
        self._require_default_dtype()
        if torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return self(*args, **kwargs)
        with torch.set_grad_enabled(False):
            return trees.rebuild(self._outputs, iter(self._entry(*leaves)))

    def __repr__(self) -> str:
        return f"<firesteel package {self._path!r}>"


def _lacking_processor(target: dict[str, Any]) -> str | None:
    here = targets.detected()
    if not system.may_execute_code():
        return "holds machine code, and this system forbids executable memory."
    name = target["name"] or "the processor that built it"
    remedy = "Package the program again with a target that this machine has: " + ", ".join(
        repr(each.name) for each in targets.runnable()
    )
    if targets.platform_of(target["triple"]) != targets.platform_of(here.triple):
        return f"holds code for {target['triple']}, and this machine is {here.triple}. {remedy}."
    if missing := sorted(set(target["features"]) - here.features):
        return f"holds code for {name}, and this processor lacks {', '.join(missing)}. {remedy}."
    return None


def _lacking_operator(names: list[str]) -> str | None:
    if any(name.startswith("firesteel.") for name in names):
        importlib.import_module("firesteel.float8")
    for name in names:
        try:
            functools.reduce(getattr, name.split("."), torch.ops)
        except AttributeError:
            return f"calls the operator {name}. Import the library that defines it first."
    return None


def _with_early_assertions(code: GraphCode) -> GraphCode:
    source = "\n".join(assumptions.with_early_assertions(code.source.splitlines()))
    return dataclasses.replace(code, source=source, subgraphs=list(map(_with_early_assertions, code.subgraphs)))


# What the generated entry calls.


def expect_type(value: Any, name: str, kind: type) -> None:
    if type(value) is not kind:
        raise TypeError(f"{name} must be of type {kind.__name__}, but is of type {type(value).__name__}")


def expect_tensor(value: Any, name: str, dtype: torch.dtype, rank: int) -> None:
    if type(value) is not torch.nn.Parameter:
        expect_type(value, name, torch.Tensor)
    if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense CPU tensor, but is a {value.layout} tensor on {value.device}")
    if value.dtype is not dtype:
        raise TypeError(f"{name} must have dtype {dtype}, but has {value.dtype}")
    if value.dim() != rank:
        raise ValueError(f"{name} must have {rank} dimensions, but has size {list(value.shape)}")
    if keys := unusual_keys(value):
        raise TypeError(f"{name} must have its elements in its memory, but is a {'/'.join(sorted(keys))} tensor")
    if not has_memory(value):
        raise ValueError(f"the storage of {name} was freed or shrunk, and is too small for size {list(value.shape)}")


def expect_constant(value: Any, name: str, text: str) -> None:
    if repr(value) != text or type(value) not in _CONSTANTS:
        raise ValueError(f"{name} must be {text}, as when the program was exported, but is {value!r}")


def expect_apart(tensor: torch.Tensor, name: str, others: list[Any]) -> None:
    """By address, since storages that come from NumPy or a buffer can overlap."""
    own = tensor.untyped_storage()
    for other in (each.untyped_storage() for each in others if isinstance(each, torch.Tensor) and each.numel()):
        if tensor.numel() and -own.nbytes() < own.data_ptr() - other.data_ptr() < other.nbytes():
            raise ValueError(f"the program writes to {name}, so it must not share its storage with another argument")
    if tensor.numel() and any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride())):
        raise ValueError(f"the program writes to {name}, so it must not be an expanded tensor")
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"the program writes to {name}, which is an inference tensor, outside inference mode")


def too_small(title: str, found: int) -> NoReturn:
    raise ValueError(
        f"{title} must be at least 2, but is {found}: a varying size is traced as 2 or more. "
        "For a smaller one, package an export that has that size in its example and does not let it vary."
    )


def wrong(title: str, found: int, expected: int | str, rule: str) -> NoReturn:
    raise ValueError(f"{title} must be {expected}{rule}, but is {found}")


def unmet(condition: str) -> NoReturn:
    raise ValueError(f"the package's code needs {condition}")


def arrange(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if tensor.is_neg() or tensor.is_conj():
        tensor = tensor.resolve_neg().resolve_conj()
    return tensor if tensor.stride() == strides else support.conform(tensor, tensor.shape, strides)


def write_back(given: torch.Tensor, used: torch.Tensor) -> None:
    if given.data_ptr() == used.data_ptr():
        torch.autograd.graph.increment_version(given)
    else:
        given.copy_(used)


_HELPERS = (expect_type, expect_tensor, expect_constant, expect_apart, too_small, wrong, unmet, arrange, write_back)
