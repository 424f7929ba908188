"""PyTorch's autograd on the fakes: custom Functions, and backward passes inside the graph."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from firesteel.core.trees import leaves
from firesteel.torch_private import autograd, global_state, transforms
from firesteel.tracing.recording.errors import Unsupported
from firesteel.tracing.recording.inputs import is_history
from firesteel.tracing.recording.memory import has_value, value_of

if TYPE_CHECKING:
    # A circle of types only: the recorder calls this module, and passes itself.
    from firesteel.tracing.recording.recorder import Recorder

Function = torch.autograd.Function


def stand_in(rec: "Recorder", function: Any) -> Any:
    """A Function like the user's, whose Python goes through the recorder's host."""

    def through_host(name: str) -> Any:
        return staticmethod(lambda *args: rec.callback(getattr(function, name), args, {}))

    names = ("forward", "setup_context", "jvp", "vmap")
    methods = {name: through_host(name) for name in names if getattr(function, name) is not getattr(Function, name)}
    methods["backward"] = staticmethod(functools.partial(_backward, rec, function))
    return type(function.__name__, (Function,), {**methods, "generate_vmap_rule": function.generate_vmap_rule})


def _backward(rec: "Recorder", function: Any, ctx: Any, *grads: Any) -> Any:
    """Runs a Function's backward in the host. What a trace does to `ctx` is undone for the next trace."""
    block, attributes = rec.tape.block, vars(transforms.contexts_in(ctx)[-1])
    state = dict(attributes)

    def restore() -> None:
        attributes.clear()
        attributes.update(state)

    if block.backward:
        block.undo.append(restore)
    rule = function.backward if function.vjp is Function.vjp else function.vjp
    given = (list(grads),) if getattr(function, "boxed_grads_call", False) else grads
    return rec.callback(rule, (ctx, *given), {})


def adopt_registered_backward(rec: "Recorder", results: Any) -> None:
    """Sends the Python that `register_autograd` gave an operator through the host, so that what it reads is guarded."""
    for result in leaves(results):
        node = result.grad_fn if isinstance(result, torch.Tensor) else None
        if isinstance(node, autograd.FunctionNode) and autograd.is_registered_formula(node):
            vars(node)["apply"] = functools.partial(_backward, rec, autograd.function_of(node), node)


def positional_arguments(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    if function.setup_context is Function.setup_context:
        if not kwargs:
            return args
        bound = inspect.signature(function.forward).bind(None, *args, **kwargs)
        rest = bound.args[1:]
    else:
        bound = inspect.signature(function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        rest = bound.args
    if bound.kwargs:
        raise Unsupported("unsupported-operator", f"{function.__name__}.apply is given keyword-only arguments")
    return rest


def edge_of(tensor: torch.Tensor) -> torch.autograd.graph.GradientEdge:
    """Where the gradient of `tensor` flows."""
    if (node := tensor.grad_fn) is not None:
        return torch.autograd.graph.GradientEdge(node, tensor.output_nr)
    with transforms.suspended(), torch.inference_mode(False), torch.enable_grad():
        probe = _Probe.apply(tensor, torch.empty)  # In torch 2.11, a node lives only as long as its result.
    return torch.autograd.graph.GradientEdge(probe.grad_fn.next_functions[0][0], 0)


class _Probe(torch.autograd.Function):
    """Reaches a leaf's accumulator without running an operator on the leaf."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, make: Callable[..., torch.Tensor]) -> torch.Tensor:
        return make(0)


def reachable(starts: Iterable[Any], stops: Container[object] = ()) -> set[Any]:
    """The autograd nodes that a backward pass from `starts` can come to. It goes no further than `stops`."""
    seen: set[Any] = set()
    pending = list(starts)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if node not in stops and not is_history(node):
                pending += [following for following, _ in node.next_functions]
    return seen


def holders(nodes: Iterable[Any]) -> frozenset[Any]:
    """Those autograd nodes that hold saved tensors, and so can run only once unless the graph is retained."""
    return frozenset(node for node in nodes if next(autograd.saved_tensors(node), None) is not None)


@contextlib.contextmanager
def finding_nan(rec: "Recorder", nodes: Iterable[Any], wanted: bool) -> Iterator[None]:
    """Anomaly mode's test of each node's results needs their values, so the graph asserts it in the engine's place."""

    def check(name: str, results: Sequence[torch.Tensor | None], _: object) -> None:
        for position, result in enumerate(results):
            if result is not None:
                message = f"Function '{name}' returned nan values in its {position}th output."
                rec.check(result.detach().isnan().any().logical_not(), message)

    with contextlib.ExitStack() as stack:
        if global_state.anomaly_mode():
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
        for node in nodes if wanted else ():
            stack.enter_context(node.register_hook(functools.partial(check, node.name())))
        yield


def backward(
    rec: "Recorder",
    roots: Sequence[torch.Tensor],
    grads: Sequence[Any] | None,
    inputs: Sequence[torch.Tensor] | None,
    retain: bool,
    create: bool,
    allow_unused: bool,
) -> tuple[Any, ...]:
    seeds = [_seed(rec, i, root, grad) for i, (root, grad) in enumerate(zip(roots, grads or [None] * len(roots)))]
    if inputs is not None and all(map(transforms.is_wrapped, roots)):  # The graph is a transform's own.
        return autograd.run_engine(roots, seeds, inputs, retain, create, allow_unused)
    nodes = reachable(edge_of(root).node for root in roots)
    histories = {node for node in nodes if is_history(node)}
    if not retain:
        rec.freed |= holders(nodes)
    if inputs is not None:
        outside = {t.fake: t.grad_fn for t in rec.inputs.tensors}
        if any(t in outside and histories - {outside[t]} for t in inputs):
            raise Unsupported("unsupported-operator", "a gradient may depend on how an input was computed")
        with finding_nan(rec, nodes, global_state.checks_for_nan()):
            return autograd.run_engine(roots, seeds, inputs, retain, create, allow_unused)
    if histories:
        raise Unsupported("unsupported-operator", "backward() would run past an input that is not a leaf")
    leaves = [node.variable for node in nodes if isinstance(node, autograd.AccumulateGrad)]
    leaves.sort(key=lambda leaf: value_of(leaf).storage.node.serial if has_value(leaf) else 0)
    with finding_nan(rec, nodes, global_state.checks_for_nan()):
        found = autograd.run_engine(roots, seeds, leaves, retain, create, True)
    with torch.set_grad_enabled(create):
        return tuple((leaf, _as_accumulated(leaf, grad)) for leaf, grad in zip(leaves, found) if grad is not None)


def _seed(rec: "Recorder", index: int, root: torch.Tensor, grad: Any) -> torch.Tensor:
    if not root.requires_grad:
        raise RuntimeError(f"element {index} of tensors does not require grad and does not have a grad_fn")
    if grad is not None:
        if grad.shape != root.shape:
            raise RuntimeError(f"Mismatch in shape: grad_output[{index}] is {grad.shape} and its output {root.shape}")
        return grad
    if rec.decide(root.numel() != 1):
        raise RuntimeError("grad can be implicitly created only for scalar outputs")
    if not root.dtype.is_floating_point:
        raise RuntimeError(f"grad can be implicitly created only for real scalar outputs but got {root.dtype}")
    return torch.ones_like(root)


def _as_accumulated(leaf: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """A copy with the strides of a dense leaf, and otherwise contiguous."""
    if not (has_value(leaf) and has_value(grad)):
        return grad.clone()
    spec = value_of(leaf).spec
    wanted = spec if spec.is_dense() else spec.dense()
    if value_of(grad).spec.same_layout(wanted):
        return grad.clone()
    return grad.new_empty_strided(wanted.sizes, wanted.strides).copy_(grad)
