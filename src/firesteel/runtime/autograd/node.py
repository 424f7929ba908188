"""The autograd node of a compiled forward, which picks a backward graph for the gradients that it is given."""

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch

from firesteel.core.emitter import define
from firesteel.core.forking import fork_safe_lock
from firesteel.core.graphs import CompiledGraph
from firesteel.core.guards import Miss
from firesteel.core.wrappers import BackwardSpec, Group, NodeSpec, RealBackward, Request, WrapperSpec
from firesteel.runtime.autograd import calls, layouts, support
from firesteel.runtime.autograd.calls import Bound, Gradients, SavedCall, Witness, witnessed
from firesteel.runtime.autograd.layers import attach_layers, collect
from firesteel.torch_private import autograd, global_state
from firesteel.torch_private.subclasses import is_wrapper

_FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have already "
    "been freed). Specify retain_graph=True if you need to backward through the graph a second time."
)
_CALLED = (SavedCall, calls.alias, calls.history_of, layouts.check_memory, *support.CALLED)
_HELPERS: dict[str, object] = {helper.__name__: helper for helper in _CALLED}

Loaded = tuple[Bound, Callable[[Sequence[object]], None] | None]


class BackwardCompiler(Protocol):
    """Where backward graphs come from. The runtime calls it under a lock, one for each forward."""

    def known(self, real: RealBackward) -> Iterable[BackwardSpec]:
        """Those that may fit, and need no trace."""

    def trace(self, real: RealBackward) -> BackwardSpec: ...

    def compile(self, backward: BackwardSpec) -> CompiledGraph: ...


def load_wrapper(
    wrapper: WrapperSpec, forward: CompiledGraph, compiler: BackwardCompiler | None
) -> Callable[..., Sequence[object]]:
    """The function `run(context, *inputs)`, which returns what eager would."""
    derivative = Derivative(wrapper.node, wrapper, compiler, fork_safe_lock()) if wrapper.node and compiler else None
    if derivative and wrapper.expected:
        derivative.add(wrapper.expected)
    return define(wrapper.run, **_HELPERS, graph=forward.run, derivative=derivative)


class CompiledRegion(torch.autograd.Function):
    """Gives results that a graph has already computed their place in autograd."""

    @staticmethod
    def forward(ctx: Any, parts: tuple[Any, ...], *edges: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.derivative, ctx.group, ctx.call, outputs, saved = parts
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        # Autograd forbids writes to a view that comes out of a Function.
        return tuple([output.detach() if autograd.is_view(output) else output for output in outputs])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Gradients:
        return None, *ctx.derivative.backward(ctx, grads)


_apply = autograd.raw_apply(CompiledRegion)
autograd.skip_backward_preamble(CompiledRegion)


def _note_layouts(ctx: Any) -> None:
    if ctx.call.layouts is None and not ctx.call.used:
        ctx.call.layouts = ctx.derivative.layouts_of(ctx.saved_tensors)


autograd.before_hooks_on_saved(CompiledRegion, _note_layouts)


class LoadedBackward:
    """A backward graph that a node knows. `run` is made on first use."""

    def __init__(self, spec: BackwardSpec, level: int) -> None:
        self.spec, self._unbound = spec, ((),) * level
        self._fits = define(spec.fits, **_HELPERS) if spec.fits else None
        self._python = define(spec.python.python()) if spec.python else None
        self.run: Callable[..., tuple[Gradients, Sequence[object]]] | None = None

    def load(self, call: SavedCall, tangents: Gradients) -> Loaded | None:
        """Its inputs and the commit of its Python's effects, or None if a guard fails."""
        spec, commit = self.spec, None
        if call.released and spec.reads_call:
            raise RuntimeError(_FREED)
        inputs: Sequence[object] = tangents
        if self._python is not None:
            if type(loaded := self._python(call.context)) is Miss:
                return None
            inputs, commit = (*tangents, *loaded[0]), loaded[1]
        bound = (*(call.bound or self._unbound), inputs)
        return (bound, commit) if self._fits is None or self._fits(call, bound) else None


class Derivative:
    """The backward of one node: of the forward, or of a backward that ran under `create_graph`."""

    def __init__(
        self, spec: NodeSpec, wrapper: WrapperSpec, compiler: BackwardCompiler, lock: "threading.RLock"
    ) -> None:
        self.spec, self.wrapper, self._compiler, self._lock = spec, wrapper, compiler, lock
        self._backwards: dict[tuple[object, ...], list[LoadedBackward]] = {}
        self._has_python = any(reach.python for reach in spec.reach)
        self._is_simple = len(spec.groups) == len(spec.groups[0].layers) == 1 and not spec.witnessed[0][0]

    def layouts_of(self, saved: Sequence[torch.Tensor]) -> list[layouts.SavedLayout]:
        return [layouts.layout_of(tensor, self.wrapper.with_offsets) for tensor in saved]

    def attach(self, call: SavedCall, outputs: Sequence[torch.Tensor], saved: Sequence[torch.Tensor]) -> Gradients:
        """Makes `outputs` differentiable. With no input to lead to, a throwaway leaf still makes them require grad."""
        groups = self.spec.groups
        if not self.spec.level and autograd.has_saved_tensors_hooks():
            saved = saved if self.wrapper.packable is None else call.pack(self.wrapper.packable, saved)
            call.layouts = self.layouts_of(saved)
        if self._is_simple:
            parts = self, groups[0], call, outputs, saved
            return _apply(parts, *(call.edges or [torch.empty(0, requires_grad=True)]))
        if len(groups) > 1:
            saved = [tensor.data for tensor in saved]  # each backward checks the versions that concern it
        results = list(outputs)
        for group, sets in zip(groups, self.spec.witnessed):
            own = call if len(groups) == 1 else copy.copy(call)
            edges = [call.edges[position] for position in group.edges] or [torch.empty(0, requires_grad=True)]
            own.collected = {}
            last = _apply((self, group, own, [outputs[index] for index in group.layers[-1]], saved), *edges)
            attach_layers(group.layers, results, last, functools.partial(self._witness, group, own, sets, results))
        return results

    def _witness(
        self, group: Group, call: SavedCall, sets: list[list[list[int]]], results: list[torch.Tensor], depth: int
    ) -> None:
        for indices in sets[depth]:
            witness = Witness(functools.partial(self._drop, group, weakref.ref(call), indices))
            for index, result in zip(indices, witnessed(witness, *[results[index] for index in indices])):
                results[index] = result

    def _drop(self, group: Group, reference: "weakref.ref[SavedCall]", indices: list[int]) -> None:
        if (call := reference()) is not None:
            call.dropped = call.dropped.union(indices)
            if call.used and not self._outlives(group, call):
                call.release()

    def add(self, spec: BackwardSpec) -> LoadedBackward:
        self._backwards.setdefault(spec.request, []).append(backward := LoadedBackward(spec, self.spec.level))
        return backward

    def _choose(
        self,
        call: SavedCall,
        grads: Gradients,
        complete: frozenset[int],
        wanted: tuple[bool, ...] | None,
        targets: tuple[int, ...] = (),
    ) -> tuple[LoadedBackward, Loaded]:
        """The backward for these gradients, traced now if none fits, and what it has loaded."""
        kinds: list[type | None] = []
        tangents, batched, tracked, autocast = [], False, None, None
        for grad, order in zip(grads, self.spec.orders):
            if grad is None:
                kinds.append(None)
                continue
            is_plain = type(grad) is torch.Tensor or not is_wrapper(grad)
            kinds.append(torch.Tensor if is_plain else type(grad))
            tangents.append(support.conform(grad, order) if is_plain else grad)
            batched = batched or autograd.is_batched(grad)
        if torch.is_grad_enabled():
            tracked = tuple([grad is not None and grad.requires_grad for grad in grads])
        if autograd.any_autocast():
            autocast = tuple(torch.is_autocast_enabled(on) and torch.get_autocast_dtype(on) for on in ("cpu", "cuda"))
        swapped = call.swapped() if call.originals else ()
        precisions, finds_nan = global_state.float32_precisions(), global_state.checks_for_nan()
        # A plain tuple equals the `Request`, and is quicker to make.
        key = tuple(kinds), tracked, wanted, autocast, batched, complete, targets, swapped, precisions, finds_nan
        for backward in self._backwards.get(key, ()):
            if loaded := backward.load(call, tangents):
                break
        else:
            if call.released and any(any(reach) for reach, kind in zip(self.spec.reach, kinds) if kind):
                raise RuntimeError(_FREED)
            inputs = [*map(call.original, range(len(call.args)))] if self._has_python and not call.released else []
            real = RealBackward(self.spec.number, Request(*key), grads, call.context, inputs)
            backward, loaded = self._obtain(real, call, tangents)
        if backward.spec.holders & call.spent:
            raise RuntimeError(_FREED)
        return backward, loaded

    def _obtain(self, real: RealBackward, call: SavedCall, tangents: Gradients) -> tuple[LoadedBackward, Loaded]:
        with self._lock:
            for spec in self._compiler.known(real):
                if loaded := (backward := LoadedBackward(spec, self.spec.level)).load(call, tangents):
                    self._backwards.setdefault(spec.request, []).append(backward)
                    return backward, loaded
            backward = self.add(self._compiler.trace(real))
        if not (loaded := backward.load(call, tangents)):
            raise RuntimeError("this backward pass assumes sizes or aliasing that its forward did not have")
        return backward, loaded

    def gradients_at(self, ctx: Any, grads: Gradients, complete: frozenset[int], targets: tuple[int, ...]) -> Gradients:
        """The gradients of some outputs, from those of the outputs computed from them."""
        if ctx.call.packed:
            ctx.call.unpack(_unpacked(ctx))
        backward, (bound, _) = self._choose(ctx.call, grads, complete, None, targets)
        saved = _saved(ctx, backward.spec)
        return (backward.run or self._compile(backward))(ctx.call, saved, bound)[0]

    def backward(self, ctx: Any, grads: Gradients) -> Gradients:
        call, group, spec = ctx.call, ctx.group, self.spec
        if call.packed:
            call.unpack(_unpacked(ctx))
        complete: frozenset[int] = frozenset()
        if len(grads) != len(spec.reach):
            collected = collect(ctx, group.layers[-1], grads)
            grads, complete = collected.grads, collected.complete
            del call.collected[autograd.running_pass()]
        wanted = None
        if spec.edges and (self._has_python or torch.is_grad_enabled()):
            nodes = dict(zip(group.edges, [node for node, _ in ctx.next_functions]))
            wanted = tuple([nodes.get(i) is not None and autograd.will_run(nodes[i]) for i in range(spec.edges)])
        backward, (bound, commit) = self._choose(call, grads, complete, None if not wanted or all(wanted) else wanted)
        saved = _saved(ctx, backward.spec)
        if last := not autograd.graph_is_retained() and not call.released:
            call.spent |= backward.spec.holders
            if final := not self._outlives(group, call):
                ctx.maybe_clear_saved_tensors()
            elif call.saved is None:
                call.keep(saved or _unpacked(ctx))
        try:
            # This may empty `saved`, so that each tensor is freed after its last use.
            gradients, extras = (backward.run or self._compile(backward))(call, saved, bound)
            if commit is not None:
                commit(extras)
        finally:
            if last:
                call.used = True
                if final or not self._outlives(group, call):
                    call.release()
        return (gradients if len(spec.groups) == 1 else [gradients[position] for position in group.edges]) or [None]

    def _outlives(self, group: Group, call: SavedCall) -> bool:
        """Whether eager could still run a backward that needs this call's state, from one output or another."""
        for layer in group.layers:
            for index in layer:
                holders, python = self.spec.reach[index]
                if (holders or python) and index not in call.dropped and not holders & call.spent:
                    return True
        return False

    def _compile(self, backward: LoadedBackward) -> Callable[..., tuple[Gradients, Sequence[object]]]:
        with self._lock:
            if backward.run is None:
                spec, compiled = backward.spec, self._compiler.compile(backward.spec)
                following = spec.following and Derivative(spec.following, self.wrapper, self._compiler, self._lock)
                # A graph whose results will be differentiated must not reuse the memory of its inputs.
                graph = (not following and compiled.consume) or (lambda inputs: compiled.run(*inputs))
                backward.run = define(spec.run, **_HELPERS, graph=graph, derivative=following)
        return backward.run


def _saved(ctx: Any, spec: BackwardSpec) -> list[torch.Tensor]:
    return list(ctx.call.saved if ctx.call.saved is not None else _unpacked(ctx) if spec.reads_saved else ())


def _unpacked(ctx: Any) -> Sequence[torch.Tensor]:
    if (expected := ctx.call.layouts) is None:
        return ctx.saved_tensors
    return [layouts.fit(*pair, ctx.derivative.wrapper.with_offsets) for pair in zip(ctx.saved_tensors, expected)]
