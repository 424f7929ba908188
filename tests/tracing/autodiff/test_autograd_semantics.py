"""Backward passes behave as in eager."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from tracing.autodiff.tensor_support import agree, backward, leaf, outcome

import firesteel

backends = pytest.mark.parametrize("backend", ["eager", "native"])


@backends
def test_an_unused_output_gives_no_gradient(backend):
    def scenario(compile):
        f, seen = compile(lambda a, b: (a.exp(), (b * 0).log(), (a * b).sum())), []
        for used in ([0], [2], [0, 2]):
            a, b = leaf(3), leaf(3)
            results = f(a, b)
            backward([results[i] for i in used])
            seen += [a.grad, b.grad]
        return seen

    agree(scenario, backend, compilations=1)


@backends
def test_the_loss_is_expected_but_logits_may_be_used(backend):
    def fn(x, w):
        logits = (x @ w).tanh() * 3
        return F.cross_entropy(logits, torch.arange(4)), logits

    def scenario(compile):
        f, seen = compile(fn), []
        for used in ([0], [1], [0, 1]):
            x, w = leaf(4, 3), leaf(3, 5)
            results = f(x, w)
            backward([results[i] for i in used])
            seen += [x.grad, w.grad]
        return seen

    agree(scenario, backend)


@backends
def test_several_backwards(backend):
    def scenario(compile):
        a, b = leaf(3), leaf(3)
        first, second, shifted = compile(lambda a, b: (a.exp().sum(), b.sin().sum(), (a + 1).sum()))(a, b)
        steps = (first, second, first, shifted, shifted, second)
        return [outcome(root.backward) for root in steps], a.grad, b.grad

    agree(scenario, backend)


@backends
def test_version_checks_are_eagers(backend):
    def fn(x, bias, w):
        return (x * w + bias).sin(), x.exp(), x @ w

    def scenario(compile):
        f, seen = compile(fn), []
        for victim in range(6):
            inputs = leaf(3), leaf(3), leaf(3)
            results = f(*inputs)
            with torch.no_grad():
                (*inputs, *results)[victim].mul_(2)
            seen.append(outcome(backward, results) or [t.grad for t in inputs])
        return seen

    agree(scenario, backend)


def test_an_error_of_backward_waits_for_backward():
    def scenario(compile):
        y = compile(lambda x: x.exp().add_(1))(leaf(3))
        return y, outcome(backward, y)

    agree(scenario)


@backends
def test_gradient_penalty(backend):
    def scenario(compile):
        net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.LayerNorm(6), nn.Linear(6, 1))
        f, seen = compile(net), []
        for _ in range(2):
            x = leaf(5, 4)
            score = f(x)
            (slope,) = torch.autograd.grad(score.square().sum(), x, create_graph=True)
            (score.mean() + (slope.norm(dim=1) - 1).square().mean() / 10).backward()
            seen += [slope, x.grad, net[0].weight.grad.clone(), net[1].running_var.clone()]
        return seen

    agree(scenario, backend)


@backends
def test_third_derivative_respects_detach(backend):
    def scenario(compile):
        x = leaf(4)
        y, seen = compile(lambda x: x.sin() * x.detach() + x**4)(x), []
        for _ in range(3):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            seen.append(y)
        return seen

    agree(scenario, backend)


@backends
def test_double_backward_keeps_the_dropout_mask(backend):
    x = torch.rand(64).add(1).requires_grad_()
    y = firesteel.compile(lambda x: F.dropout(x, 0.5) ** 3, fullgraph=True, backend=backend)(x)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    assert 0 < (y == 0).sum() < 64
    torch.testing.assert_close(second, (y != 0) * 48 * x.detach())


@backends
def test_gradient_penalty_inside_the_graph(backend):
    def fn(x, w):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad((x @ w).tanh().sum(), x, create_graph=True)
        return slope.square().sum(), x

    def scenario(compile):
        w = leaf(3, 2)
        penalty, x = compile(fn)(torch.randn(4, 3), w)
        penalty.backward()
        return penalty, x, x.grad, w.grad

    agree(scenario, backend)


def test_a_loss_that_was_differentiated_in_the_graph_is_spent():
    def step(x, w):
        loss = (x * w).square().sum()
        loss.backward()
        return loss

    def scenario(compile):
        w = leaf(3)
        loss = compile(step)(torch.randn(3), w)
        return loss, outcome(loss.backward), w.grad

    agree(scenario)


def test_backward_under_autocast():
    def scenario(compile):
        f, seen = compile(lambda a, b: (a @ b).sin()), []
        for enabled in (False, True):
            a, b = leaf(3, 3), leaf(3, 3)
            y = f(a, b)
            with torch.autocast("cpu", enabled=enabled):
                backward(y)
            seen += [a.grad, b.grad]
        return seen

    agree(scenario)


class _Reverse(torch.autograd.Function):
    strength = 1.0
    calls = 0

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        _Reverse.calls += 1
        return grad.abs() if _Reverse.strength is None else grad * -_Reverse.strength


@backends
def test_python_in_backward_reads_state_when_it_runs(backend):
    def scenario(compile):
        f, seen, _Reverse.calls = compile(lambda x, w: (_Reverse.apply(x), w.sin())), [], 0
        for strength in (1.0, 0.5, 0.25, None):
            x, w = leaf(3), leaf(3)
            results = f(x, w)
            _Reverse.strength = strength
            seen += [torch.autograd.grad(results[0].sum() + results[1].sum(), w, retain_graph=True), _Reverse.calls]
            backward(results)
            seen += [results[0], x, x.grad, _Reverse.calls]
        return seen

    agree(scenario, backend)


class _Accumulate(torch.autograd.Function):
    @staticmethod
    def forward(x, total):
        return x * 2, (x > 0).long()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.total = inputs[1]
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, _):
        ctx.total += grad.sum()
        return grad * ctx.total, None


@backends
def test_a_tensor_on_ctx_is_read_and_written_when_backward_runs(backend):
    def scenario(compile):
        f, x, total = compile(lambda x, total: _Accumulate.apply(x.sin(), total)), leaf(3), torch.zeros(())
        results = [f(x, total), f(x, total)]
        total += 5
        backward(results, retain_graph=True)
        backward(results[0])
        return x.grad, total

    agree(scenario, backend)


@backends
def test_function_that_marks_its_input_dirty(backend):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, grad):
            return grad * 7

    def scenario(compile):
        source = leaf(3)
        x = source * 1
        backward(compile(lambda x: Double.apply(x).sin())(x), x)
        return x, source.grad

    agree(scenario, backend)


@backends
def test_hook_on_an_intermediate(backend):
    def scenario(compile):
        grads = []

        def fn(x):
            y = x.sin()
            y.register_hook(lambda grad: grads.append(grad) or grad * 2)
            return y.exp()

        f, x = compile(fn), leaf(3)
        backward(f(x))
        backward(f(x))
        return x.grad, grads

    agree(scenario, backend)


@backends
def test_checkpoint_inside_and_around(backend):
    def block(x, w):
        return (x @ w).tanh() @ w

    def scenario(compile):
        x, w = leaf(2, 3), leaf(3, 3)
        backward(compile(lambda x, w: checkpoint(block, x, w, use_reentrant=False).sin())(x, w))
        backward(checkpoint(compile(block), x, w, use_reentrant=False))
        return x.grad, w.grad

    agree(scenario, backend)


@backends
def test_backward_frees_inputs_and_a_dropped_graph_leaks_nothing(backend):
    f = firesteel.compile(lambda x: x.mul_(2).exp().sin(), fullgraph=True, backend=backend)
    gc.disable()
    try:
        for differentiate in (True, True, False):
            x = leaf(3) * 1
            y, reference = f(x), weakref.ref(x)
            if differentiate:
                backward(y)
            del x, y
    finally:
        gc.enable()
    assert reference() is None


def _stages(x, w):
    first = (x @ w).tanh()
    second = (first @ w).sin() + first
    return first, second, (second * first).square().sum()


@backends
def test_an_output_that_leads_to_another_can_be_watched(backend):
    def scenario(compile):
        f, seen = compile(_stages), []
        for watch in ("nothing", "hook", "retain", "both"):
            x, w = leaf(2, 3), leaf(3, 3)
            first, second, loss = f(x, w)
            if watch in ("hook", "both"):
                second.register_hook(lambda grad, seen=seen: seen.append(grad) or grad * 3)
            if watch in ("retain", "both"):
                first.retain_grad()
            (loss + first.sum()).backward()
            seen += [x.grad, w.grad, first.grad if first.retains_grad else None]
        return seen

    agree(scenario, backend, compilations=1)


@backends
def test_gradients_with_respect_to_an_output(backend):
    def scenario(compile):
        x, w = leaf(2, 3), leaf(3, 3)
        first, second, loss = compile(_stages)(x, w)
        asked = ([first], [second, w], [first, second, x], [w])
        return [torch.autograd.grad(loss, inputs, retain_graph=True) for inputs in asked]

    agree(scenario, backend)


@backends
def test_batched_gradients(backend):
    def scenario(compile):
        return torch.autograd.functional.jacobian(compile(lambda x: x.sin() * x.sum()), torch.randn(3), vectorize=True)

    agree(scenario, backend)


@backends
def test_unrelated_outputs_leave_each_others_histories_alone(backend):
    def scenario(compile):
        a, b, v, w = leaf(3), leaf(3), leaf(3), leaf(3)
        first, second = compile(lambda a, b, v, w: ((a * v).sin(), (b * w).sin()))(a.exp(), b.exp(), v, w)
        backward(second)
        untouched = a.grad is None
        with torch.no_grad():
            w.mul_(2)
        backward(first)
        return untouched, a.grad, b.grad, v.grad, w.grad

    agree(scenario, backend)


@torch.library.custom_op("firesteel_tests::wave", mutates_args=())
def _wave(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


_wave.register_fake(torch.empty_like)
_wave.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0].cos() * _Reverse.strength,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_the_formula_of_a_custom_operator_reads_state_when_it_runs():
    def scenario(compile):
        f, x = compile(lambda x: _wave(x) + 1), leaf(3)
        for strength in (1.0, 5.0):
            _Reverse.strength = strength
            backward(f(x))
        return x.grad

    agree(scenario)


def test_a_backward_that_stops_being_capturable_says_why():
    class Moody(torch.autograd.Function):
        branches = False

        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return -grad if Moody.branches and grad.sum() > 0 else grad

    y = firesteel.compile(lambda x: Moody.apply(x), fullgraph=True, backend="eager")(leaf(3))
    Moody.branches = True
    with pytest.raises(RuntimeError, match="needs the value of a tensor.*firesteel.disable"):
        backward(y)


def test_a_view_made_under_no_grad_is_returned_after_a_write_to_its_base():
    def fn(x):
        flat = x.view(-1)
        x.add_(1)
        return flat

    compiled, x = firesteel.compile(fn), torch.ones(2, 3, requires_grad=True)
    with torch.no_grad():
        flat = compiled(x)
    assert flat.tolist() == [2] * 6 and flat.data_ptr() == x.data_ptr()
    assert [found.id for found in firesteel.stats(compiled).graph_breaks] == ["unsupported-tensor"]
