"""Operators that have no loops: a device's routine runs them, or else PyTorch does."""

from firesteel.core.registry import define

_SIZE_PRESERVING_PRIMS = "full scalar_tensor where amax amin empty full_like clone sum fill uniform prod var"

define("mm bmm addmm baddbmm mv addmv dot _scaled_mm", inference="miniature")
define("mm.default bmm.default addmm.default baddbmm.default", routine="gemm")
define("_scaled_mm.default", routine="scaled_gemm")
define("firesteel::block_scaled_mm", routine="block_scaled_gemm", pure=True)
define("firesteel::grouped_float8_mm firesteel::grouped_weight_mm firesteel::mx_mm", pure=True)
define("sort.default sort.stable topk.default", routine="sort")
define("convolution.default", routine="convolution")
define("convolution_backward.default", routine="convolution_backward")
define("_scaled_dot_product_flash_attention_for_cpu", routine="attention")
define("_scaled_dot_product_flash_attention_for_cpu_backward", routine="attention_backward")
for _kernel in ("flash", "efficient", "cudnn"):
    define(f"_{_kernel}_attention_backward _scaled_dot_product_{_kernel}_attention_backward", reads_host_state=True)

define(*[f"prims::{name}" for name in _SIZE_PRESERVING_PRIMS.split()], inference="miniature")
define("_unique _unique2 unique_consecutive unique_dim unique_dim_consecutive", inference="unique")
# The data decides a size or a Python result of these, though no tag says so.
define("_pack_padded_sequence _padded_dense_to_jagged_forward", inference="impossible")
define("_nested_tensor_from_mask_left_aligned", inference="impossible")

# A functional collective is a function of every rank's arguments, and all ranks rewrite their graphs alike.
_COLLECTIVES = {
    "gather": "all_gather_into_tensor all_gather_into_tensor_coalesced",
    "reduce_scatter": "reduce_scatter_tensor reduce_scatter_tensor_coalesced",
    "other": "all_reduce all_reduce_coalesced all_to_all_single broadcast",
    "wait": "wait_tensor",
}
for _kind, _names in _COLLECTIVES.items():
    define(*[f"_c10d_functional::{name}" for name in _names.split()], pure=True, collective=_kind)
define("_dtensor::shard_dim_alltoall", pure=True)
