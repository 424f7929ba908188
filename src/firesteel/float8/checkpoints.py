"""Float8 layers in a `state_dict`: the format's version, older formats, and plain models' checkpoints."""

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firesteel.float8.casts import FORMAT_MAX
from firesteel.float8.fsdp_utils import without_gather_wrapper
from firesteel.float8.stored_scales import unusable_buffers, warn_of_unusable
from firesteel.torch_private.float8 import STATE_METADATA, buffers_of, parameters_of

if TYPE_CHECKING:
    # A circle for types only: these functions are the bodies of that class's hooks.
    from firesteel.float8.module import Float8Module

FORMAT = 1
_FORMAT_KEY = "float8_format"
_OLD_ROLES = {"input": "x", "weight": "w", "grad_output": "dL_dY"}
_DELAYED_BUFFERS = ("fp8_amax_", "fp8_amax_history_", "fp8_scale_")
_BUFFER_NAMES = {kind + role for kind in (*_DELAYED_BUFFERS, "fp8_static_scale_") for role in _OLD_ROLES}


def plain_state_dict(model: nn.Module | dict[str, Any]) -> dict[str, Any]:
    """The state of a float8 model, or a `state_dict` of one, without its scales: what the unconverted model loads."""
    state = model.state_dict() if isinstance(model, nn.Module) else model
    plain = OrderedDict(item for item in state.items() if item[0].rpartition(".")[2] not in _BUFFER_NAMES)
    if hasattr(state, STATE_METADATA):
        setattr(plain, STATE_METADATA, getattr(state, STATE_METADATA))
    return plain


def after_saving(state: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
    getattr(state, STATE_METADATA, {}).setdefault(prefix[:-1], {})[_FORMAT_KEY] = FORMAT
    if prefix + "weight" in state and not keep_vars:
        state[prefix + "weight"] = without_gather_wrapper(state[prefix + "weight"])


def before_loading(layer: "Float8Module", state: dict[str, Tensor], prefix: str, metadata: dict[str, int]) -> None:
    """Bring the layer's entries in `state`, PyTorch's own copy of the checkpoint, to today's format."""
    version = metadata.get(_FORMAT_KEY)
    if version is not None and version > FORMAT:
        raise RuntimeError(
            f"this checkpoint has float8 format {version}, and {FORMAT} is the newest: upgrade firesteel"
        )
    roles = layer._plan.delayed_roles
    for role in roles:
        for kind in _DELAYED_BUFFERS:
            if prefix + kind + _OLD_ROLES[role] in state:
                state.setdefault(prefix + kind + role, state.pop(prefix + kind + _OLD_ROLES[role]))

    buffers = layer.scale_buffers()
    given = [name for name in buffers if prefix + name in state]
    if not given:
        _load_plain(layer, state, prefix)
        return
    for name in given:
        # Cut or pad a history of another length, at its old end. This also gives a 0-d amax its dimension.
        values = state[prefix + name].float().flatten()
        state[prefix + name] = F.pad(values, (0, buffers[name].numel() - values.numel()))
    initial = layer._initial_scales()
    for role in layer._plan.roles:
        if unusable := unusable_buffers({name: state[prefix + name] for name in given}, role):
            warn_of_unusable(prefix + unusable[0])
            state.update({prefix + name: initial[name].to(state[prefix + name].device) for name in unusable})
    if len(given) < len(buffers) or not roles:
        return

    amaxes = {role: state[f"{prefix}fp8_amax_{role}"] for role in roles}
    histories = {role: state[f"{prefix}fp8_amax_history_{role}"] for role in roles}
    # float8_experimental starts each amax at its format's maximum, and leaves in place those that its sync has taken.
    taken = all(amaxes[role] == histories[role][0] for role in roles)
    unused = all(amaxes[role] == FORMAT_MAX[layer._plan.roles[role].dtype] for role in roles)
    if version is None and (taken or unused):
        amaxes = {role: torch.zeros_like(amax) for role, amax in amaxes.items()}
        state.update({f"{prefix}fp8_amax_{role}": amax for role, amax in amaxes.items()})
    empty = tuple(role for role in roles if not histories[role].any())
    layer.is_amax_initialized = len(empty) < len(roles)
    layer._unmeasured_roles = empty if layer.is_amax_initialized else ()
    layer.amax_and_scale_synced = not any(bool(amax.any()) for amax in amaxes.values())


def _load_plain(layer: "Float8Module", state: dict[str, Tensor], prefix: str) -> None:
    """With no scales in the checkpoint, static ones stay, and delayed ones start afresh unless the weight stays too."""
    weight = state.get(prefix + "weight")
    if weight is None and "weight" in parameters_of(layer):
        return
    for name, initial in layer._initial_scales().items():
        current = buffers_of(layer)[name]
        if not current.is_meta:
            initial = current if name.startswith("fp8_static") else initial.to(current.device)
        elif weight is not None:
            initial = initial.to(weight.device)
        state[prefix + name] = initial
    layer.is_amax_initialized, layer.amax_and_scale_synced, layer._unmeasured_roles = False, True, ()
