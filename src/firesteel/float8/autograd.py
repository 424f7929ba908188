"""The three products of a linear layer, as one autograd function."""

from typing import Any

import torch
from torch import Tensor

from firesteel.float8.casts import (
    WHOLE,
    Cast,
    Groups,
    ScaledMatrix,
    amax_of,
    cast_measured,
    quantize,
    reduce_amax,
    scale_for,
)
from firesteel.float8.config import CastPlan
from firesteel.float8.float8_tensor import Float8Tensor, dequantize
from firesteel.float8.hardware import unit_of
from firesteel.float8.products import laid_out, product
from firesteel.float8.stored_scales import StoredScale

# The process groups that split the tokens, the output features and the input features.
Split = tuple[Groups, Groups, Groups]
UNSPLIT: Split = ((), (), ())


def operand_of(matrix: Tensor, cast: Cast | None, row_groups: Groups = (), column_groups: Groups = ()) -> ScaledMatrix:
    """Cast a matrix, unless it comes with the one scale that the cast asks for."""
    if isinstance(matrix, Float8Tensor):
        if cast is not None and cast.block[0] == WHOLE and matrix._scale.numel() == 1:
            return ScaledMatrix(matrix._data, matrix._scale.reciprocal())
        matrix = dequantize(matrix)
    return quantize(matrix, cast, row_groups, column_groups)


def _scale_to_keep(weight: Tensor, plan: CastPlan, groups: Groups) -> Tensor | None:
    """A GPU's backward needs the weight cast transposed. Made there from the scale, that takes no memory meanwhile."""
    cast = plan.weight.first
    if cast is None or not plan.weight.is_tensorwise or isinstance(weight, Float8Tensor):
        return None
    if plan.emulate or unit_of(weight.device) is None:
        return None
    return scale_for(reduce_amax(amax_of(weight), groups), cast.dtype, cast.rounding)


def _cast_by(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> ScaledMatrix:
    return ScaledMatrix(cast_measured(matrix, scale, dtype), scale.reciprocal())


class Float8Product(torch.autograd.Function):
    """`x @ weight.T`. For backward it keeps float8 casts, and never a high-precision input that it would cast again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        plan: CastPlan,
        grad_scale: StoredScale | None,
        split: Split,
        has_grad: bool,
    ) -> Tensor:
        tokens, outputs, inputs = split
        left = operand_of(x, plan.input.first, tokens, inputs)
        weight_scale = _scale_to_keep(weight, plan, outputs + inputs)
        if weight_scale is None:
            right = operand_of(weight, plan.weight.first, outputs, inputs)
        else:
            right = _cast_by(weight, weight_scale, plan.weight.dtype)
        result = product(left, right, x.dtype, plan.fast_output, plan.emulate)
        if not has_grad:
            return result

        kept_x: tuple[Tensor | None, ...] = (None, None)
        kept_weight: tuple[Tensor | None, ...] = (None, None)
        if ctx.needs_input_grad[1]:
            kept = left.transposed() if plan.input.is_shared else operand_of(x.t(), plan.input.second, inputs, tokens)
            kept = laid_out(kept, plan.emulate)
            kept_x, ctx.x_block = (kept.data, kept.factor), kept.block
        ctx.recasts_weight = weight_scale is not None
        if ctx.needs_input_grad[0] and ctx.recasts_weight:
            kept_weight = weight, weight_scale
        elif ctx.needs_input_grad[0]:
            # A weight lives through the step anyway, so one that needs a second cast gets it in backward.
            if plan.weight.is_shared:
                right = laid_out(right.transposed(), plan.emulate).transposed()
            kept_weight = (right.data, right.factor) if plan.weight.is_shared else (weight, None)
            ctx.weight_block = right.block
        ctx.save_for_backward(*kept_x, *kept_weight)
        ctx.settings = (plan, grad_scale, split, x.dtype, weight.dtype, weight.is_contiguous())
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a float8 layer has no second derivative: call backward without create_graph=True")
        x_data, x_factor, weight_data, weight_factor = ctx.saved_tensors
        plan, grad_scale, (tokens, outputs, inputs), x_dtype, weight_dtype, weight_is_row_major = ctx.settings
        uses = plan.grad_output
        grad_x = grad_weight = None

        if grad_scale is not None and not isinstance(grad, Float8Tensor):
            left = grad_scale.operand(grad, uses.dtype)
        elif weight_data is not None or uses.is_shared:
            left = operand_of(grad, uses.first, tokens, outputs)

        if weight_data is not None:
            if ctx.recasts_weight:
                right = _cast_by(weight_data.t(), weight_factor, plan.weight.dtype)
            elif plan.weight.is_shared:
                right = ScaledMatrix(weight_data, weight_factor, ctx.weight_block).transposed()
            else:
                right = operand_of(weight_data.t(), plan.weight.second, inputs, outputs)
            grad_x = product(left, right, x_dtype, plan.fast_grad_input, plan.emulate)
        if x_data is not None:
            left = left.transposed() if uses.is_shared else operand_of(grad.t(), uses.second, outputs, tokens)
            right = ScaledMatrix(x_data, x_factor, ctx.x_block)
            if weight_is_row_major:
                grad_weight = product(left, right, weight_dtype, plan.fast_grad_weight, plan.emulate)
            else:  # In the weight's own layout, which spares autograd a copy.
                grad_weight = product(right, left, weight_dtype, plan.fast_grad_weight, plan.emulate).t()
        return grad_x, grad_weight, None, None, None, None
