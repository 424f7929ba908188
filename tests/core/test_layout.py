"""The geometry of tensors, against PyTorch's own."""

import itertools

import torch

from firesteel.core.layout import Layout, Spec, dense_strides, is_dense, span


def test_geometry_agrees_with_the_addresses_of_the_elements():
    memory = torch.arange(200)
    for sizes in itertools.product(range(4), repeat=2):
        assert dense_strides(sizes) == torch.empty(sizes).stride()
        for strides in itertools.product(range(5), repeat=2):
            tensor = memory.as_strided(sizes, strides)
            addresses = sorted(tensor.flatten().tolist())
            assert span(sizes, strides) == max(addresses, default=-1) + 1 == Spec.of(tensor).span
            assert is_dense(sizes, strides) == (addresses == list(range(len(addresses))))


def test_a_layout_is_a_value():
    layouts = [Layout("float32", (2, 3), (3, 1), offset) for offset in (0, 0, 1)]
    assert len(set(layouts)) == 2
