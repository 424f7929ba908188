"""The tensors here are large enough to come from the pools."""

import itertools

import pytest
import torch
from api.api_support import assert_native, small_model, smooth, with_reference
from torch.testing import assert_close

import firesteel

SHAPE = 256, 128
compiled_smooth = firesteel.compile(smooth, fullgraph=True)

HOLDERS = {
    "output": (lambda out: out, lambda held: held),
    "view": (lambda out: out.t(), lambda held: held.t()),
    "detached": (lambda out: out.data, lambda held: held),
    "numpy": (lambda out: out.numpy(), torch.from_numpy),
    "storage": (lambda out: out.untyped_storage(), lambda held: torch.empty(0).set_(held).view(SHAPE)),
    "dlpack": (lambda out: out.__dlpack__(), torch.from_dlpack),
    "shared memory": (lambda out: out.share_memory_(), lambda held: held),
    "saved by autograd": (lambda out: out * torch.ones(1, requires_grad=True), lambda held: held.grad_fn._saved_self),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_later_call_overwrites_nothing_that_is_held(holder):
    hold, read = HOLDERS[holder]
    x = torch.randn(SHAPE)
    held = hold(compiled_smooth(x))
    for _ in range(4):
        compiled_smooth(torch.randn(SHAPE))
    assert_close(read(held), smooth(x))
    assert_native(compiled_smooth)


def test_backwards_may_come_in_any_order():
    model = small_model(SHAPE[1])
    compiled, reference = with_reference(model)
    inputs = [torch.randn(SHAPE, requires_grad=True) for _ in range(3)]
    want = [torch.autograd.grad(reference(x).sin().mean(), [x, *reference.parameters()]) for x in inputs]
    for order in itertools.permutations(range(3)):
        losses = [compiled(x).sin().mean() for x in inputs]
        got = {index: torch.autograd.grad(losses[index], [inputs[index], *model.parameters()]) for index in order}
        assert_close([got[index] for index in range(3)], want)
    assert_native(compiled)
