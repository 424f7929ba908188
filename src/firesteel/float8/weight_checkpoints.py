"""Float8 weights in a `state_dict`: plain tensors only, in the layout that public FP8 checkpoints have.

A weight `w` is its float8 data, beside `w_scale`, which multiplies it. The format's version is a tensor too, since
safetensors keeps nothing else.
"""

from typing import Any

import torch
from torch import Tensor, nn

from firesteel.float8.casts import FORMAT_MAX, WHOLE
from firesteel.float8.heads import COLUMNS, RESIDUAL, find_head, residual_of
from firesteel.float8.weights import Block, Float8Weight, layout_of, quantized

FORMAT = 1
_FORMAT_KEY = "float8_inference_format"
_SCALES = ("_scale", "_scale_inv")  # Despite their names, both multiply.
_INPUT_SCALES = ("input_scale", "input_scale_ub", "activation_scale")  # We cast no input, or measure its scale.


def add_hooks(model: nn.Module) -> None:
    if not vars(model).get(_FORMAT_KEY):
        vars(model)[_FORMAT_KEY] = FORMAT
        model.register_state_dict_post_hook(after_saving)
        model.register_load_state_dict_pre_hook(before_loading)


def require_finite(name: str, weight: Tensor) -> None:
    if weight.numel() and not weight.is_meta and not all(end.isfinite() for end in torch.aminmax(weight.detach())):
        raise ValueError(f"{name} holds an infinity or a NaN, so it cannot be stored in float8")


def after_saving(model: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """A tied weight is saved once, under its first name: safetensors refuses tensors that share memory."""
    first_names = dict(model.named_parameters())
    for name, _ in model.named_parameters(remove_duplicate=False):
        weight = state.get(prefix + name)
        if isinstance(weight, Float8Weight) and name in first_names:
            state[prefix + name], state[f"{prefix}{name}_scale"] = weight._data.contiguous(), weight._scale
        elif isinstance(weight, Float8Weight):
            del state[prefix + name]
    state[prefix + _FORMAT_KEY] = torch.tensor(FORMAT, dtype=torch.int32, device="cpu")


def before_loading(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Makes `state`, PyTorch's own copy of the checkpoint, hold one tensor for each parameter."""
    if (version := int(state.pop(prefix + _FORMAT_KEY, FORMAT))) > FORMAT:
        raise RuntimeError(
            f"this checkpoint has float8 inference format {version}, and {FORMAT} is the newest: upgrade firesteel"
        )
    names: dict[Tensor, list[str]] = {}
    parameter: Tensor
    for name, parameter in model.named_parameters(prefix[:-1], remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    loaded: dict[Tensor, Tensor] = {}
    for parameter, keys in names.items():
        for key in reversed(keys):
            if isinstance(state.get(key), Tensor) and (found := _read(state, key, parameter)) is not None:
                loaded[parameter] = found
    _supply_residual(model, state, prefix, loaded)
    # Nothing has been changed until here, so an error in the checkpoint leaves the model as it was.
    for parameter, found in loaded.items():
        state.update(dict.fromkeys(names[parameter], found))
        if isinstance(parameter, Float8Weight) and isinstance(found, Float8Weight) and not parameter.is_meta:
            if layout_of(found) != layout_of(parameter):
                data = torch.empty_like(parameter._data, dtype=found._data.dtype).copy_(found._data)
                scale = found._scale.to(parameter.device, copy=True)
                vars(parameter).update(_data=data, _scale=scale, _block=found._block)


def _supply_residual(model: nn.Module, state: dict[str, Any], prefix: str, loaded: dict[Tensor, Tensor]) -> None:
    """Another kind of checkpoint has no residual for the head. It is measured from a wide weight, and is else zero."""
    head = find_head(model)
    if head is None or not isinstance(residual := getattr(head.layer, RESIDUAL, None), Float8Weight):
        return
    weight, key = head.layer.weight, f"{prefix}{head.name}.{COLUMNS}"
    if residual in loaded or (given := loaded.get(weight)) is None:
        return
    if isinstance(given, Float8Weight) or not isinstance(weight, Float8Weight):
        loaded[residual], state[key] = torch.zeros(residual.shape, device=given.device), torch.arange(residual.shape[1])
    else:
        parts = quantized(given, weight._block, weight._data.dtype)
        stored = Float8Weight(*parts, weight._block, weight._dtype, weight._emulate)
        loaded[residual], state[key] = residual_of(given, stored, state.get(f"{prefix}{head.gain}"))


def _read(state: dict[str, Any], key: str, parameter: Tensor) -> Tensor | None:
    """What to load for a key, or None if neither it nor its parameter is in float8. Takes its scales out of `state`."""
    given, is_stored = state[key], isinstance(parameter, Float8Weight)
    if not is_stored and given.dtype not in FORMAT_MAX or parameter.dtype in FORMAT_MAX:
        return None
    if given.shape != parameter.shape:
        raise RuntimeError(f"{key} has size {list(given.shape)} in the checkpoint, not {list(parameter.shape)}")
    if given.dtype not in FORMAT_MAX:
        require_finite(key, given)
        return given
    scales = [state.pop(key + suffix) for suffix in _SCALES if key + suffix in state]
    if len(scales) != 1:
        raise RuntimeError(f"{key} is {given.dtype}, so the checkpoint needs one of {key}_scale and {key}_scale_inv")
    for name in _INPUT_SCALES:
        state.pop(key.removesuffix("weight") + name, None)
        state.pop(f"{key}_{name}", None)
    scale = (scales[0].view(torch.float8_e8m0fnu) if scales[0].dtype is torch.uint8 else scales[0]).float()
    require_finite(f"the scale of {key}", scale)
    scale = scale.reshape(*scale.shape, *[1] * (given.dim() - scale.dim()))
    block = _block_of(key, given, scale)
    if given.dim() == 3:  # Each expert has scales of its own.
        scale, block = scale.expand(given.shape[0], -1, -1), (1, *block[1:])
    emulate = isinstance(parameter, Float8Weight) and parameter._emulate
    weight = Float8Weight(given, scale.contiguous(), block, parameter.dtype, emulate)
    return weight if is_stored else weight.dequantize()


def _block_of(key: str, data: Tensor, scale: Tensor) -> Block:
    """Checkpoints do not record their blocks. These are a power of two long, or else divide the size."""
    block = []
    for size, count in zip(data.shape, scale.shape):
        extents = [*(1 << power for power in range(size.bit_length())), max(size // max(count, 1), 1)]
        block += [WHOLE] if count == 1 else [extent for extent in extents if -(-size // extent) == count][:1]
    if not len(block) == data.dim() == scale.dim() or (data.dim() == 3 and block[0] > 1):
        raise RuntimeError(f"{key} has size {list(data.shape)}, which scales of size {list(scale.shape)} do not fit")
    return tuple(block)
