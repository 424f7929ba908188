"""Convolutions with what surrounds them, through the whole compiler."""

import copy

import pytest
import torch
import torch.nn.functional as F
from sweeps import convolutions
from torch import nn

import firesteel


def kernels_of(compiled):
    stats = firesteel.stats(compiled)
    assert not stats.library_ops
    return stats.kernels


def test_the_sweep_of_random_chains_runs():
    assert convolutions.compare(3)


class InvertedResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand, self.project = nn.Conv2d(20, 76, 1), nn.Conv2d(76, 20, 1)
        self.depthwise, self.gate = nn.Conv2d(76, 76, 3, 1, 1, groups=76), nn.Parameter(torch.randn(3, 76, 1, 1))

    def forward(self, x, shows_wide):
        wide = F.relu6(self.expand(x)) * self.gate
        y = x + self.project(self.depthwise(wide).tanh())
        return (y, wide) if shows_wide else y


@pytest.mark.parametrize("freeze", [False, True])
def test_a_depthwise_convolution_joins_its_neighbours(freeze, threads):
    threads(2)
    torch.manual_seed(0)
    model = InvertedResidual().to(memory_format=torch.channels_last)
    compiled, counts = firesteel.compile(model, fullgraph=True, options={"freeze": freeze}), []
    for shows_wide, sizes in ((False, (21, 19)), (True, (21, 19)), (False, (5, 130))):
        x = torch.randn(3, 20, *sizes).to(memory_format=torch.channels_last)
        with torch.no_grad():
            torch.testing.assert_close(compiled(x, shows_wide), model(x, shows_wide), atol=1e-5, rtol=1e-5)
        counts.append(kernels_of(compiled))
    alone = 1 if freeze else 2  # Otherwise a kernel reorders the depthwise weight.
    assert counts[:2] == [alone, alone + 1]


def test_padding_with_zeros_takes_no_kernel():
    torch.manual_seed(0)
    x, weight = torch.randn(1, 16, 9, 8).to(memory_format=torch.channels_last), torch.randn(16, 16, 3, 3)

    def padded(x, weight, value):
        return F.conv2d(F.pad(x, (0, 1, 2, 0), value=value), weight, stride=2, padding=(1, 0))

    counts = []
    for value in (0.0, 1.0):
        compiled = firesteel.compile(padded, fullgraph=True)
        torch.testing.assert_close(compiled(x, weight, value), padded(x, weight, value), atol=1e-4, rtol=1e-4)
        counts.append(kernels_of(compiled))
    assert counts[0] == 1 < counts[1]


def test_no_copy_stands_between_a_convolution_and_its_neighbours():
    def network(parts, weight, linear):
        return F.conv2d(torch.cat(parts, 1), weight).flatten(2).transpose(1, 2).relu()[0] @ linear

    torch.manual_seed(0)
    inputs = [torch.randn(1, n, 9, 8) for n in (3, 4)], torch.randn(32, 7, 3, 3) / 8, torch.randn(32, 16) / 6
    compiled = firesteel.compile(network, fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), network(*inputs), atol=1e-5, rtol=1e-5)
    assert kernels_of(compiled) == 4  # one for each part, the convolution with its store, and the GEMM


def test_frozen_weights_are_packed_for_every_form():
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 21, 3),
        nn.Conv2d(21, 200, 3),
        nn.Conv2d(200, 96, 3),
        nn.ConvTranspose2d(96, 12, 2, 2, groups=3),
    )
    model, x = nn.Sequential(*layers), torch.randn(1, 3, 22, 19)
    compiled = firesteel.compile(model, fullgraph=True, options={"freeze": True})
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x), atol=1e-5, rtol=1e-5)
    assert kernels_of(compiled)


def test_saved_activations_stay_channels_last():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.SiLU(), nn.Conv2d(24, 16, 3), nn.Flatten())
    eager, x = copy.deepcopy(model), torch.randn(2, 3, 9, 11)
    compiled, shapes = firesteel.compile(model, fullgraph=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: shapes.append(each.shape) or each, lambda each: each):
        result = compiled(x)
    assert (2, 7, 9, 24) in shapes and (2, 24, 7, 9) not in shapes
    for network, y in ((model, result), (eager, eager(x))):
        # The first is another backward than the one that the forward was split from.
        network.only = torch.autograd.grad(y.square().sum(), network[3].weight, retain_graph=True)
        y.square().sum().backward()
    assert kernels_of(compiled)
    torch.testing.assert_close(
        *[[each.only, [p.grad for p in each.parameters()]] for each in (model, eager)], atol=2e-4, rtol=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("freeze", [False, True])
def test_narrow_floats_round_once(dtype, freeze):
    torch.manual_seed(0)
    model, x = nn.Conv2d(5, 24, 3, 2).to(dtype), torch.randn(2, 5, 9, 11).to(dtype)
    exact, compiled = (
        copy.deepcopy(model).double(),
        firesteel.compile(model, fullgraph=True, options={"freeze": freeze}),
    )
    with torch.set_grad_enabled(not freeze):
        got, want = [compiled(x)], [exact(x.double())]
    if not freeze:
        got += torch.autograd.grad(got[0], model.weight, got[0].detach())
        want += torch.autograd.grad(want[0], exact.weight, got[0].detach().double())
    assert firesteel.stats(compiled).compilations == 1
    torch.testing.assert_close(got, [each.to(dtype) for each in want], atol=1e-2, rtol=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(6), nn.GroupNorm(2, 6)])
def test_a_norm_is_accurate_far_from_zero(norm):
    torch.manual_seed(0)
    x = torch.randn(4, 6, 30, 30) + 1000
    compiled = firesteel.compile(norm, fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), copy.deepcopy(norm).double()(x.double()).float(), atol=1e-4, rtol=0)
    assert kernels_of(compiled)
