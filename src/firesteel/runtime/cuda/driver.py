"""Loads and launches cubins through the CUDA driver. Triton's own launcher would call a C compiler."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from firesteel.core import system
from firesteel.core.code import Cubin, GpuFunction, GpuTarget, TritonSource
from firesteel.torch_private.cuda import current_device, current_stream

Build = Callable[[Iterable[TritonSource]], dict[TritonSource, Cubin]]

_WARP = 32
_CONFIG = "7I4xQQI4x"  # CUlaunchConfig: grid, block, shared bytes, stream, and no attributes.
_SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters. Ours never use them.
_MAX_DYNAMIC_SHARED_BYTES = 8
_INVALID_CONTEXT, _INVALID_HANDLE = 201, 400


@functools.cache
def _library() -> ctypes.CDLL:
    return system.cuda_driver()


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error: {(text.value or b'unknown').decode()} (code {status})")


class Gpu:
    """One device, with the kernels that it has loaded."""

    def __init__(self, index: int, build: Build) -> None:
        self._build = build
        properties = torch.cuda.get_device_properties(index)
        self.device = torch.device("cuda", index)
        self.name = properties.name
        self.target = GpuTarget(10 * properties.major + properties.minor, properties.multi_processor_count)
        self._functions: dict[TritonSource, GpuFunction] = {}
        handle, self._context = ctypes.c_int(), ctypes.c_void_p()
        _check(_library().cuDeviceGet(ctypes.byref(handle), index))
        _check(_library().cuDevicePrimaryCtxRetain(ctypes.byref(self._context), handle))

    def load(self, sources: Iterable[TritonSource]) -> list[GpuFunction]:
        sources = list(sources)
        for source, binary in self._build(source for source in sources if source not in self._functions).items():
            self._functions[source] = self._function(source, binary)
        return [self._functions[source] for source in sources]

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        _check(_library().cuCtxPushCurrent_v2(self._context))
        try:
            yield
        finally:
            _library().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def _function(self, source: TritonSource, binary: Cubin) -> GpuFunction:
        library, module, function = _library(), ctypes.c_void_p(), ctypes.c_void_p()
        with self._current():
            _check(library.cuModuleLoadData(ctypes.byref(module), binary.code))
            _check(library.cuModuleGetFunction(ctypes.byref(function), module, source.name.encode()))
            if binary.shared_bytes > 48 * 1024:
                _check(library.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, binary.shared_bytes))

        # The configuration, then eight bytes for each argument. A 32-bit one is read from the low four.
        layout = struct.Struct("=" + _CONFIG + "".join("d" if kind == "fp64" else "q" for kind in source.signature))
        memory = (ctypes.c_int64 * (layout.size // 8 + _SCRATCH_POINTERS))()
        first, count = (
            ctypes.addressof(memory) + struct.calcsize("=" + _CONFIG),
            len(source.signature) + _SCRATCH_POINTERS,
        )
        parameters = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        pack, start, lock = layout.pack_into, library.cuLaunchKernelEx, threading.Lock()
        index, threads, shared = self.device.index, _WARP * source.warps, binary.shared_bytes

        def launch(programs: int, arguments: Sequence[float]) -> None:
            with lock:
                pack(memory, 0, programs, 1, 1, threads, 1, 1, shared, current_stream(index), 0, 0, *arguments)
                status = start(memory, function, parameters, None) if current_device() == index else _INVALID_CONTEXT
                if status in (_INVALID_CONTEXT, _INVALID_HANDLE):
                    if current_device() == index:  # A new thread has no context yet, and cuBLAS would warn of that.
                        library.cuCtxSetCurrent(self._context)
                    with self._current():
                        status = start(memory, function, parameters, None)
            if status:
                _check(status)

        return launch


@functools.cache
def gpu(index: int, build: Build) -> Gpu:
    return Gpu(index, build)
