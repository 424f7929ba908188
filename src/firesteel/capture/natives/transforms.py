"""`torch.func` and forward-mode autodiff.

The trace really enters each transform, and PyTorch applies it to the fakes. The recorder sits below the transforms, so
it sees only the plain operators that they turn the program into.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from firesteel.capture import breaks, modes, twins, values
from firesteel.capture.breaks import Break, title
from firesteel.capture.natives.table import Args, Kwargs, members, native, python
from firesteel.capture.natives.torch_state import uses
from firesteel.interpreter import Call
from firesteel.torch_private import transforms

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_NATIVE, _PREDISPATCH = "torch._C._functorch", "torch._functorch.predispatch"
_ENTERING = " ".join(transforms.LEVELS)
_LEAVING = " ".join(name for name, _, _ in transforms.LEVELS.values())
_ON_TENSORS = "_add_batch_dim _remove_batch_dim _wrap_for_grad _unwrap_for_grad _unwrap_batched unwrap_if_dead"


@native(*members(_NATIVE, _ENTERING), "torch._C._enter_dual_level")
@python(_PREDISPATCH, _ENTERING)
def _enter_level(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A break inside a transform is taken at the call that entered it, which then runs uncompiled."""
    leaving, enter, leave = transforms.LEVELS[function.__name__]
    level = tracer.real(enter, *tracer.tensors.lower(args))
    step = breaks.outermost_library_call(tracer.machines[0].frames, scaffolding=())
    scope = modes.Scope(leaving, tracer.step() if step is None else step)
    scope.entered.callback(leave, level)
    tracer.modes.enter_transform(scope)
    return level


@native(*members(_NATIVE, _LEAVING), "torch._C._exit_dual_level")
@python(_PREDISPATCH, _LEAVING)
def _leave_level(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    tracer.modes.leave_scope(next(name for name, _, _ in transforms.LEVELS.values() if name == function.__name__))


@native(*members(_NATIVE, f"{_ON_TENSORS} is_batchedtensor is_functorch_wrapped_tensor"))
@python(_PREDISPATCH, f"{_ON_TENSORS} _make_dual _unpack_dual")
def _wrap_or_unwrap(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if overriding := tracer.tensors.overriding(args):
        reason = f"a transform is given a {title(tracer.type_of(overriding[0]))}, which has a __torch_function__"
        raise Break("unsupported-tensor", reason)
    if function.__name__ == "_add_batch_dim" and values.is_tensor(args[0]):
        args = (args[0], tracer.concrete(args[1]) % tracer.tensors.fake(args[0]).dim(), args[2])
    return tracer.tensors.call(transforms.native_function(function.__name__), args, kwargs)


native("torch._C._is_fwd_grad_enabled", "torch._C._set_fwd_grad_enabled")(uses(modes.FORWARD_GRAD))
native(*members(_NATIVE, "get_inplace_requires_grad_allowed set_inplace_requires_grad_allowed"))(uses(modes.NEW_LEAVES))
native(*[f"torch._C._autograd._saved_tensors_hooks_{verb}" for verb in ("enable", "disable")])(uses(modes.HOOKS))
native("torch._C._autograd._saved_tensors_hooks_get_disabled_error_message")(uses(modes.HOOKS))
native(f"{_NATIVE}.current_level")(uses(None))


@python(_PREDISPATCH, "lazy_load_decompositions")
@python("torch.autograd.forward_ad", "_maybe_load_decompositions")
def _load_rules(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """These give PyTorch rules that it lacks at start, once, as an import would."""
    with transforms.suspended():
        return tracer.real(function)


@python("torch._functorch.eager_transforms", "_autograd_grad")
def _gradients(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return Call(twins.gradients_or_zeros, args, kwargs)


@python("torch._vmap_internals", "_vmap")
def _older_vmap(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return Call(twins.older_vmap, args, kwargs)
