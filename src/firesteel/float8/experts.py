"""Mixtures of experts that stack their weights in three-dimensional parameters, as transformers' do."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from firesteel.float8.casts import WHOLE, Cast, quantize
from firesteel.float8.config import CastPlan, Float8LinearConfig
from firesteel.float8.gpu_products import ALIGNMENT
from firesteel.float8.hardware import unit_of
from firesteel.float8.module import autocast_input, recast
from firesteel.float8.products import LIBRARY, product
from firesteel.torch_private import float8 as private
from firesteel.torch_private.float8 import parameters_of

# How many tokens go to each expert depends on data. Inside one operator, that ends no compiled graph.
LIBRARY.define(
    "grouped_float8_mm(Tensor a, Tensor b, Tensor counts, ScalarType? dtype_a, int[] block_a, str rounding_a, "
    "ScalarType? dtype_b, int[] block_b, str rounding_b, ScalarType out_dtype, bool emulate) -> Tensor"
)


def _grouped_mm(a: Tensor, b: Tensor, counts: Tensor, *settings: Any) -> Tensor:
    """For each run of `counts` rows of `a`: `run @ b[expert].T` for a stack `b`, else `run.T @ the same run of b`."""
    cast_a, cast_b = (dtype and Cast(dtype, tuple(block), how) for dtype, block, how in (settings[:3], settings[3:6]))
    out_dtype, emulate = settings[6:]
    if b.dim() == 3 and not emulate and _suits_grouped_unit(a, b, cast_a, cast_b, out_dtype):
        rows, stack = quantize(a, cast_a), quantize(b.flatten(0, 1), cast_b)
        assert rows.factor is not None and stack.factor is not None
        operands = rows.data.contiguous(), stack.data.contiguous().view(b.shape).mT
        factors, ends = (rows.factor.view(-1), stack.factor.view(b.shape[:2])), counts.cumsum(0, dtype=torch.int32)
        return private.scaled_grouped_mm(*operands, *factors, ends, out_dtype=out_dtype)
    sizes = counts.tolist()
    if b.dim() == 3:
        pairs, join = zip(a.split(sizes), b), torch.cat
    else:
        pairs, join = zip(a.t().split(sizes, 1), b.t().split(sizes, 1)), torch.stack

    def multiply(left: Tensor, right: Tensor) -> Tensor:
        if not left.numel():
            return left.new_zeros((left.shape[0], right.shape[0]), dtype=out_dtype)
        return product(quantize(left, cast_a), quantize(right, cast_b), out_dtype, emulate=emulate)

    return join([multiply(left, right) for left, right in pairs])


def _suits_grouped_unit(a: Tensor, b: Tensor, cast_a: Cast | None, cast_b: Cast | None, dtype: torch.dtype) -> bool:
    """One call then serves all the experts, and nothing waits for the GPU to say how many rows each has."""
    unit = unit_of(a.device)
    if unit is None or not unit.has_grouped or dtype != torch.bfloat16 or not a.numel() or not b.numel():
        return False
    is_rowwise = all(cast and (cast.dtype, cast.block) == (unit.formats[0], (1, WHOLE)) for cast in (cast_a, cast_b))
    return is_rowwise and b.shape[1] % ALIGNMENT == b.shape[2] % ALIGNMENT == 0


def _grouped_mm_shape(a: Tensor, b: Tensor, counts: Tensor, *settings: Any) -> Tensor:
    shape = (a.shape[0], b.shape[1]) if b.dim() == 3 else (counts.shape[0], a.shape[1], b.shape[1])
    return a.new_empty(shape, dtype=settings[6])


LIBRARY.impl("grouped_float8_mm", _grouped_mm, "CompositeExplicitAutograd")
LIBRARY.impl("grouped_float8_mm", _grouped_mm_shape, "Meta")


def _arguments(*casts: Cast | None) -> list[object]:
    return [item for cast in casts for item in ((cast.dtype, cast.block, cast.rounding) if cast else (None, (), ""))]


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, counts: Tensor, plan: CastPlan) -> Tensor:
        ctx.save_for_backward(x, weights, counts)
        ctx.plan = plan
        casts = _arguments(plan.input.first, plan.weight.first)
        return torch.ops.firesteel.grouped_float8_mm(x, weights, counts, *casts, x.dtype, plan.emulate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("float8 experts have no second derivative: call backward without create_graph=True")
        (x, weights, counts), plan = ctx.saved_tensors, ctx.plan
        multiply = torch.ops.firesteel.grouped_float8_mm
        grad_x = grad_weights = None
        if ctx.needs_input_grad[0]:
            casts = _arguments(plan.grad_output.first, plan.weight.second)
            grad_x = multiply(grad, weights.transpose(1, 2), counts, *casts, x.dtype, plan.emulate)
        if ctx.needs_input_grad[1]:
            casts = _arguments(plan.grad_output.second, plan.input.second)
            grad_weights = multiply(grad, x, counts, *casts, weights.dtype, plan.emulate)
        return grad_x, grad_weights, None, None


def has_stacked_experts(module: nn.Module) -> bool:
    """Whether the module declares the layout that transformers' interchangeable expert kernels rely on."""
    declared = all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed", "num_experts"))
    return declared and (down := parameters_of(module).get("down_proj")) is not None and down.dim() == 3


def why_experts_are_unsupported(module: nn.Module) -> str | None:
    if getattr(module, "_is_expert_parallel", False) or hasattr(module.down_proj, "device_mesh"):
        return "its experts are spread across ranks"
    return "it normalises each expert's output" if getattr(module, "has_post_expert_norm", False) else None


class Float8Experts(nn.Module):
    """Each expert's products in float8, with scales of its own. Routing changes too fast for a history to follow,
    so where the configuration says delayed or static, these scales are dynamic."""

    _plan: CastPlan
    # These come from the class that this one is blended with.
    num_experts: int
    act_fn: Callable[[Tensor], Tensor]
    _apply_gate: Callable[[Tensor], Tensor]

    @classmethod
    def from_float(cls, module: nn.Module, config: Float8LinearConfig) -> Self:
        layer = recast(module, cls)
        layer._plan = CastPlan(config)
        return layer

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tokens, top_k = top_k_index.shape
        experts, order = top_k_index.flatten().sort(stable=True)
        counts = experts.new_zeros(self.num_experts).index_add(0, experts, torch.ones_like(experts))
        rows = autocast_input(hidden_states)[order // top_k]
        rows = self._project(rows, "gate_up_proj" if self.has_gate else "up_proj", experts, counts)
        rows = self._apply_gate(rows) if self.has_gate else self.act_fn(rows)
        rows = self._project(rows, "down_proj", experts, counts)
        rows = torch.zeros_like(rows).index_copy(0, order, rows).view(tokens, top_k, rows.shape[1])
        return (rows * top_k_weights.unsqueeze(2)).sum(1).to(hidden_states.dtype)

    def _project(self, rows: Tensor, name: str, experts: Tensor, counts: Tensor) -> Tensor:
        result = self._multiply(rows, getattr(self, name), experts, counts)
        return result + getattr(self, f"{name}_bias")[experts].to(result.dtype) if self.has_bias else result

    def _multiply(self, rows: Tensor, weights: Tensor, experts: Tensor, counts: Tensor) -> Tensor:
        return _GroupedProduct.apply(rows, weights.mT if self.is_transposed else weights, counts, self._plan)
