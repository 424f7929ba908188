"""`torch.inference_mode` inside and around a graph."""

import pytest
import torch
from torch import nn

import firesteel


def frozen(*size):
    with torch.inference_mode():
        return torch.randn(*size)


def described(value):
    if isinstance(value, torch.Tensor):
        return value.is_inference(), value.requires_grad, value._is_view(), value.stride()
    return [*map(described, value)] if isinstance(value, (list, tuple)) else value


def agree(scenario, **options):
    """`scenario(compile)` gives eager's values and kinds of tensors, with no graph break."""
    results = []
    for compile in (lambda fn: fn, lambda fn: firesteel.compile(fn, fullgraph=True, **options)):
        torch.manual_seed(0)
        results.append(scenario(compile))
    torch.testing.assert_close(results[1], results[0])
    assert described(results[1]) == described(results[0])


backends = pytest.mark.parametrize("options", [{}, {"backend": "eager"}, {"dynamic": True}], ids=str)


@backends
def test_results_of_a_block_are_inference_tensors(options):
    def fn(x, w):
        before = x.cos()
        with torch.inference_mode():
            y = (x * w).relu_()
            inside = y.is_inference(), torch.is_inference_mode_enabled(), torch.is_grad_enabled()
            kept = y, y[1:], x[1:], before.t(), x.reshape(-1), x.detach(), x.clone()
            with torch.inference_mode(False):
                ordinary = x.sin()
        return kept, inside, ordinary, y + 1, y.t(), before

    def scenario(compile):
        f = compile(fn)
        return [f(torch.randn(size), torch.randn(size)) for size in ((3, 4), (200, 200), (200, 200))]

    agree(scenario, **options)


@backends
@pytest.mark.parametrize("make", [torch.randn, frozen])
def test_views_of_and_writes_to_an_input_under_an_outer_mode(make, options):
    def fn(x):
        x.reshape(-1)[:2].add_(1)
        return (
            x[1:],
            x.t() * 2,
            x.unbind(0),
            x.narrow(1, 1, 2),
            x.chunk(2),
            x.view(-1).sum(),
            x.is_inference(),
            x[0].is_inference(),
        )

    def scenario(compile):
        x = make(3, 4)
        with torch.inference_mode():
            return compile(fn)(x), x, x.is_inference() or x._version > 0

    agree(scenario, **options)


@backends
def test_a_block_writes_an_inference_input(options):
    @torch.inference_mode()
    def fn(cache, x):
        cache[1] = x
        return cache.sum(0)

    def scenario(compile):
        cache = frozen(3, 4)
        return compile(fn)(cache, torch.randn(4)), cache

    agree(scenario, **options)


@backends
def test_training_beside_inference_tensors(options):
    def scenario(compile):
        teacher, student, shift = nn.Linear(4, 4), nn.Linear(4, 4), frozen(4)

        def fn(x):
            with torch.inference_mode():
                target = teacher(x)
            return ((student(x) + shift).sin() * target.clone()).sum(), target

        loss, target = compile(fn)(torch.randn(3, 4))
        with torch.inference_mode():
            target.zero_(), shift.zero_()
        loss.backward()
        return loss, target, student.weight.grad, teacher.weight.grad is None

    agree(scenario, **options)


def test_a_model_that_was_made_in_inference_mode():
    def scenario(compile):
        with torch.inference_mode():
            model = compile(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
            inside = model(torch.randn(2, 4))
        with torch.no_grad():
            return inside, model(torch.randn(2, 4))

    agree(scenario)


def _infer(x):
    with torch.inference_mode():
        return x + 1


@pytest.mark.parametrize(
    "fn, message",
    [(lambda x, w: _infer(x) * w, "cannot be saved"), (lambda x, w: _infer(x).add_(1), "Inplace update to inference")],
)
def test_misuse_inside_the_graph_raises(fn, message):
    with pytest.raises(RuntimeError, match=message):
        firesteel.compile(fn)(torch.ones(3), torch.ones(3, requires_grad=True))
    assert not torch.is_inference_mode_enabled() and torch.is_grad_enabled()


@pytest.mark.parametrize(
    "fn, message",
    [
        (lambda x, w: x * w, "cannot be saved"),
        (lambda x, w: x.add_(1), "Inplace update to inference"),
        (lambda x, w: x.divide_(2), "Inplace update to inference"),
    ],
)
def test_misuse_of_an_input_raises_after_an_ordinary_call(fn, message):
    f, w = firesteel.compile(fn), torch.ones(3, requires_grad=True)
    f(torch.ones(3), w)
    assert firesteel.stats(f).compilations == 1
    with pytest.raises(RuntimeError, match=message):
        f(frozen(3), w)


def test_a_break_in_a_block_inside_a_function_leaves_the_thread_as_it_was():
    class Peek(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.inference_mode():
                firesteel.graph_break()
            return x * 2

    def state():
        return torch._C._dispatch_tls_local_include_set(), torch._C._is_fwd_grad_enabled(), torch.is_grad_enabled()

    f, before = firesteel.compile(lambda x: Peek.apply(x.sin()).cos()), state()
    x = torch.ones(3, requires_grad=True)
    torch.testing.assert_close(f(x), (x.sin() * 2).cos())
    assert state() == before and firesteel.stats(f).compilations >= 1
