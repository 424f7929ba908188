import pytest
import torch
from loops.loop_support import trace

import firesteel
from firesteel.api.native import compile_native
from firesteel.core import ir
from firesteel.passes import simplify


def has_gemm(function, *inputs):
    steps = compile_native.schedule(simplify(trace(function, *inputs))).steps
    return any(isinstance(getattr(step, "code", None), ir.Routine) for step in steps)


@pytest.mark.parametrize(
    "left, right",
    [
        ((301, 4, 4), (301, 4, 1)),
        ((259, 3, 7), (259, 7, 2)),
        ((257, 12, 11), (257, 11, 13)),
        ((1027, 3), (3, 4)),
        ((2, 2), (2, 1500)),
    ],
)
def test_small_products_are_loops_with_eagers_gradients(left, right):
    def program(a, b):
        return (a @ b).tanh()

    inputs = torch.randn(left, requires_grad=True), torch.randn(right, requires_grad=True)
    assert not has_gemm(program, *(each.detach() for each in inputs))
    got, want = firesteel.compile(program, fullgraph=True)(*inputs), program(*inputs)
    torch.testing.assert_close(got, want)
    gradients = (torch.autograd.grad(each.sum(), inputs) for each in (got, want))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_batch_that_varies_and_a_bias():
    compiled = firesteel.compile(torch.baddbmm, fullgraph=True)
    for batch in (300, 411, 5):
        inputs = torch.randn(3, 1), torch.randn(batch, 3, 2), torch.randn(batch, 2, 3)
        torch.testing.assert_close(compiled(*inputs), torch.baddbmm(*inputs))
    assert firesteel.stats(compiled).compilations == 2


@pytest.mark.parametrize(
    "left, right", [((8, 4, 4), (8, 4, 4)), ((300, 16, 16), (300, 16, 17)), ((3, 2000), (2000, 3))]
)
def test_others_stay_gemms(left, right):
    assert has_gemm(torch.matmul, torch.randn(left), torch.randn(right))


def test_cross_products_and_distances_fuse():
    def program(a, b):
        return torch.linalg.cross(a, b[:1]) + torch.linalg.cross(a.t(), b.t(), dim=0).t(), torch.cdist(a, b + 9).amin(1)

    compiled, inputs = firesteel.compile(program, fullgraph=True), (torch.randn(1001, 3), torch.randn(1001, 3))
    torch.testing.assert_close(compiled(*inputs), program(*inputs))
    assert not firesteel.stats(compiled).library_ops
