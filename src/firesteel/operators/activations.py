"""Activation functions and softmax, with their gradients."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from firesteel.core.ir import ABSOLUTE
from firesteel.core.loop_body.program import Value
from firesteel.core.loop_body.tensors import View
from firesteel.core.registry import decomposition, define, lowering
from firesteel.operators.pointwise import define_pointwise, elementwise
from firesteel.operators.site import Site

define(
    "celu elu glu glu_backward hardsigmoid hardsigmoid_backward hardswish log_sigmoid_forward log_sigmoid_backward",
    "mish mish_backward _prelu_kernel _prelu_kernel_backward softplus softplus_backward threshold",
    from_table=True,
    dtypes="float",
)
define("silu _softmax _log_softmax _safe_softmax", inference="miniature")
define("_softmax_backward_data _log_softmax_backward_data", inference="miniature")


def _one_plus_exp(x: Value) -> Value:
    return 1 + x.program.emit("exp", x.dtype, x, attr=ABSOLUTE)


def _sigmoid(x: Value) -> Value:
    return 1 / _one_plus_exp(-x)


def _silu_backward(grad: Value, x: Value) -> Value:
    gate = _sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


define_pointwise("relu", lambda x: (x < 0).where(0, x))
define_pointwise("sigmoid", _sigmoid)
define_pointwise("sigmoid_backward", lambda grad, y: grad * (1 - y) * y)
define_pointwise("tanh_backward", lambda grad, y: grad * (1 - y * y))
define_pointwise("silu", lambda x: x / _one_plus_exp(-x))
define_pointwise("silu_backward", _silu_backward, pointwise=True, inference="miniature")
define_pointwise("threshold_backward", lambda grad, x, limit: (x <= limit).where(0, grad), pointwise=True)
define("threshold_backward", inference="miniature")

_on_floats = functools.partial(decomposition, dtypes="float")
_on_floats("hardtanh.default")(lambda x, low=-1, high=1: x.clamp(low, high))
_on_floats("leaky_relu.default")(lambda x, slope=0.01: torch.where(x > 0, x, x * slope))
_on_floats("leaky_relu_backward.default")(lambda grad, x, slope, is_result: torch.where(x > 0, grad, grad * slope))

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_argument(x: Value) -> Value:
    return _GELU_SLOPE * (x + _GELU_CUBIC * (x * x * x))


def _gelu_gate(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return _gelu_argument(x).apply("tanh")
    return x.program.emit("erf", x.dtype, x * math.sqrt(0.5), attr=ABSOLUTE)


@lowering("gelu", pointwise=True, inference="miniature")
def _gelu(site: Site, x: View, approximate: str = "none") -> View:
    if approximate == "tanh":  # Half of `1 + tanh(u)` is the sigmoid of `2 * u`, which costs less.
        return elementwise(site, lambda x: x / _one_plus_exp(-2 * _gelu_argument(x)), x)
    return elementwise(site, lambda x: 0.5 * x * (1 + _gelu_gate(x, approximate)), x)


@lowering("gelu_backward", pointwise=True, inference="miniature")
def _gelu_backward(site: Site, grad: View, x: View, approximate: str = "none") -> View:
    def derivative(grad: Value, x: Value) -> Value:
        gate = _gelu_gate(x, approximate)
        if approximate == "tanh":
            slope = (1 - gate * gate) * (_GELU_SLOPE * (1 + 3 * _GELU_CUBIC * (x * x)))
        else:
            slope = _GELU_SLOPE * (x * x * -0.5).apply("exp")
        return grad * (0.5 * (1 + gate) + 0.5 * x * slope)

    return elementwise(site, derivative, grad, x)


# Gradients that PyTorch's tables get wrong at NaN. These do as the vectorised loops of eager do.


@_on_floats("hardtanh_backward.default")
def _hardtanh_backward(grad: Tensor, x: Tensor, low: Any, high: Any) -> Tensor:
    return torch.where((x > low) & (x < high), grad, 0)


@_on_floats("hardswish_backward.default")
def _hardswish_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.where(x <= -3, 0, torch.where(x >= 3, grad, grad * (x / 3 + 0.5)))


@_on_floats("elu_backward.default")
def _elu_backward(grad: Tensor, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Tensor) -> Tensor:
    slope = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    return torch.where(x > 0, grad * scale, grad * input_scale * slope)


# Softmax


def _peak(x: Tensor, dim: int) -> Tensor:
    """The test also raises for a size that depends on data and may be 0, which leaves the operator whole."""
    if x.dim() and x.shape[dim] == 0:
        raise ValueError("an empty row has no maximum")
    return x.amax(dim, keepdim=True)


@_on_floats("_softmax.default")
def _softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    powers = (x - _peak(x, dim)).exp()
    return powers * powers.sum(dim, keepdim=True).reciprocal()


@_on_floats("_safe_softmax.default")
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """A row that is masked whole gives zeros."""
    if dtype not in (None, x.dtype):
        return NotImplemented
    return torch.where(_peak(x, dim) == -math.inf, 0, _softmax(x, dim))


@_on_floats("_log_softmax.default")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = x - _peak(x, dim)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@_on_floats("_softmax_backward_data.default")
def _softmax_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return result * (grad - (grad * result).sum(dim, keepdim=True))


@_on_floats("_log_softmax_backward_data.default")
def _log_softmax_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return grad - result.exp() * grad.sum(dim, keepdim=True)
