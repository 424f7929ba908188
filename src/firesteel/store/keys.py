"""Under which key a segment is stored: all that its code depends on and no guard checks, and where it starts."""

import dataclasses
import functools
import hashlib
import importlib.util
import os
import platform
import sys
import types

import numpy
import torch

from firesteel.api.options import Options
from firesteel.artifact.digests import code_digest, digest
from firesteel.core import cache, system
from firesteel.core.breaks import OWN_FOLDER
from firesteel.core.starts import Entry, Start
from firesteel.torch_private.capture import without_torch_function
from firesteel.torch_private.controls import module_tree

FORMAT = "1"
_WITHOUT_EFFECT_ON_CODE = frozenset(
    f"FIRESTEEL_{name}" for name in ("CACHE_DIR", "CACHE_MB", "LOG", "POOL_MB", "STORE", "STRICT")
)
_OPTIONS_OF_DISPATCH = ("name", "recompile_limit")


def segment_key(function: object, start: Start, options: Options) -> str:
    chosen = [pair for pair in dataclasses.asdict(options).items() if pair[0] not in _OPTIONS_OF_DISPATCH]
    frames = [(code_digest(code), *place) for code, *place in start.shapes]
    return cache.key("segment", _installation(), digest(_settings(), chosen, _kind(function), frames, _marks(start)))


def hint(start: Start) -> str:
    """Of the sizes of the tensors that a segment starts from. Equal hints only make a fit likely."""
    with without_torch_function():
        return digest([tuple(tensor.shape) for tensor in _tensors(start) if not tensor.is_nested])


def _tensors(start: Start) -> list[torch.Tensor]:
    held = [start.args, start.kwargs.values()] if isinstance(start, Entry) else start.values
    return [value for values in held for value in values if issubclass(type(value), torch.Tensor)]  # type: ignore[misc]


def _marks(start: Start) -> object:
    """`mark_dynamic` and its like leave sets of dimensions on a tensor."""
    tensors = enumerate(_tensors(start))
    found = [(n, name, mark) for n, tensor in tensors for name, mark in vars(tensor).items() if "dynam" in name]
    return [(n, name, sorted(mark)) for n, name, mark in found if type(mark) in (set, frozenset, tuple, list)]


def _kind(function: object) -> object:
    """This only spreads programs over keys. What tells one from another is the table of objects, and the guards."""
    if type(function) is types.MethodType:
        return _kind(function.__func__), _kind(function.__self__)
    if type(function) is types.FunctionType:
        return function.__module__, function.__qualname__, code_digest(function.__code__)
    if type(function) is functools.partial:
        return _kind(function.func)
    if issubclass(type(function), torch.nn.Module) and "_modules" in vars(function):
        return [type(module).__qualname__ for module in module_tree(function).values()]  # type: ignore[arg-type]
    return type(function).__qualname__


def _settings() -> object:
    names = [name for name in os.environ if name.startswith("FIRESTEEL_") and name not in _WITHOUT_EFFECT_ON_CODE]
    variables = [(name, os.environ.get(name)) for name in (*sorted(names), "ATEN_CPU_CAPABILITY")]
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    gpus = [(gpu.name, gpu.major, gpu.minor) for gpu in map(torch.cuda.get_device_properties, devices)]
    return variables, torch.cuda.is_available(), gpus, bool(gpus and importlib.util.find_spec("triton"))


@functools.cache
def _installation() -> str:
    versions = sys.version, sys.flags.optimize, str(torch.__version__), torch.version.git_version, torch.version.cuda
    return digest(FORMAT, versions, numpy.__version__, platform.machine(), _processor(), _own_source())


def _processor() -> object:
    if not system.may_execute_code():
        return None
    import llvmlite
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return llvmlite.__version__, llvm.llvm_version_info, llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def _own_source() -> str:
    found = hashlib.sha256()
    for folder, folders, files in os.walk(OWN_FOLDER):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for name in sorted(files):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                found.update(name.encode() + hashlib.sha256(file.read()).digest())
    return found.hexdigest()
