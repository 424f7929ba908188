"""Keeps what a graph computes from its frozen weights, and computes it again when one of them has changed."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from firesteel.runtime.watch import Watch
from firesteel.torch_private.weights import version_of


class _Entry(NamedTuple):
    state: tuple[list[int], list[int]]  # the addresses and versions of the weights
    constants: Sequence[object]
    watchers: list[weakref.ref[object]]
    samples: Callable[[], object]  # gives None once they have changed, and may be called only while `state` holds


class PreparedWeights:
    """One graph may serve several modules, so there is an entry for each set of weights.

    An entry goes when one of its weights or their storages does, before another could take that id or address.
    """

    def __init__(self, prepare: Callable[..., Sequence[object]], positions: Sequence[int]) -> None:
        self._prepare, self._positions = prepare, positions
        self._entries: dict[tuple[int, ...], _Entry] = {}

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Sequence[object]:
        weights = [*map(inputs.__getitem__, self._positions)]
        key = tuple(map(id, weights))
        try:
            versions = [*map(version_of, weights)]
        except RuntimeError:  # An inference tensor has no version counter.
            versions = [0 if weight.is_inference() else version_of(weight) for weight in weights]
        state = [*map(torch.Tensor.data_ptr, weights)], versions
        entry = self._entries.get(key)
        if entry is None or entry.state != state or entry.samples() is None:
            entries, entry = self._entries, None
            entries.pop(key, None)  # first, so that the old constants' memory can hold the new ones
            owners = [*weights, *(weight.untyped_storage() for weight in weights)]
            watchers = [weakref.ref(owner, lambda _: entries.pop(key, None)) for owner in owners]
            samples = _watch_samples(weights)
            entry = entries[key] = _Entry(state, self._prepare(*weights), watchers, samples)
        return entry.constants


def _watch_samples(weights: Sequence[torch.Tensor]) -> Callable[[], object]:
    """A fused optimizer and a batch norm in training write past the version counter, but they write everywhere."""
    watch = Watch()
    for weight in weights:
        middle = sum(size // 2 * stride for size, stride in zip(weight.shape, weight.stride()))
        for element in (0, middle) if weight.numel() else ():
            watch.word((weight.data_ptr() + element * weight.element_size()) & -8)
    return watch.finish([])
