"""Plain Python that is interpreted in place of parts of PyTorch. It also works when it runs for real."""

import contextlib
import operator
from typing import Any

import torch

from firesteel.torch_private import capture as private
from firesteel.torch_private import transforms

CHECKPOINT_OPTIONS = ("use_reentrant", "context_fn", "determinism_check", "debug", "early_stop", "preserve_rng_state")


class OverridesOff:
    """The context managers that switch `__torch_function__` off, for subclasses or for modes too."""

    def __init__(self, subclasses_only: bool) -> None:
        self.subclasses_only = subclasses_only

    def __enter__(self) -> None:
        self.previous = private.torch_function_state()
        if not self.subclasses_only:
            private.set_torch_function_state(private.TORCH_FUNCTION_OFF)
        elif self.previous == private.TORCH_FUNCTION_ON:
            private.set_torch_function_state(private.SUBCLASSES_OFF)

    def __exit__(self, *details: Any) -> None:
        private.set_torch_function_state(self.previous)


def enter_device(device: torch.device) -> torch.device:
    private.push_function_mode(private.device_mode(device))
    return device


def exit_device(device: torch.device) -> None:
    private.pop_function_mode()


def run_hooks(gradients: tuple[tuple[torch.Tensor, Any, bool], ...]) -> tuple[Any, ...]:
    """Pass each gradient through the hooks of its tensor, where those are still to run."""
    results = []
    for tensor, gradient, pending in gradients:
        if pending and gradient is not None:
            for hook in private.tensor_hooks(tensor):
                changed = hook(gradient)
                gradient = gradient if changed is None else changed
        results.append(gradient)
    return tuple(results)


def accumulate(gradients: tuple[tuple[torch.Tensor, Any, bool], ...], create_graph: bool, shared: bool) -> None:
    """What autograd does at the leaves. `shared` gradients may alias one another."""
    with torch.set_grad_enabled(create_graph):
        for (leaf, original, pending), gradient in zip(gradients, run_hooks(gradients)):
            if leaf.grad is None:
                leaf.grad = torch.empty_like(leaf).copy_(gradient) if shared or gradient is not original else gradient
            elif create_graph:
                leaf.grad = leaf.grad + gradient
            else:
                leaf.grad.add_(gradient)
            for hook in private.accumulation_hooks(leaf) if pending else ():
                hook(leaf)


def gradients_or_zeros(
    outputs: Any, inputs: Any, grad_outputs: Any = None, retain_graph: bool = False, create_graph: bool = True
) -> tuple[torch.Tensor, ...]:
    """The backward pass of `torch.func`, whose own version imports Dynamo to switch it off."""
    seeds = [None] * len(outputs) if grad_outputs is None else grad_outputs
    roots = [index for index, output in enumerate(outputs) if output.requires_grad]
    found: Any = [None] * len(inputs)
    if roots:
        outputs, seeds = [outputs[index] for index in roots], [seeds[index] for index in roots]
        found = torch.autograd.grad(outputs, inputs, seeds, retain_graph, create_graph, allow_unused=True)
    return tuple([torch.zeros_like(x) if gradient is None else gradient for x, gradient in zip(inputs, found)])


def older_vmap(function: Any, in_dims: Any = 0, out_dims: Any = 0, allow_none_pass_through: bool = False) -> Any:
    """The `vmap` behind `is_grads_batched=True` and `vectorize=True`. Its function may return None for a tensor."""

    def batched(*args: Any) -> Any:
        found = []

        def tensors_only(*samples: Any) -> list[torch.Tensor]:
            found.append(private.tree_flatten(function(*samples)))
            return [result for result in found[0][0] if result is not None]

        stacked = iter(torch.vmap(tensors_only, in_dims, out_dims)(*args))
        results, structure = found.pop()
        return structure.unflatten([None if result is None else next(stacked) for result in results])

    return batched


class Tap(torch.autograd.Function):
    """The identity, with the hooks that PyTorch would hang on an autograd node called from its backward."""

    @staticmethod
    def forward(ctx: Any, node: "TapNode", *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.node, ctx.kinds = node, [(t.shape, t.dtype, t.device, t.requires_grad) for t in tensors]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[t for t in tensors if not t.requires_grad])
        return tensors

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        outgoing = tuple(
            torch.zeros(size, dtype=dtype, device=device) if needed and gradient is None else gradient
            for gradient, (size, dtype, device, needed) in zip(incoming, ctx.kinds)
        )
        for hook in ctx.node.hooks:
            changed = hook(outgoing, incoming)
            outgoing = outgoing if changed is None else changed
        return None, *outgoing


class TapNode:
    def __init__(self) -> None:
        self.hooks: list[Any] = []

    def register_hook(self, hook: Any) -> None:
        self.hooks.append(hook)


def tap_module_gradients(owner: Any, add_hooks: Any, values: tuple[Any, ...]) -> tuple[Any, Any]:
    """A module's full backward hooks, without reaching for the real autograd graph."""
    places = [index for index, value in enumerate(values) if isinstance(value, torch.Tensor)]
    if not torch.is_grad_enabled() or not any(values[index].requires_grad for index in places):
        return values, None
    node = TapNode()
    add_hooks(node)
    tapped = dict(zip(places, Tap.apply(node, *[values[index] for index in places])))
    items = [tapped.get(index, value) for index, value in enumerate(values)]
    return tuple(items) if type(values) is tuple else type(values)(*items), places


def group_tensors(lists: list[list[Any]], with_indices: bool) -> dict[Any, tuple[list[list[Any]], list[int]]]:
    """Parallel lists of tensors, split by the device and dtype of the first list's. Empty lists stay empty."""
    groups: dict[Any, tuple[list[list[Any]], list[int]]] = {}
    for index, first in enumerate(lists[0]):
        parts, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
        for part, tensors in zip(parts, lists):
            if tensors:
                part.append(tensors[index])
        if with_indices:
            indices.append(index)
    return groups


def checkpointed(context_fn: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.nullcontext() if context_fn is None else context_fn()[0]:
        return function(*args, **kwargs)


def without_grad(function: Any, /, *args: Any) -> Any:
    with torch.no_grad():
        return function(*args)


def no_contexts() -> tuple[Any, Any]:
    return contextlib.nullcontext(), contextlib.nullcontext()


def cond_arguments(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> tuple[Any, Any, Any, Any]:
    return pred, true_fn, false_fn, operands


def cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    if isinstance(pred, torch.Tensor) and transforms.is_batched(pred):
        return cond_of_each(pred, true_fn, false_fn, operands)
    return true_fn(*operands) if pred else false_fn(*operands)


def cond_of_each(pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    """Under `vmap` the samples differ, so PyTorch runs both branches for all of them."""
    (if_true, structure), (if_false, other) = (private.tree_flatten(fn(*operands)) for fn in (true_fn, false_fn))
    if structure != other or any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in zip(if_true, if_false)):
        raise RuntimeError("the branches of torch.cond return unlike values")
    return structure.unflatten([torch.where(pred.reshape(()) != 0, a, b) for a, b in zip(if_true, if_false)])


def while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    while cond_fn(*carried_inputs):
        carried_inputs = body_fn(*carried_inputs)
    return tuple(carried_inputs)


def scan(_: object, function: Any, init: Any, xs: Any, additional_inputs: Any) -> Any:
    """The operator behind `scan`, one round at a time."""
    rounds = []
    for index in range(xs[0].shape[0]):
        results, structure = private.tree_flatten(function(*init, *[x[index] for x in xs], *additional_inputs))
        init = results[: len(init)]
        rounds.append(results[len(init) :])
    return structure.unflatten([*init, *[None if rows[0] is None else torch.stack(rows) for rows in zip(*rounds)]])


def map_rows(_: object, function: Any, xs: Any, others: Any) -> Any:
    return scan(None, function, (), xs, others)


def associative_scan(combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise") -> Any:
    """A pointwise function combines whole slices, in log2(n) rounds. Any other takes one step at a time."""
    leaves, structure = private.tree_flatten(xs)
    leaves = [leaf.flip(dim) if reverse else leaf for leaf in leaves]
    length = leaves[0].shape[dim]

    def combine(left: list[Any], right: list[Any]) -> list[Any]:
        return private.tree_flatten(combine_fn(structure.unflatten(left), structure.unflatten(right)))[0]

    if combine_mode == "pointwise":
        gap = 1
        while gap < length:
            tails = combine(*[[leaf.narrow(dim, start, length - gap) for leaf in leaves] for start in (0, gap)])
            leaves = [torch.cat([leaf.narrow(dim, 0, gap), tail], dim) for leaf, tail in zip(leaves, tails)]
            gap *= 2
    else:
        states = [[leaf.select(dim, 0) for leaf in leaves]]
        for index in range(1, length):
            states.append(combine(states[-1], [leaf.select(dim, index) for leaf in leaves]))
        leaves = [torch.stack(column, dim) for column in zip(*states)]
    return structure.unflatten([leaf.flip(dim) if reverse else leaf for leaf in leaves])


# Uncompiled, PyTorch's own versions of these start torch.compile.
STARTING_DYNAMO = frozenset(
    (f"torch._higher_order_ops.{name}", name) for name in ("cond", "while_loop", "associative_scan", "scan", "map")
)
"""The functions that, called natively, compile what they are given with Dynamo."""

EAGER_CONTROL_FLOW = {
    ("torch._higher_order_ops.cond", "cond"): cond,
    ("torch._higher_order_ops.while_loop", "while_loop"): while_loop,
    ("torch._higher_order_ops.associative_scan", "associative_scan"): associative_scan,
    ("torch._higher_order_ops.utils", "_maybe_compile_and_run_fn"): operator.call,
    ("torch._higher_order_ops.scan", "ScanOp.__call__"): scan,
    ("torch._higher_order_ops.map", "MapImpl.__call__"): map_rows,
}


def call_method(receiver: Any, name: str, *args: Any) -> Any:
    return getattr(receiver, name)(*args)
