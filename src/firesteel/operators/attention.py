"""Fused attention: PyTorch's for the CPU, and our own operators, which hold a score function."""

from firesteel.core.flex_attention import BACKWARD, FORWARD, TABLE_BACKWARD
from firesteel.core.layout import Spec
from firesteel.core.registry import Conditions, Infer, define, precondition
from firesteel.core.size import identity

define(FORWARD, routine="attention", pure=True)
define(BACKWARD, routine="attention_backward", pure=True)
define(TABLE_BACKWARD, routine="attention_table_backward", pure=True)


@precondition("_scaled_dot_product_flash_attention_for_cpu.default")
def _a_value_for_each_key(infer: Infer, query: Spec, key: Spec, value: Spec, *_: object) -> Conditions:
    """A cache's keys and values arrive with lengths of their own, and a routine must know that they are equal."""
    if len(key.sizes) == len(value.sizes) == 4 and identity(key.sizes[2]) != identity(value.sizes[2]):
        yield key.sizes[2] == value.sizes[2]
