"""Tensors that get other data, or another layout, between forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from tracing.autodiff.tensor_support import agree, backward, leaf, outcome

import firesteel


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.w = w
        return x * w

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.w, None


def _through_view(x, w):
    y = x.clone()
    y[:2].mul_(w[:2])
    return y.mul(1).sin()


PROGRAMS = {
    "saved as a view": lambda x, w: F.linear(x, w).tanh(),
    "saved itself, and recomputed from": lambda x, w: (x * w).sin(),
    "both": lambda x, w: (x * w + x @ w.t()).exp(),
    "only recomputed from": lambda x, w: (x + w).sin(),
    "on a context": lambda x, w: _Scale.apply(x, w).sin(),
    "in a write to a view": _through_view,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_swapped_data_gives_eagers_gradients(name):
    def scenario(compile):
        f, seen = compile(PROGRAMS[name]), []
        for other in (torch.randn(4, 4), None, torch.randn(5, 4)[1:]):
            x, w = leaf(4, 4), leaf(4, 4)
            y = f(x, w)
            if other is not None:
                w.data = other
            backward(y)
            seen += [x.grad, w.grad]
        return seen

    agree(scenario, "native")


@pytest.mark.parametrize("dynamic", [False, True])
def test_swapped_data_with_other_strides_and_a_second_derivative(dynamic):
    def scenario(compile):
        x, w = leaf(3, 4), leaf(3, 4)
        y = compile(lambda x, w: (x * w).sin().sum())(x, w)
        w.data = torch.randn(4, 3).t()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        return slope.contiguous(), torch.autograd.grad(slope.square().sum(), x)[0].contiguous()

    agree(scenario, "native", dynamic=dynamic)


def test_a_saved_output_keeps_its_data():
    def scenario(compile):
        x = leaf(4)
        y = compile(lambda x: x.exp())(x)
        y.data = torch.randn(4)
        backward(y)
        return x.grad

    agree(scenario, "native")


def test_a_module_that_is_cast_keeps_the_weight_that_its_product_saved():
    def scenario(compile):
        layer, x = nn.Linear(4, 4), leaf(2, 4)
        y = compile(layer)(x).sum()
        layer.half()
        return torch.autograd.grad(y, x)

    agree(scenario, "native")


@pytest.fixture(scope="module")
def product():
    return firesteel.compile(lambda x, w: (x * w).exp(), fullgraph=True)


@pytest.mark.parametrize("other", [torch.empty(0), torch.ones(2, 2), torch.ones(64, 64, dtype=torch.float16)])
def test_data_of_another_shape_or_dtype_is_an_error(product, other):
    x, w = leaf(64, 64), torch.randn(64, 64)
    y = product(x, w)
    w.data = other
    with pytest.raises(RuntimeError, match=r"was torch.float32 \[64, 64\].*is now"):
        backward(y)


@pytest.mark.parametrize("victim", ["input", "output"])
def test_a_storage_must_be_there_when_backward_runs(product, victim):
    x, w = leaf(64, 64), torch.randn(64, 64)
    y = product(x, w)
    loss, want = y.sum(), y.detach() * w
    tensor = w if victim == "input" else y
    contents = tensor.detach().clone()
    tensor.untyped_storage().resize_(0)
    if victim == "input":  # The output need not be among the saved tensors.
        with pytest.raises(RuntimeError, match="storage was resized to 0 bytes"):
            loss.backward(retain_graph=True)
    tensor.untyped_storage().resize_(contents.nbytes)
    tensor.data.copy_(contents)
    loss.backward()
    torch.testing.assert_close(x.grad, want)


UNPACKS = {
    "transposed": lambda t: t.mT.contiguous().mT if t.dim() == 2 else t,
    "contiguous": lambda t: t.contiguous(),
    "sparse": lambda t: t.to_sparse(),
}


@pytest.mark.parametrize("name", UNPACKS)
def test_a_hook_may_unpack_another_layout(name):
    x, w = leaf(3, 4), torch.randn(4).expand(3, 4)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, UNPACKS[name]):
        y = firesteel.compile(lambda x, w: (x * w).sin(), fullgraph=True)(x, w)
    y.sum().backward()
    torch.testing.assert_close(x.grad, (x.detach() * w).cos() * w)


@pytest.mark.parametrize("unpack", [lambda t: t[:1], lambda t: t.half(), lambda t: t.to("meta")])
@pytest.mark.parametrize("later", [False, True])
def test_a_hook_that_unpacks_something_else_is_an_error(product, unpack, later):
    x, w = leaf(64, 64), torch.randn(64, 64)
    if later:
        y = product(x, w)
        y.grad_fn._raw_saved_tensors[0].register_hooks(torch.Tensor.detach, unpack)
    else:
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            y = product(x, w)
    with pytest.raises(RuntimeError, match="hook unpacked something else"):
        backward(y)


def test_a_tensor_saved_by_a_write_to_a_view_has_its_version_checked():
    def scenario(compile):
        x, w = leaf(4, 4), torch.randn(4, 4)
        y = compile(_through_view)(x, w)
        w.mul_(2)
        return outcome(backward, y)

    agree(scenario, "native")
