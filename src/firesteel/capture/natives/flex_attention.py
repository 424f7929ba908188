"""`flex_attention`. PyTorch's own Python checks the arguments, and then calls the operator that is handled here."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import values
from firesteel.capture.natives.autograd import recorded, without_side_effects
from firesteel.capture.natives.table import Args, Kwargs, python
from firesteel.interpreter import MISSING, Call
from firesteel.torch_private import flex_attention as private
from firesteel.tracing.recording.flex_attention import flex_attention

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer


@python("torch.nn.attention.flex_attention", "_validate_device")
def _allow_gradients(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """PyTorch refuses a tensor that requires grad on a CPU, where it has no backward."""
    return None if values.is_tensor(args[0]) and tracer.tensors.fake(args[0]).device.type == "cpu" else MISSING


@python("torch._higher_order_ops.flex_attention", "FlexAttentionHOP.__call__")
def _operator(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return Call(_attend, args[1:], kwargs)


def _attend(
    query: Any,
    key: Any,
    value: Any,
    score_mod: Any,
    block_mask: Any,
    scale: Any,
    kernel_options: Any,
    score_mod_other_buffers: Any = (),
    mask_mod_other_buffers: Any = (),
) -> Any:
    """It is interpreted. The results are the output, the log-sum-exp to base 2, and the largest scores."""

    def score_of(*args: Any) -> Any:
        return private.with_indexing(score_mod, *args, *score_mod_other_buffers)

    def is_visible(*args: Any) -> Any:
        return private.with_indexing(block_mask[-1], *args, *mask_mod_other_buffers)

    device = query.device.type
    if torch.is_autocast_enabled(device):
        narrow = torch.get_autocast_dtype(device)
        query, key, value = [each if each.dtype == torch.float64 else each.to(narrow) for each in (query, key, value)]
    with torch.autocast(device, enabled=False):
        fused = None if kernel_options.get("OUTPUT_MAX") else _fused(query, key, value, score_of, is_visible, scale)
        if fused is not None:
            return fused[0], fused[1] / math.log(2), query.new_empty(0)
        buffers = score_mod_other_buffers, mask_mod_other_buffers
        output, *rest = private.unfused(query, key, value, score_mod, block_mask, scale, kernel_options, *buffers)
    if output.shape[3] == query.shape[3]:
        output = torch.empty_like(query).copy_(output)
    return output, *rest


def _fused(*args: Any) -> Any:
    raise AssertionError("a trace gives this function its meaning")


@python(__name__, "_fused")
def _record(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """An export holds only PyTorch's operators, and a transform has no rule for ours."""
    if tracer.exporting or tracer.modes.in_transform():
        return None

    def traced(body: Any) -> Any:
        def run(*numbers: Any) -> Any:
            with without_side_effects(tracer, "a function of flex_attention"):
                return tracer.tensors.lower_result(tracer.run(body, numbers))

        return run

    query, key, value, scale = map(tracer.tensors.fake, (*args[:3], args[5]))
    bodies = traced(args[3]), traced(args[4])
    return recorded(tracer, "flex_attention", flex_attention, tracer.recorder, query, key, value, *bodies, scale)


@python("torch.nn.attention.flex_attention", "_create_sparse_block_from_block_mask")
def _tables_of_blocks(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Its indices come from a sort and cannot be out of range, so tables that nothing reads need not be computed."""
    if all(frame.is_twin for frame in tracer.machines[-1].frames):  # This is the call that is made below.
        return MISSING
    fallible = tracer.recorder.tape.fallible
    before = len(fallible)
    result = tracer.run_whole("create_block_mask", function, args, kwargs)
    del fallible[before:]
    return result


@python("torch.fx.traceback", "annotate")
def _annotate(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """`create_block_mask` leaves notes for Inductor in a global."""
    return Call(_no_notes, ())


def _no_notes() -> Iterator[None]:
    yield
