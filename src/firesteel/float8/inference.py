"""Storing a model's weights in float8, for inference."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from firesteel.float8.attention import Float8MultiheadAttention
from firesteel.float8.casts import WHOLE, Cast
from firesteel.float8.config import CastPlan, Float8LinearConfig, adopted
from firesteel.float8.conversion import CONV1D, Filter
from firesteel.float8.experts import Float8Experts, has_stacked_experts, why_experts_are_unsupported
from firesteel.float8.float8_linear import Float8Linear, Float8TransposedLinear
from firesteel.float8.fsdp_utils import without_gather_wrapper
from firesteel.float8.heads import add_residual, find_head, residual_of
from firesteel.float8.module import Float8Module, blend
from firesteel.float8.pages import WeightPages
from firesteel.float8.weight_checkpoints import add_hooks, require_finite
from firesteel.float8.weights import Block, Float8Weight, quantized
from firesteel.torch_private.float8 import buffers_of, parameters_of

_ROWWISE = Cast(torch.float8_e4m3fn, (1, WHOLE), "none")
_TRAINING_LAYERS = (Float8Linear, Float8TransposedLinear, Float8MultiheadAttention, Float8Experts)
_SMALL_TABLE = 0.02
"""Below this share of a model's parameters, an embedding that no product reads is not worth its loss of accuracy."""


class _Use(NamedTuple):
    """A layer's use of a weight."""

    name: str
    layer: nn.Module
    attribute: str
    outputs_last: bool = False

    @property
    def title(self) -> str:
        return f"{self.name}.{self.attribute}".lstrip(".")


def convert_to_float8_inference(
    model: nn.Module, *, module_filter_fn: Filter | None = None, config: Float8LinearConfig | None = None
) -> nn.Module:
    """Store a model's weights, in place, as float8 with a scale for each output, and return the model.

    `module_filter_fn(layer, name)` says whether to convert a layer. `config` groups the scales as a training recipe
    does its weights', such as "blockwise". An infinite or NaN weight is an error, which leaves the model as it was.
    """
    cast = _cast_of(config)
    chosen = _choose(model, module_filter_fn)
    for weight, use in chosen.items():
        require_finite(use.title, without_gather_wrapper(weight))
    holders: dict[Tensor, list[tuple[nn.Module, str]]] = {weight: [] for weight in chosen}
    for layer in list(model.modules()):
        if isinstance(layer, _TRAINING_LAYERS):
            _stop_training(layer)
        for attribute, held in parameters_of(layer).items():
            if held in holders:
                holders[held].append((layer, attribute))
    head, pages = find_head(model), WeightPages(chosen)
    while chosen:  # One at a time, so that each wide weight is freed before the next is cast.
        weight, use = chosen.popitem()
        values = without_gather_wrapper(weight).detach()
        block = _block_for(values, cast, use.outputs_last)
        data, scale = quantized(values, block, cast.dtype, cast.rounding)
        if use.outputs_last and data.dim() == 2:  # Products read fastest when each output's values lie together.
            data = data.t().contiguous().t()
        stored = Float8Weight(pages.moved(data), scale, block, values.dtype, config is not None and config.emulate)
        if head is not None and weight is parameters_of(head.layer).get("weight"):
            gain = model.get_parameter(head.gain) if head.gain else None
            add_residual(head.layer, *residual_of(values, stored, gain))
        parameter = nn.Parameter(stored, requires_grad=False)
        for layer, attribute in holders.pop(weight):
            parameters_of(layer)[attribute] = parameter
    for layer in model.modules():
        if has_stacked_experts(layer) and isinstance(layer.down_proj, Float8Weight):
            original: type = type(layer)
            layer.__class__ = blend(StoredExperts, original)
    add_hooks(model)
    return model


def _cast_of(config: Float8LinearConfig | None) -> Cast:
    if config is None:
        return _ROWWISE
    if not isinstance(config := adopted(config), Float8LinearConfig):
        raise TypeError(f"config must be a Float8LinearConfig, not {config!r}: see Float8LinearConfig.from_recipe_name")
    if (cast := CastPlan(config).weight.first) is None:
        raise ValueError("the configuration disables the cast of weights, so there is nothing to store in float8")
    return cast


def _block_for(weight: Tensor, cast: Cast, outputs_last: bool) -> Block:
    extents = cast.block[::-1] if outputs_last else cast.block
    block = [WHOLE if extent >= size else extent for extent, size in zip(extents, weight.shape[-2:])]
    return (1, *block)[-weight.dim() :]


def _uses(name: str, layer: nn.Module) -> Iterator[_Use]:
    if isinstance(layer, nn.Linear | nn.Embedding):
        yield _Use(name, layer, "weight")
    elif any(f"{cls.__module__}.{cls.__qualname__}" == CONV1D for cls in type(layer).__mro__):
        yield _Use(name, layer, "weight", outputs_last=True)
    elif isinstance(layer, nn.MultiheadAttention):
        names = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
        yield from (_Use(name, layer, each) for each in names if getattr(layer, each) is not None)
    elif has_stacked_experts(layer):
        for each in ("gate_up_proj" if layer.has_gate else "up_proj", "down_proj"):
            yield _Use(name, layer, each, bool(layer.is_transposed))


def _choose(model: nn.Module, keep: Filter | None) -> dict[Tensor, _Use]:
    """The weights to convert. A shared one is converted for all its layers, or for none."""
    uses: dict[Tensor, list[_Use]] = {}
    refused: set[Tensor | None] = set()
    reasons: list[str] = []
    for name, layer in model.named_modules():
        for use in _uses(name, layer):
            weight = parameters_of(layer).get(use.attribute)
            if isinstance(weight, Float8Weight) or (keep is not None and not keep(layer, name)):
                refused.add(weight)
            elif (reason := _obstacle(layer, weight)) or weight is None:
                refused.add(weight)
                reasons.append(f"{use.title}: {reason}")
            else:
                uses.setdefault(weight, []).append(use)
    if reasons:
        warnings.warn("these weights are not stored in float8:\n  " + "\n  ".join(reasons), stacklevel=3)
    total = sum(each.numel() for each in model.parameters() if not nn.parameter.is_lazy(each))
    return {
        weight: found[0]
        for weight, found in uses.items()
        if weight not in refused
        and (weight.numel() >= _SMALL_TABLE * total or not all(isinstance(use.layer, nn.Embedding) for use in found))
    }


def _obstacle(layer: nn.Module, weight: Tensor | None) -> str | None:
    if weight is None:
        return "it is computed, not a parameter"
    if nn.parameter.is_lazy(weight):
        return "it is not initialised yet"
    if type(values := without_gather_wrapper(weight)) not in (Tensor, nn.Parameter):
        return f"it is a {type(values).__name__}"
    if not weight.is_floating_point() or weight.element_size() < 2:
        return f"it is {weight.dtype}"
    if not weight.numel() or weight.dim() != (3 if has_stacked_experts(layer) else 2):
        return f"it has size {list(weight.shape)}"
    if getattr(layer, "max_norm", None) is not None:
        return "max_norm writes to it"
    return why_experts_are_unsupported(layer) if has_stacked_experts(layer) else None


def _stop_training(layer: nn.Module) -> None:
    """Makes a layer of float8 training the plain layer that it was made from."""
    if isinstance(layer, Float8Module):
        for name in layer.scale_buffers():
            del buffers_of(layer)[name]
        del layer.config, layer._plan
    if isinstance(layer, Float8MultiheadAttention):
        del layer.fp8_q, layer.fp8_k, layer.fp8_v
    layer.__class__ = next(cls for cls in type(layer).__mro__ if cls.__module__.rpartition(".")[0] != __package__)


class StoredExperts(Float8Experts):
    """Stacked experts whose weights are stored in float8. A token reads only the experts that it goes to."""

    def _multiply(self, rows: Tensor, weights: Tensor, experts: Tensor, counts: Tensor) -> Tensor:
        assert isinstance(weights, Float8Weight)
        data, scale, block = weights._data, weights._scale, weights._block[1:]
        if self.is_transposed:
            data, scale, block = data.mT, scale.mT, block[::-1]
        return torch.ops.firesteel.grouped_weight_mm(rows, data, scale, block, counts)
