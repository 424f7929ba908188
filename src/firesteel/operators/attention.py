"""Our own attention operators, which hold a score function."""

from firesteel.core.flex_attention import BACKWARD, FORWARD
from firesteel.core.registry import define

define(FORWARD, BACKWARD, routine="flex_attention", pure=True)
