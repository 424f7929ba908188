"""Everything that Python can read of a tensor besides its elements, and why a trace may rely on it.

What these tables do not name is a graph break: a tensor with an unknown dispatch key, an unknown attribute, or an
unknown function that answers with a plain value.
"""

import enum
import functools

import torch
from torch import _C


class Fact(enum.Enum):
    SETTLED = "follows from what is guarded of every input, so a fake gives the right answer"
    OBSERVED = "read from the real input and guarded then; the fake of a computed tensor knows its own"
    INPUT_ONLY = "read from the real input and guarded then; a graph break for a computed tensor"
    HANDLED = "has a handler of its own, which records, guards or breaks"
    REAL = "needs the real tensor, and so is a graph break"


def _facts(fact: Fact, *lines: str) -> dict[str, Fact]:
    return dict.fromkeys(" ".join(lines).split(), fact)


# Attributes of `TensorBase`, and native functions that answer with something else than tensors.
FACTS = {
    **_facts(
        Fact.SETTLED,
        # Sizes and strides
        "shape size stride dim ndim ndimension numel nelement nbytes is_contiguous is_same_size dense_dim sparse_dim",
        "_dimI _dimV _debug_has_internal_overlap T H mT mH real imag data __len__",
        # The dtype
        "dtype itemsize element_size is_complex is_floating_point is_signed type result_type can_cast promote_types",
        # The device and the dispatch keys
        "device get_device is_cpu is_cuda is_ipu is_maia is_meta is_mps is_mtia is_vulkan is_xla is_xpu",
        "layout is_sparse is_sparse_csr is_mkldnn is_nested is_quantized is_distributed is_conj is_neg is_inference",
        "names has_names is_coalesced",
        # Autograd
        "requires_grad is_leaf volatile",
        # With the guarded global settings
        "_fused_sdp_choice cudnn_is_acceptable _use_cudnn_rnn_flatten_weight _nnpack_available is_vulkan_available",
    ),
    **_facts(
        Fact.OBSERVED,
        "grad_fn _grad_fn output_nr retains_grad grad_dtype name _is_view _base",
        "_backward_hooks _post_accumulate_grad_hooks",
    ),
    **_facts(Fact.INPUT_ONLY, "is_pinned _is_zerotensor _python_dispatch _has_symbolic_sizes_strides"),
    **_facts(
        Fact.HANDLED,
        "grad _grad storage_offset item tolist is_nonzero equal allclose __bool__ __int__ __float__ __index__",
    ),
    **_facts(Fact.REAL, "_version _cdata is_set_to"),
}

# A kernel can read a tensor that has only these keys, and those of its device. The lazy bits are part of a layout.
PLAIN_KEYS = frozenset("ADInplaceOrView Conjugate Negative Python PythonTLSSnapshot".split())
_DEVICE_KEYS = ("{}", "Autograd{}", "Autocast{}")
_DEVICES = "CPU CUDA HIP MPS XPU HPU MTIA MAIA IPU PrivateUse1 Meta".split()
PLAIN_KEYS |= {key.format(device) for key in _DEVICE_KEYS for device in _DEVICES}

_dispatch_keys = _C._dispatch_keys


def key_bits(tensor: torch.Tensor) -> int:
    """The dispatch keys as a number. They tell the layout, the device type, the lazy bits, and inference tensors."""
    return _dispatch_keys(tensor).raw_repr()


@functools.cache
def key_names(bits: int) -> frozenset[str]:
    return frozenset(repr(_C.DispatchKeySet.from_raw_repr(bits)).partition("(")[2].rstrip(")").split(", "))


def unusual_keys(tensor: torch.Tensor) -> frozenset[str]:
    """The keys, such as ZeroTensor, which say that the tensor's elements are not simply in its memory."""
    return key_names(key_bits(tensor)) - PLAIN_KEYS


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether a dense tensor's values are other than its memory says. A clone has them there."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether the storage reaches to the last element. `resize_` on a storage can shrink or free it."""
    if tensor.is_contiguous():
        extent = tensor.numel()
    else:
        extent = 1 + sum([(size - 1) * step for size, step in zip(tensor.shape, tensor.stride())])
    return not extent or (tensor.storage_offset() + extent) * tensor.itemsize <= tensor.untyped_storage().nbytes()


def with_inference(tensor: torch.Tensor, inference: bool) -> torch.Tensor:
    """The same memory as an inference tensor, or as an ordinary tensor with no history."""
    with torch.inference_mode(inference), torch.no_grad():
        geometry = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*geometry)
        _C._set_conj(alias, tensor.is_conj())
        _C._set_neg(alias, tensor.is_neg())
        if not inference:
            _C._autograd._unsafe_set_version_counter((alias,), (0,))
    return alias
