"""What the float8 tests share."""

import torch

from firesteel import float8
from firesteel.float8.float8_utils import compute_error

TORCHAO_RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp"]
RECIPES = [*TORCHAO_RECIPES, "delayed", "static", "blockwise", "mxfp8"]


def config_of(recipe):
    if recipe != "static":
        return float8.Float8LinearConfig.from_recipe_name(recipe)
    cast = float8.CastConfig(float8.ScalingType.STATIC, static_scale=torch.tensor([64.0]))
    return float8.Float8LinearConfig(cast_config_input=cast, cast_config_weight=cast, cast_config_grad_output=cast)


def convert(model, recipe):
    return float8.convert_to_float8_training(model, config=config_of(recipe))


def results_of(model, x, grad):
    """The output, the input's gradient and the parameters' gradients."""
    x = x.clone().requires_grad_()
    output = model(x)
    return [output.detach(), *torch.autograd.grad(output, [x, *model.parameters()], grad.to(output.dtype))]


def worst_db(want, got):
    assert [(t.shape, t.dtype) for t in want] == [(t.shape, t.dtype) for t in got]
    return torch.stack([compute_error(a, b) for a, b in zip(want, got, strict=True)]).min().item()


def mlp(width=16):
    return torch.nn.Sequential(torch.nn.Linear(width, 2 * width), torch.nn.Sigmoid(), torch.nn.Linear(2 * width, width))


def train_step(model, optimizer, x, sync=True):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    if sync:
        float8.sync_float8_amax_and_scale_history(model)
    optimizer.step()
    return loss.detach()
