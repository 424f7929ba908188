"""Builds Triton sources into cubins, side by side, and keeps them in the disk cache. None of this needs a GPU."""

import functools
import importlib.util
import json
import linecache
import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from firesteel.core import cache, logs, system
from firesteel.core.code import Cubin, TritonSource
from firesteel.devices.cuda.source import IMPORTS

# No contraction and no flushing of subnormals, as in PyTorch's own kernels. `debug` keeps assertions.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "debug": True, "sanitize_overflow": False}
_parsing = threading.Lock()  # In Python 3.11 and 3.12, `ast.parse` can fail if two threads are in it.


@functools.cache
def triton_identity() -> str:
    """Tells installations of Triton apart, without importing it."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("CUDA kernels need Triton: install firesteel[cuda]", name="triton")
    status = os.stat(spec.origin)
    return f"{spec.origin} {status.st_size} {status.st_mtime_ns} {os.environ.get('TRITON_PTXAS_PATH')}"


def build(sources: Iterable[TritonSource]) -> dict[TritonSource, Cubin]:
    keys = {source: cache.key("cubin", triton_identity(), repr(_OPTIONS), repr(source)) for source in sources}
    binaries = {}
    for source, key in keys.items():
        if stored := cache.get(key):
            header, _, cubin = stored.partition(b"\n")
            binaries[source] = Cubin(cubin, json.loads(header)["shared_bytes"])
    missing = sorted(keys.keys() - binaries.keys(), key=lambda source: -len(source.text))
    if missing:
        functions = [_define(source, keys[source]) for source in missing]
        with ThreadPoolExecutor(min(len(missing), system.usable_cpus())) as pool:
            for source, binary in zip(missing, pool.map(_compile, missing, functions)):
                binaries[source] = binary
                cache.put(
                    keys[source], b"%b\n%b" % (json.dumps({"shared_bytes": binary.shared_bytes}).encode(), binary.code)
                )
    return binaries


def _define(source: TritonSource, key: str) -> Any:
    """Triton reads a function's text through `inspect`, so the text is lent to `linecache` meanwhile."""
    logs.topic("kernels").debug("building for sm_%d, %d warps:\n%s", source.capability, source.warps, source.text)
    name, text = f"<firesteel kernel {key[:16]} {os.urandom(4).hex()}>", IMPORTS + source.text
    scope: dict[str, Any] = {"__name__": "firesteel_kernel"}
    linecache.cache[name] = (len(text), None, text.splitlines(True), name)
    try:
        exec(compile(text, name, "exec"), scope)
    finally:
        linecache.cache.pop(name, None)
    return scope[source.name]


def _compile(source: TritonSource, function: Any) -> Cubin:
    """Runs the stages directly: `triton.compile` would first hash all of Triton, for a cache that we do not use."""
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.compiler import ASTSource

    target = GPUTarget("cuda", source.capability, 32)
    backend = CUDABackend(target)
    options = backend.parse_options({**_OPTIONS, "num_warps": source.warps})
    hints = {(place,): [["tt.divisibility", 16]] for place in source.aligned}
    tree = ASTSource(function, dict(zip(function.arg_names, source.signature)), attrs=hints)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    generators = backend.get_codegen_implementation(options)
    with _parsing:
        code = tree.make_ir(target, options, generators, backend.get_module_map(), context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, tree.language)
    facts = {"target": target, **options.__dict__}
    for stage in stages.values():
        code = stage(code, facts)
    if facts.get("global_scratch_size") or facts.get("profile_scratch_size"):
        raise NotImplementedError("a kernel that needs Triton's scratch memory")
    return Cubin(code, facts["shared"])
