"""CUDA graphs: records a compiled graph's launches once, and replays them with one call.

A recording works on fixed addresses. An input that stays where it is, such as a parameter, is used in place, and any
other is copied in. An output is lent out of the recording's own memory, which is safe for as long as the caller drops
it before the next call. One that is found still held is never written again: the recording is abandoned, and the next
one hands out copies of that output.
"""

import dataclasses
import functools
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from firesteel.core import faults, logs
from firesteel.core.graphs import Backend, CompiledGraph
from firesteel.core.nodes import argument
from firesteel.core.registry import lookup
from firesteel.torch_private.cuda import copy_each, current_stream, storage_users

Run = Callable[..., Sequence[Any]]
_GPU = "cuda"
_MOST_SIGNATURES = 16
_MOST_RECORDINGS = 24
_capture_lock = threading.Lock()


def with_cuda_graphs(backend: Backend) -> Backend:
    def compile_graph(module: fx.GraphModule) -> CompiledGraph:
        devices = {tensor.device for node in module.graph.nodes for tensor in _tensors(node.meta.get("val"))}
        gpus = [device for device in devices if device.type == _GPU]
        if not gpus:
            return backend(module)
        if reason := "it uses several GPUs" if len(gpus) > 1 else _obstacle(module.graph):
            logs.topic("cudagraphs").debug("no CUDA graph, because %s", reason)
            return backend(module)
        inputs = module.graph.find_nodes(op="placeholder")
        writes = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        written = frozenset(inputs.index(node.args[0]) for node in writes)
        values = [node.meta.get("val") for node in inputs]
        compiled = backend(module)
        return dataclasses.replace(compiled, run=Replayer(compiled.run, gpus[0], values, written), consume=None)

    return compile_graph


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def _obstacle(graph: fx.Graph) -> str | None:
    for node in graph.nodes:
        tensors = _tensors(node.meta.get("val"))
        # Attention returns its generator's state beside its results, and only its backward reads that.
        if tensors and tensors[0].device.type != _GPU and tensors[0].numel() and node.target is not operator.getitem:
            if node.op != "placeholder" or not all(lookup(user.target).reads_host_state for user in node.users):
                return f"{node.name} is on the CPU"
        if any(tensor.layout != torch.strided for tensor in tensors):
            return f"{node.name} is not a dense tensor"
        if hasattr(node.target, "namespace") and node.target.namespace not in ("aten", "prims", "firesteel"):
            return f"{node.target} may do more than launch kernels"
        if lookup(node.target).data_dependent and not _indexes_by_integers(node):
            return f"{node.target} waits for the GPU"
    return None


def _indexes_by_integers(node: fx.Node) -> bool:
    if node.target is not torch.ops.aten.index.Tensor:
        return False
    indices = argument(node, "indices")
    return all(index is None or index.meta["val"].dtype in (torch.int32, torch.int64) for index in indices)


class Replayer:
    """Keeps a `_History` for each thread, stream, and set of sizes and numbers."""

    def __init__(self, run: Run, device: torch.device, examples: Sequence[Any], written: frozenset[int]) -> None:
        self._run, self._device, self._written = run, device, written
        tensors = {place: value for place, value in enumerate(examples) if isinstance(value, Tensor)}
        self._tensors = [place for place, value in tensors.items() if value.device == device]
        self._numbers = [place for place in range(len(examples)) if place not in tensors]
        self._varying = [
            place
            for place, value in tensors.items()
            if not all(type(n) is int for n in (*value.shape, *value.stride()))
        ]
        self._histories: dict[tuple[Any, ...], _History] = {}

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if torch.cuda.is_current_stream_capturing():
            return self._run(*inputs)
        key = (
            threading.get_ident(),
            current_stream(self._device.index),
            *[repr(inputs[place]) for place in self._numbers],
            *[(inputs[place].shape, inputs[place].stride()) for place in self._varying],
        )
        history = self._histories.pop(key, None) or _History(self._run, self._device, self._tensors, self._written)
        self._histories[key] = history
        for stale in list(self._histories)[:-_MOST_SIGNATURES]:
            self._histories.pop(stale, None)
        return history.call(inputs)


class _History:
    """Learns which inputs move and which outputs are kept, and records again when it was wrong."""

    def __init__(self, run: Run, device: torch.device, tensors: Sequence[int], written: frozenset[int]) -> None:
        self._run, self._device, self._tensors, self._written = run, device, tensors, written
        self._calls = self._recordings = 0
        self._addresses = [0] * len(tensors)
        self._last_moves = dict.fromkeys(tensors, 1)
        self._kept: set[int] = set()
        self._recording: _Recording | None = None

    def call(self, inputs: Sequence[Any]) -> Sequence[Any]:
        self._calls += 1
        recording = self._recording
        addresses = [inputs[place].data_ptr() for place in self._tensors]
        if addresses != self._addresses:
            moved = [place for place, new, old in zip(self._tensors, addresses, self._addresses) if new != old]
            self._last_moves.update(dict.fromkeys(moved, self._calls))
            self._addresses = addresses
            if recording and not recording.copied.issuperset(moved):
                recording = None
        if self._recording and (held := self._recording.held_outputs()):
            self._kept.update(held)
            recording = None
        if recording and self._calls & (self._calls - 1) == 0 and self._restless() < recording.copied:
            recording = None  # At each power of two, inputs that have settled stop being copied.
        if recording is None and self._calls > 1:
            self._recording = None
            recording = self._recording = self._record(inputs)
        return recording.replay(inputs) if recording else self._run(*inputs)

    def _restless(self) -> frozenset[int]:
        return frozenset(place for place, call in self._last_moves.items() if 2 * call > self._calls)

    def _record(self, inputs: Sequence[Any]) -> "_Recording | None":
        if self._recordings >= _MOST_RECORDINGS:
            return None
        self._recordings += 1
        copied = self._restless()
        logs.topic("cudagraphs").debug(
            "call %d records, copying %d inputs, %d outputs", self._calls, len(copied), len(self._kept)
        )
        try:
            return _Recording(self._run, self._device, inputs, copied, self._written, self._kept)
        except RuntimeError as error:
            if faults.is_interruption(error):
                raise
            logs.topic("cudagraphs").debug("no CUDA graph, because recording failed: %s", error)
            self._recordings = _MOST_RECORDINGS
            return None


class _Recording:
    def __init__(
        self,
        run: Run,
        device: torch.device,
        inputs: Sequence[Any],
        copied: frozenset[int],
        written: frozenset[int],
        kept: set[int],
    ) -> None:
        self.copied = copied
        self._copies = {place: _like(inputs[place]) for place in sorted(copied)}
        self._written = sorted(written & copied)
        self._by_dtype: dict[torch.dtype, list[int]] = {}
        for place, copy in self._copies.items():
            self._by_dtype.setdefault(copy.dtype, []).append(place)
        self._targets = {place: _distinct(copy) for place, copy in self._copies.items()}
        self._expanded = {place for place, copy in self._copies.items() if self._targets[place] is not copy}
        arguments = [self._copies.get(place, value) for place, value in enumerate(inputs)]
        self._graph, outputs = _capture(run, arguments, device)

        self._outputs = list(outputs)
        self._repeats: list[tuple[int, int]] = []
        self._views: list[tuple[int, int, tuple[Any, ...] | None]] = []
        owned: dict[int, list[int]] = {}
        for place, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                continue
            first = next(earlier for earlier, other in enumerate(outputs) if other is output)
            source = _aliased_input(output, arguments)
            if first < place:
                self._repeats.append((place, first))
            elif source is not None:
                shift = output.data_ptr() - arguments[source].data_ptr()
                layout = (output.dtype, output.shape, output.stride(), shift)
                self._views.append((place, source, None if output is arguments[source] else layout))
            else:
                owned.setdefault(id(output.untyped_storage()), []).append(place)
                continue
            self._outputs[place] = None
        self._cloned = [places for places in owned.values() if kept.intersection(places)]
        self._lent = [places for places in owned.values() if not kept.intersection(places)]
        self._storages = [self._outputs[places[0]].untyped_storage() for places in self._lent]
        self._idle = self._users()

    def _users(self) -> list[tuple[int, int, int]]:
        """Changes if a tensor or a Python name holds on to a lent storage, or if it was resized."""
        return [(storage_users(storage), sys.getrefcount(storage), storage.data_ptr()) for storage in self._storages]

    def held_outputs(self) -> list[int]:
        users = self._users()
        if users == self._idle:
            return []
        return [places[0] for places, now, idle in zip(self._lent, users, self._idle) if now != idle]

    def replay(self, inputs: Sequence[Any]) -> Sequence[Any]:
        for places in self._by_dtype.values():
            sources = [_distinct(inputs[place]) if place in self._expanded else inputs[place] for place in places]
            copy_each([self._targets[place] for place in places], sources)
        self._graph.replay()
        for place in self._written:
            _distinct(inputs[place].data).copy_(self._targets[place])
        results = list(self._outputs)
        for places in self._lent:
            for place in places:
                results[place] = results[place].detach()
        for places in self._cloned:
            memory = results[places[0]].untyped_storage().clone()
            for place in places:
                old = results[place]
                results[place] = old.new_empty(0).set_(memory, old.storage_offset(), old.shape, old.stride())
        for place, source, layout in self._views:
            results[place] = inputs[source] if layout is None else _view(inputs[source], *layout)
        for place, first in self._repeats:
            results[place] = results[first]
        return results


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _distinct(tensor: Tensor) -> Tensor:
    """Without the repetitions of an expanded dimension, which `copy_` refuses to write."""
    if 0 not in tensor.stride():
        return tensor
    sizes = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride())]
    return tensor.as_strided(sizes, tensor.stride())


def _aliased_input(output: Tensor, arguments: Sequence[Any]) -> int | None:
    storage = output.untyped_storage()
    sharing = [
        place
        for place, value in enumerate(arguments)
        if isinstance(value, Tensor) and value.untyped_storage() is storage
    ]
    return next((place for place in sharing if arguments[place] is output), sharing[0] if sharing else None)


def _view(base: Tensor, dtype: torch.dtype, sizes: Sequence[int], strides: Sequence[int], shift: int) -> Tensor:
    offset = (base.storage_offset() * base.element_size() + shift) // dtype.itemsize
    if dtype == base.dtype:
        return base.as_strided(sizes, strides, offset)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, sizes, strides)


@functools.cache
def _side_stream(device: torch.device, stream: int) -> torch.cuda.Stream:
    """One for each stream that replays, because libraries keep a workspace for each stream that they see."""
    return torch.cuda.Stream(device)


def _capture(run: Run, arguments: Sequence[Any], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Sequence[Any]]:
    """Unlike `torch.cuda.graph`, this neither waits for the GPU nor empties the allocator's cache."""

    def record(work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            return graph, work()
        finally:
            graph.capture_end()

    own, side = torch.cuda.current_stream(device), _side_stream(device, current_stream(device.index))
    side.wait_stream(own)
    try:
        with _capture_lock, torch.cuda.stream(side):
            try:
                return record(lambda: run(*arguments))
            except RuntimeError:
                record(
                    lambda: torch.zeros(1, device=device)
                )  # A failed capture leaves the generator unusable until then.
                raise
    finally:
        own.wait_stream(side)
