"""A second byte for a few columns of a language model's head, which float8 otherwise harms more than all other layers.

Some inputs of a head are huge for every token, so the rounding of the weights that they meet decides its error. The
head keeps what rounding lost in those columns, as a small float8 weight of its own, and adds that product too.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firesteel.float8.casts import WHOLE
from firesteel.float8.weights import Float8Weight, quantized
from firesteel.torch_private.float8 import parameters_of

RESIDUAL, COLUMNS = "weight_residual", "weight_residual_columns"
_FEWEST_TOKENS = 16384
_MOST_COLUMNS = 64
_ROWS_AT_ONCE = 4096


class Head(NamedTuple):
    """`gain` names the weight of the last norm before it, if there is one."""

    name: str
    layer: nn.Linear
    gain: str | None


def find_head(model: nn.Module) -> Head | None:
    """The last linear layer that has an output for each token of a large embedding."""
    sizes = {layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding)}
    gains: dict[int, str] = {}
    head = None
    for name, layer in model.named_modules():
        weight = parameters_of(layer).get("weight")
        if isinstance(layer, nn.Linear) and layer.out_features in sizes and layer.out_features >= _FEWEST_TOKENS:
            head = Head(name, layer, gains.get(layer.in_features))
        elif weight is not None and not nn.parameter.is_lazy(weight) and weight.dim() == 1:
            gains[len(weight)] = f"{name}.weight".lstrip(".")
    return head


@torch.no_grad()
def residual_of(wide: Tensor, stored: Float8Weight, gain: Tensor | None) -> tuple[Float8Weight, Tensor]:
    """What `stored` lacks of `wide` in the columns that matter most, and those columns.

    No data is needed: an input is taken to be as large as its gain.
    """
    power = sum(rows.float().square().sum(0) for rows in wide.split(_ROWS_AT_ONCE))
    power = power if gain is None else power * gain.to(wide.device, torch.float32).square().nan_to_num()
    columns = torch.as_tensor(power).topk(min(_MOST_COLUMNS, -(-wide.shape[1] // 8))).indices.sort().values
    rounded = (F.embedding(rows, stored) for rows in torch.arange(len(wide), device=wide.device).split(_ROWS_AT_ONCE))
    lost = wide[:, columns].float() - torch.cat([rows[:, columns] for rows in rounded]).float()
    data, scale = quantized(lost, (1, WHOLE), stored._data.dtype)
    return Float8Weight(data, scale, (1, WHOLE), stored._dtype, stored._emulate), columns


def add_residual(layer: nn.Linear, residual: Float8Weight, columns: Tensor) -> None:
    layer.register_parameter(RESIDUAL, nn.Parameter(residual, requires_grad=False))
    layer.register_buffer(COLUMNS, columns)
    layer.register_forward_hook(with_residual, prepend=True, with_kwargs=True)


def with_residual(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
    """Pickled models name this function, so it keeps its name and place."""
    x = args[0] if args else kwargs["input"]
    return output + F.linear(x.index_select(-1, getattr(layer, COLUMNS)), getattr(layer, RESIDUAL))
