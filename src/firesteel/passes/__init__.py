"""Rewrites of graphs in functional form, and the split of a joint graph into forward and backward."""

from firesteel.passes.partitioning import MissingValue, Partition, partition
from firesteel.passes.pipeline import optimise

__all__ = ["MissingValue", "Partition", "optimise", "partition"]
