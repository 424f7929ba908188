"""Tensor subclasses with `__torch_dispatch__` as inputs, outputs and gradients."""

import pytest
import torch
import torch.utils._pytree as pytree
from tracing.autodiff.tensor_support import agree, leaf


class Pair(torch.Tensor):
    """Computes everything twice."""

    @staticmethod
    def __new__(cls, a, b):
        self = torch.Tensor._make_wrapper_subclass(cls, a.shape, strides=a.stride(), dtype=a.dtype)
        self.a, self.b = a, b
        return self

    def __tensor_flatten__(self):
        return ["a", "b"], None

    @staticmethod
    def __tensor_unflatten__(inner, metadata, size, stride):
        return Pair(inner["a"], inner["b"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        a = op(*pytree.tree_map_only(Pair, lambda t: t.a, args), **kwargs)
        b = op(*pytree.tree_map_only(Pair, lambda t: t.b, args), **kwargs)
        return args[0] if op.__name__.split(".")[0].endswith("_") else Pair(a, b)

    __torch_function__ = torch._C._disabled_torch_function_impl


def pair(*size):
    return Pair(torch.randn(size), torch.randn(size))


def opened(tree):
    return pytree.tree_map_only(Pair, lambda t: ("pair", t.a, t.b, t.requires_grad), tree)


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_gradients_may_be_plain_or_wrapped(backend):
    def scenario(compile):
        f, seen = compile(lambda x, w: (x @ w).sin()), []
        for grad in (pair(2, 2), torch.randn(2, 2), pair(2, 2)):
            x, w = pair(2, 3).requires_grad_(), leaf(3, 2)
            y = f(x, w)
            seen += [y, torch.autograd.grad(y, (x, w), grad)]
        return opened(seen)

    agree(scenario, backend, compilations=1)


def test_writes_and_views_reach_the_inner_tensors():
    def scenario(compile):
        x = pair(2, 3)
        return opened([compile(lambda x: x.mul_(2).t())(x), x])

    agree(scenario)


def test_sizes_of_a_wrapper_may_vary():
    def scenario(compile):
        f = compile(lambda x: (x * 2).sum(1))
        return opened([f(pair(n, 3)) for n in (2, 4, 5, 6)])

    agree(scenario, compilations=2)


def test_an_inner_tensor_may_also_be_an_input():
    def fn(x, t):
        t.add_(1)
        return x * 2

    def scenario(compile):
        f, x = compile(fn), pair(3)
        return opened([f(x, x.a), f(x, torch.randn(3)), f(x, x.b), x])

    agree(scenario)
