"""Meshes, process groups, DTensor's API, and the engines that train in many processes."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import sharding
from firesteel.capture.breaks import Break, unknown_native
from firesteel.capture.natives.stdlib import query
from firesteel.capture.natives.table import Args, Kwargs, native, python
from firesteel.core.collectives import REGATHERED
from firesteel.interpreter import MISSING, Call
from firesteel.torch_private import distributed as private
from firesteel.torch_private import torchscript
from firesteel.torch_private.controls import call_module

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_DTENSOR = "torch.distributed.tensor._api"

python("torch.distributed.device_mesh", "DeviceMesh.get_group DeviceMesh.get_local_rank DeviceMesh.get_rank")(query)
python("torch.distributed.device_mesh", "DeviceMesh.size DeviceMesh.ndim DeviceMesh.shape")(query)
python("torch.distributed.distributed_c10d", "_get_default_group _WorldMeta.WORLD")(query)


@native(*(f"torch.distributed.tensor.placement_types.{name}.__call__" for name in ("Replicate", "Shard", "Partial")))
def _placement_call(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    result = tracer.real(function, *map(tracer.concrete, args), **{k: tracer.concrete(v) for k, v in kwargs.items()})
    return tracer.heap.fresh(result, Call(function, args, kwargs))


@native("torch._C._distributed.*", "torch._C._distributed_c10d.*")
@native("instancemethod.__call__", "pybind11_builtins.pybind11_object.__new__")
def bound_in_cpp(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The methods of placements, which are values, and the read-only ones of process groups."""
    name = function.__name__
    receiver = args[1] if name == "__get__" else args[0] if args else None
    cls: Any = receiver if name == "__new__" else type(receiver)
    if cls in torchscript.CALLABLES and type(function).__name__ == "instancemethod":  # taken from its class
        return Call(function.__func__, args, kwargs)
    if private.is_placement(cls):
        return _placement_call(tracer, function, args, kwargs)
    if private.is_process_group(cls):
        if name == "__get__":
            return tracer.heap.fresh(tracer.real(function, *args), Call(function, args))
        if name in ("", "size", "rank") and len(args) == 1:  # A property's getter has no name.
            return tracer.observe(function, receiver, exact=True)
    raise unknown_native(function)


@python("torch.distributed._functional_collectives", "_are_we_tracing")
def _tracing(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Functional collectives then wait for their results at once, instead of returning a tensor that waits later."""
    return True


@python(_DTENSOR, "DTensor.from_local DTensor.to_local DTensor.redistribute DTensor.full_tensor")
@python(_DTENSOR, "DTensor.placements DTensor.device_mesh")
def _dtensor_api(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """These depend only on their arguments, so PyTorch runs them on the fakes, and their collectives are recorded."""
    given = tracer.real(inspect.signature(function).bind, *args, **kwargs).arguments
    meshes = {name: given.pop(name) for name, value in list(given.items()) if private.is_mesh(type(value))}
    for mesh in meshes.values():
        tracer.guards.pin(mesh)
    if function.__name__ == "from_local" and (not meshes or given.get("run_check")):
        return MISSING  # It reads the ambient mesh, or compares values across ranks.

    def dtensor_call(**tensors: Any) -> Any:
        return function(**tensors, **meshes)

    result = tracer.tensors.call(dtensor_call, (), given)
    if private.is_mesh(type(result)):
        tracer.guards.pin(result)
    return result


# The engines' hooks free and fill parameters, and launch collectives on streams: they run for real.


@python("torch.distributed.fsdp._fully_shard._fsdp_state", "FSDPState._pre_forward FSDPState._post_forward")
@python("torch.distributed.fsdp._runtime_utils", "_root_pre_forward _pre_forward _post_forward")
@python("torch.nn.parallel.distributed", "DistributedDataParallel._pre_forward DistributedDataParallel._post_forward")
@python(__name__, "_before_sharded _after_sharded")
def _engine_hook(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The hooks of the compiled module itself come before and after its graph, and so are not a break in it."""
    is_call = [frame.code in _MODULE_CALLS for frame in tracer.frames() if not frame.is_twin]
    outermost = is_call[:1] == [True] and sum(is_call) == 1
    raise Break("distributed-hook", "a hook of DDP or FSDP communicates with other processes", silent=outermost)


@python("torch.nn.modules.module", "Module._wrapped_call_impl")
def _module_call(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """It makes no difference to a trace whether the module has been compiled in place."""
    plain = Call(call_module, args, kwargs)
    if tracer.guards.history.reuse_blocks and len(tracer.machines) == 1:
        instances = sum(type(origin.value) is type(args[0]) for origin in tracer.guards.origins.values())
        tracer.loops.note_module(tracer.frames(), instances, tracer.recorder.node_count)
    if len(tracer.machines) > 1 or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return plain
    if private.is_fully_sharded(type(args[0])):
        is_root = not any(frame.code in _MODULE_CALLS for frame in tracer.frames())
        if tracer.guards.history.whole_graph and (
            not is_root or tracer.observe(private.holds_sharded_modules, args[0])
        ):
            settings = tracer.observe(private.sharding_of, args[0], exact=True)
            if type(settings) is not str:
                return Call(sharding.call_gathered, (args[0], settings, is_root, args[1:], kwargs))
            if not is_root:
                raise Break("distributed-hook", f"a sharded module {settings}")
        if tracer.observe(_has_only_fsdp_hooks, args[0]):
            return Call(_call_sharded, (args[0], args[1:], kwargs))
    return Call(_call_in_a_new_graph, (function, args, kwargs)) if _bucket_is_full(tracer, args[0]) else plain


@python(sharding.__name__, "regathered")
def _regathered(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    tape = tracer.recorder.tape
    before, tape.recomputing = tape.recomputing, REGATHERED if torch.is_grad_enabled() else tape.recomputing
    try:
        return tracer.run(args[0], ())
    finally:
        tape.recomputing = before


def _has_only_fsdp_hooks(module: Any) -> bool:
    return private.only_fsdp_hooks(module) is not None


def _call_sharded(module: Any, args: Args, kwargs: Kwargs) -> Any:
    """`Module.__call__` without reading the tables of hooks, whose keys would give each block a graph of its own."""
    args, kwargs, after = _before_sharded(module, args, kwargs)
    return _after_sharded(after, module, args, module.forward(*args, **kwargs))


_MODULE_CALLS = (call_module.__code__, _call_sharded.__code__, sharding.call_gathered.__code__)


def _before_sharded(module: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs, Any]:
    before, after = private.only_fsdp_hooks(module)
    return *before(module, args, kwargs), after


def _after_sharded(hook: Any, module: Any, args: Args, result: Any) -> Any:
    return hook(module, args, result)


def _bucket_is_full(tracer: Tracer, module: Any) -> bool:
    """Whether DDP is running, and the graph so far has a bucket's worth of parameters.

    A graph gives all its gradients at once. With several, DDP reduces one's while the next is being computed.
    """
    ddp = tracer.class_attribute(torch.nn.parallel.DistributedDataParallel, private.ACTIVE_DDP)
    if ddp is None or ddp is MISSING or not torch.is_grad_enabled() or next(module.parameters(), None) is None:
        return False
    inputs: Any = (getattr(origin, "value", None) for origin in tracer.tensors.inputs)
    size = sum(value.nbytes for value in inputs if type(value) is torch.nn.Parameter and value.requires_grad)
    return size >= ddp.bucket_bytes_cap


def _call_in_a_new_graph(function: Any, args: Args, kwargs: Kwargs) -> Any:
    _end_graph()
    return function(*args, **kwargs)


def _end_graph() -> None:
    """Does nothing, but is always run for real."""


@python(__name__, "_end_graph")
def _cut(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    raise Break("distributed-hook", "the graph ends with one of DDP's buckets", silent=True)
