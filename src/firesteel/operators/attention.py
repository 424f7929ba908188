"""Our own attention operators, which hold a score function."""

from firesteel.core.flex_attention import BACKWARD, FORWARD
from firesteel.core.registry import define

define(FORWARD, routine="attention", pure=True)
define(BACKWARD, routine="attention_backward", pure=True)
