"""Operators that take functions: structured control flow, and the forms that Dynamo's graphs give to autograd."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.utils.checkpoint

from firesteel.capture import twins, values
from firesteel.capture.natives.autograd import recorded, without_side_effects
from firesteel.capture.natives.table import Args, Kwargs, python
from firesteel.interpreter import MISSING, Call
from firesteel.torch_private import transforms

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer


def _subgraph(tracer: Tracer, function: Any, others: Args = ()) -> Any:
    def traced(*operands: Any) -> Any:
        with without_side_effects(tracer, "the body of a cond, while_loop, scan or map"):
            return tracer.tensors.lower_result(tracer.run(function, (*map(tracer.tensors.lift, operands), *others)))

    return traced


@python("torch._higher_order_ops.cond", "cond")
def _cond(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    predicate, true_fn, false_fn, operands = tracer.real(twins.cond_arguments, *args)
    if not (values.is_tensor(predicate) or type(predicate) in values.SYMBOLS):
        return Call(twins.cond, (predicate, true_fn, false_fn, operands))
    if values.is_tensor(predicate) and transforms.is_batched(tracer.tensors.fake(predicate)):
        with without_side_effects(tracer, "a function given to torch.cond"):
            return tracer.run_whole("torch.cond", twins.cond_of_each, (predicate, true_fn, false_fn, operands), {})
    predicate, operands = tracer.tensors.fake(predicate), tuple(tracer.tensors.lower_result(operands))
    branches = _subgraph(tracer, true_fn), _subgraph(tracer, false_fn)
    return recorded(tracer, "torch.cond", tracer.recorder.cond, predicate, *branches, operands)


@python("torch._higher_order_ops.associative_scan", "associative_scan")
def _associative_scan(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return Call(twins.associative_scan, args, kwargs)


@python("torch._higher_order_ops.while_loop", "while_loop")
def _while_loop(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    cond_fn, body_fn, carried = args
    parts = _subgraph(tracer, cond_fn), _subgraph(tracer, body_fn), tuple(tracer.tensors.lower_result(carried))
    return recorded(tracer, "torch.while_loop", tracer.recorder.while_loop, *parts)


@python("torch._higher_order_ops.utils", "_maybe_compile_and_run_fn")
def _without_dynamo(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return Call(args[0], args[1:])


@python("torch._higher_order_ops.scan", "ScanOp.__call__")
@python("torch._higher_order_ops.map", "MapImpl.__call__")
def _scan(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Under a transform the loop is unrolled, so that the transform sees plain operators."""
    if kwargs or len(args) not in (4, 5):
        return MISSING
    if len(args) == 4:  # A map is a scan that carries nothing.
        args = (*args[:2], (), *args[2:])
    if tracer.modes.in_transform():
        return Call(twins.scan, args)
    first, sliced = tracer.tensors.lower_result(args[2:4])
    body = _subgraph(tracer, args[1], tuple(tracer.heap.contents(args[4])))
    return recorded(tracer, "scan", tracer.recorder.scan, body, first, sliced)


@python("torch._higher_order_ops.cond", "CondOp.__call__")
def _cond_operator(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return _cond(tracer, function, args[1:], kwargs)


@python("torch._higher_order_ops.while_loop", "WhileLoopOp.__call__")
def _while_loop_operator(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return MISSING if any(kwargs.values()) else Call(_loop_with_operands, args[1:])


def _loop_with_operands(test: Any, step: Any, carried: Any, extra: Any) -> Any:
    return torch.while_loop(lambda *state: test(*state, *extra), lambda *state: step(*state, *extra), carried)


@python("torch._higher_order_ops.wrap", "TagActivationCheckpoint.__call__")
def _checkpoint_operator(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return Call(torch.utils.checkpoint.checkpoint, args[1:], {**kwargs, "use_reentrant": False})


@python("torch.fx.interpreter", "Interpreter.run")
def _run_graph(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Interpreting a graph, node by node, is calling it."""
    if kwargs or type(args[0]) is not torch.fx.Interpreter or tracer.heap.is_old(args[0]):
        return MISSING
    return Call(tracer.read_attribute(args[0], "module"), args[1:])


@python("torch.fx.interpreter", "Interpreter.__init__")
def _hold_graph(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if kwargs or len(args) != 2 or type(args[0]) is not torch.fx.Interpreter:
        return MISSING
    return tracer.real(function, *args)


@python("torch.fx.experimental.proxy_tensor", "_get_proxies")
def _no_proxies(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """PyTorch's own tracer is never running beneath ours."""
    return ()
