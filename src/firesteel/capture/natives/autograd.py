"""Autograd inside a trace: custom functions, hooks, `backward()`, and checkpointing."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.utils.checkpoint

from firesteel.capture import twins, values
from firesteel.capture.breaks import Break, Raised, title
from firesteel.capture.natives.table import Args, Kwargs, members, native, python
from firesteel.capture.natives.tensor_calls import read_grad
from firesteel.capture.tensors import failed
from firesteel.interpreter import MISSING, Call
from firesteel.torch_private import capture as private
from firesteel.torch_private import transforms

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer


def recorded(tracer: Tracer, what: str, method: Any, *args: Any) -> Any:
    """Call the recorder. What fails there is left to fail for real."""
    tracer.note_source()
    try:
        return tracer.tensors.lift(method(*args))
    except Exception as error:
        raise failed(what, error) from error


@native("torch._C._FunctionBase.apply")  # in newer versions of PyTorch
@python("torch.autograd.function", "Function.apply")
def _apply(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    cls, tensors = args[0], tracer.tensors
    if cls is torch.utils.checkpoint.CheckpointFunction and len(args) > 2 and not (kwargs or transforms.are_active()):
        return _reentrant_checkpoint(tracer, *args[1:])
    for name in ("forward", "setup_context", "backward", "vjp", "jvp", "vmap", "generate_vmap_rule"):
        entry = tracer.class_attribute(cls, name)
        if name in ("backward", "vjp") and not tracer.heap.is_old(entry):  # its closure is new on each call
            tracer.backward_roots.setdefault(id(getattr(cls, name)), (getattr(cls, name), tracer.step()))

    def lower(arg: Any) -> Any:
        if values.is_tensor(arg) and tensors.overriding((arg,)) and not tensors.is_wrapper(tensors.fake(arg)):
            raise Break("unsupported-tensor", f"{title(cls)} is given a subclass with __torch_function__")
        return tensors.fake(arg) if values.is_tensor(arg) else arg

    lowered = tuple(map(lower, args[1:])), {name: lower(arg) for name, arg in kwargs.items()}
    return recorded(tracer, f"{title(cls)}.apply", tracer.recorder.apply, cls, *lowered)


@python("torch.autograd.function", "FunctionMeta.__init__")
def _define_function(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """It changes only the new class, and a counter that names it."""
    return tracer.real(function, *args, **kwargs)


@native("torch._C._FunctionBase.*")
def _context_method(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    raise Break("autograd-state", f"{title(function)} works on the real autograd graph")


@python("torch._tensor", "Tensor.register_hook")
def _register_hook(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, hook = args
    if not tracer.tensors.is_fake(tensor):
        return _after_the_graph(tracer, function, (tensor, hook), {})
    tracer.backward_roots.setdefault(id(hook), (hook, tracer.step()))
    recorded(tracer, "Tensor.register_hook", tracer.recorder.add_hook, tensor, hook)
    return tracer.heap.make_opaque("the handle of a hook")


@python("torch._tensor", "Tensor.register_post_accumulate_grad_hook")
@native(*members("torch._C.TensorBase", "retain_grad"))
def _after_the_graph(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A change to the real autograd graph is an effect, unless the tensor is written or differentiated before then."""
    fake = tracer.tensors.fake(args[0])
    if (
        kwargs
        or not fake.requires_grad
        or (function.__name__ == "register_post_accumulate_grad_hook" and not fake.is_leaf)
    ):
        raise Break("operator-error", f"Tensor.{function.__name__} does not apply to this tensor")
    tracer.tensors.late_changes.append((fake, private.version(fake), tracer.step()))
    handle = None if function.__name__ == "retain_grad" else tracer.heap.make_opaque("the handle of a hook")
    tracer.heap.effect(function, *args, result=handle)
    return handle


@python("torch.utils.hooks", "BackwardHook._apply_on_tensors")
def _module_backward_hooks(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return Call(twins.tap_module_gradients, args, kwargs)


@python("torch.autograd", "_make_grads")
def _given_gradients(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The recorder checks them, and fills in the missing ones."""
    return MISSING if args[2] else args[1]


@python("torch.autograd.graph", "_engine_run_backward")
def _run_backward(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    tracer.tensors.require_late_changes_hold(differentiating=True)
    roots, gradients, retain_graph, create_graph, inputs, *rest = tracer.tensors.lower(args)
    allow_unused = bool(rest[0] if rest else kwargs.get("allow_unreachable"))
    options = retain_graph, create_graph
    if not kwargs.get("accumulate_grad"):
        found = recorded(
            tracer, "autograd.grad", tracer.recorder.backward, roots, gradients, inputs, *options, allow_unused
        )
        return Call(twins.run_hooks, (_with_hooks(tracer, zip(tracer.tensors.lift(inputs), found)),))
    if transforms.are_active():
        raise Break("operator-error", "backward() is called inside a torch.func transform")
    found = recorded(tracer, "backward", tracer.recorder.backward, roots, gradients, inputs or None, *options, True)
    pairs = zip(tracer.tensors.lift(inputs), found) if inputs else found
    reached = [(leaf, gradient) for leaf, gradient in pairs if gradient is not None]
    for leaf, _ in reached:
        read_grad(tracer, leaf)
    return Call(twins.accumulate, (_with_hooks(tracer, reached), create_graph, bool(inputs)))


def _with_hooks(tracer: Tracer, pairs: Any) -> tuple[tuple[Any, Any, bool], ...]:
    """Each tensor and its gradient, and whether its hooks are still to run: those of a fake have run already."""
    return tuple((tensor, gradient, not tracer.tensors.is_fake(tensor)) for tensor, gradient in pairs)


@contextlib.contextmanager
def without_side_effects(tracer: Tracer, where: str, idempotent_allowed: bool = False) -> Iterator[None]:
    effects = tracer.heap.effects
    before = len(effects)
    yield
    calls = [effect.call for effect in effects[before:]]
    if not (_are_idempotent(calls) if idempotent_allowed else not calls):
        raise Break("repeated-side-effect", f"{where} has a Python side effect")


def _are_idempotent(calls: list[Call]) -> bool:
    """Whether making the calls again changes nothing: they leave flags set to constants, or put back what they set."""
    last: dict[tuple[int, object], object] = {}
    open_variables = 0
    for call in calls:
        if call.function is contextvars.ContextVar.set or call.function is contextvars.ContextVar.reset:
            open_variables += 1 if call.function is contextvars.ContextVar.set else -1
        elif getattr(call.function, "__name__", "") in ("__setitem__", "__setattr__", "__set__"):
            owner, key, value = call.args
            last[id(owner), key if type(key) is str else id(key)] = value
        elif not isinstance(call.function, functools._lru_cache_wrapper):  # which logs only once
            return False
    return not open_variables and all(map(_is_flag, last.values()))


def _is_flag(value: Any) -> bool:
    return type(value) in values.SINGLETONS or values.has_fixed_identity(value)


@python("torch.utils.checkpoint", "checkpoint")
def _checkpoint(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("use_reentrant") is not False:
        return MISSING  # It checks its arguments, and applies `CheckpointFunction`.
    kwargs = dict(kwargs)
    preserves_draws = kwargs.get("preserve_rng_state", True) is True
    options = {name: kwargs.pop(name, None) for name in twins.CHECKPOINT_OPTIONS}
    return _recomputed(tracer, preserves_draws, (options["context_fn"], *args), kwargs)


def _reentrant_checkpoint(tracer: Tracer, function: Any, preserves_draws: object, *args: Any) -> Any:
    tracer.real(tracer.run, torch.utils.checkpoint.check_backward_validity, (args,))
    if any(values.is_tensor(arg) and tracer.tensors.fake(arg).requires_grad for arg in args):
        return _recomputed(tracer, preserves_draws is True, (None, function, *args), {})
    return Call(twins.without_grad, (function, *args))


def _recomputed(tracer: Tracer, preserves_draws: bool, args: Args, kwargs: Kwargs) -> Any:
    """Checkpointing is a tag: the partitioner does the recomputing."""
    call = functools.partial(tracer.run, twins.checkpointed, args, kwargs)
    if not torch.is_grad_enabled():
        return tracer.real(call)
    if transforms.why_hooks_are_refused() is not None:
        raise Break("operator-error", "checkpoint is called inside a transform that takes gradients")
    with without_side_effects(tracer, "a checkpointed function, which eager runs twice,", idempotent_allowed=True):
        drawn = len(tracer.recorder.tape.drawing)
        try:
            result = tracer.recorder.checkpoint(call)
        except Exception as error:
            raise Raised(error) from None
    if not preserves_draws and len(tracer.recorder.tape.drawing) > drawn:
        raise Break(
            "autograd-state", "a checkpoint with preserve_rng_state=False draws other random numbers in backward"
        )
    return result


@python("torch.utils.checkpoint", "create_selective_checkpoint_contexts")
def _selective_contexts(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A policy chooses between saving and recomputing, which changes no value."""
    return Call(twins.no_contexts, ())
