"""Rewrites of graphs in functional form, and the split of a joint graph into forward and backward."""

from firesteel.passes.freezing import freeze
from firesteel.passes.partitioning import MissingValue, Partition, partition
from firesteel.passes.simplification import simplify

__all__ = ["MissingValue", "Partition", "freeze", "partition", "simplify"]
