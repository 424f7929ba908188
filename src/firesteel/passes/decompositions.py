"""Which operators are rewritten into primitives, and by what. PyTorch's tables serve wherever they match eager."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from firesteel.passes.formulas import FORMULAS, foreach_formula
from firesteel.passes.layers import LAYERS
from firesteel.passes.operators import is_primitive, packets
from firesteel.passes.values import tensors
from firesteel.torch_private.rewriting import Operator, schema, table_decomposition

_NARROW = (torch.float16, torch.bfloat16)
_FLOATS = (*_NARROW, torch.float32, torch.float64)

_NORMS = packets("""
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward _fused_rms_norm
    _fused_rms_norm_backward _native_batch_norm_legit _native_batch_norm_legit_functional native_batch_norm_backward
    _native_batch_norm_legit_no_training native_batch_norm _weight_norm_interface
""")
"""These accept float32 parameters beside a narrower input."""

_INDEXED = packets("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward embedding_dense_backward")
"""These take indices beside their floating-point arguments."""

_MOMENTS = packets("var var_mean std std_mean")
"""On the CPU, eager accumulates these in float64."""

_ARITHMETIC = (_NORMS | _INDEXED | _MOMENTS) | packets("""
    frac deg2rad rad2deg logaddexp logaddexp2 logit logit_backward xlogy sinc
    celu elu elu_backward glu glu_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh
    hardtanh_backward leaky_relu leaky_relu_backward log_sigmoid_forward log_sigmoid_backward mish mish_backward
    _prelu_kernel _prelu_kernel_backward softplus softplus_backward threshold
    _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data _safe_softmax
    logsumexp linalg_vector_norm nansum binary_cross_entropy_with_logits huber_loss huber_loss_backward mse_loss
    mse_loss_backward smooth_l1_loss smooth_l1_loss_backward
""")
"""Decomposed on floating-point tensors only, and computed in float32 at least, so that they round once as in eager."""

_EXACT = packets("""
    zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty new_empty_strided fill zero
    bernoulli eye aminmax count_nonzero nan_to_num isneginf isposinf stack roll rot90 slice_backward select_backward
    pixel_shuffle pixel_unshuffle alias_copy expand_copy permute_copy squeeze_copy t_copy transpose_copy unsqueeze_copy
    view_copy
""")
"""Decomposed in any real dtype: they only move, select or make values."""

_OURS = FORMULAS | LAYERS


@functools.cache
def decomposition(op: Any) -> Callable[..., Any] | None:
    """A function with the operator's signature that calls simpler operators. It may return NotImplemented."""
    if op in _OURS:
        return _OURS[op]
    if not isinstance(op, Operator) or schema(op).is_mutable or is_primitive(op):
        return None
    if op.overloadpacket in _ARITHMETIC | _EXACT and not any(own.overloadpacket is op.overloadpacket for own in _OURS):
        return table_decomposition(op)
    return foreach_formula(op)


def expansion(op: Operator) -> Callable[..., Any]:
    """The decomposition of a call in the user's program, which declines dtypes that eager may reject."""
    function = decomposition(op)
    assert function is not None

    def expand(*args: Any, **kwargs: Any) -> Any:
        operands = list(tensors([args, list(kwargs.values())]))
        if any(t.is_complex() or t.is_quantized or t.layout != torch.strided for t in operands):
            return NotImplemented
        if kwargs.get("pin_memory") or kwargs.get("layout") not in (None, torch.strided):
            return NotImplemented
        if op.overloadpacket in _EXACT:
            return function(*args, **kwargs)
        if op.overloadpacket in _ARITHMETIC and not _dtypes_agree(op.overloadpacket, operands):
            return NotImplemented
        wide = torch.float64 if op.overloadpacket in _MOMENTS and operands[0].device.type == "cpu" else torch.float32
        args, kwargs = fx.node.map_aggregate((args, kwargs), functools.partial(_widen, wide))
        return function(*args, **kwargs)

    return expand


def _dtypes_agree(packet: Any, operands: list[torch.Tensor]) -> bool:
    dtypes = {t.dtype for t in operands if t.is_floating_point() or packet not in _INDEXED}
    if packet in _NORMS and operands[0].dtype in _NARROW:
        dtypes.discard(torch.float32)
    return len(dtypes) == 1 and operands[0].dtype in dtypes and operands[0].dtype in _FLOATS


def _widen(dtype: torch.dtype, item: Any) -> Any:
    narrower = isinstance(item, torch.Tensor) and item.dtype in _FLOATS and item.dtype.itemsize < dtype.itemsize
    return item.to(dtype) if narrower else item
