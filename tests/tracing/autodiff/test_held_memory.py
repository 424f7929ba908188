"""A compiled call holds no tensor for longer than eager does, and needs no garbage collection to let go."""

import gc
import weakref

import pytest
import torch
from torch import nn
from tracing.autodiff.tensor_support import agree, backward, leaf


@pytest.fixture(autouse=True)
def no_collection():
    gc.disable()
    yield
    gc.enable()


def memory(tensor):
    """Dies with the tensor's storage, whatever aliases it has."""
    return weakref.ref(tensor.untyped_storage())


def alive(references):
    return [reference() is not None for reference in references]


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("inner", [torch.sin, _Double.apply])
def test_a_detached_state_keeps_no_earlier_batch(inner, dynamic):
    def scenario(compile):
        cell, head = nn.RNNCell(4, 4), nn.Linear(4, 1)

        def step(x, state):
            state = state.detach()
            return head(x + state).square().mean(), cell(x, state) + inner(head.bias)

        f, state, batches = compile(step), torch.zeros(2, 4), []
        for _ in range(5):
            batches.append(memory(x := torch.randn(2, 4)))
            loss, state = f(x, state)
            loss.backward()
        return alive(batches), head.weight.grad

    agree(scenario, "native", dynamic=dynamic)


@pytest.mark.parametrize("dropped", ["before backward", "after backward"])
def test_a_running_total_keeps_no_batch(dropped):
    def scenario(compile):
        v, w, b = leaf(4), leaf(4), leaf(4)

        def step(x):
            shared = x + b
            return (shared * v).sum(), (shared * w).sigmoid(), (x * w).exp()

        f, total, batches = compile(step), 0, []
        for _ in range(3):
            batches.append(memory(x := torch.randn(2, 4)))
            loss, *others = f(x)
            if dropped == "before backward":
                others.clear()
            loss.backward()
            total += loss
        del x, others
        return alive(batches), total

    agree(scenario, "native")


def test_an_output_that_is_gone_can_be_differentiated_through_its_results():
    def scenario(compile):
        a, b = leaf(3), leaf(3)
        first, second = compile(lambda a, b: (a.exp().sum(), b.sin()))(a, b)
        second = second * 2
        first.backward()
        backward(second)
        return a.grad, b.grad

    agree(scenario, "native")


def test_an_input_that_no_backward_reads_is_not_kept():
    def scenario(compile):
        source, w = leaf(3), leaf(3)
        inputs = [torch.randn(3), source * 2]
        references = [*map(memory, inputs)]
        y = compile(lambda a, b, w: a + b + w.sin())(*inputs, w)
        inputs.clear()
        return alive(references), torch.autograd.grad(y.square().sum(), (source, w), create_graph=True)

    agree(scenario, "native")


def test_an_input_that_takes_in_the_result_makes_no_cycle():
    def scenario(compile):
        x = leaf(3) * 2
        x += compile(lambda x: (x + 1).sin())(x)
        reference = memory(x)
        del x
        return alive([reference])

    agree(scenario, "native")


def test_a_backward_that_fails_leaves_nothing_once_its_graph_is_dropped():
    def refuse(grad):
        raise ValueError

    def scenario(compile):
        w, x = leaf(3), torch.randn(3)
        loss, logits = compile(lambda x, w: ((logits := (x * w).sin()).square().sum(), logits))(x, w)
        references = [memory(x)]
        logits.register_hook(refuse)
        try:
            loss.backward()
        except ValueError:
            del x, loss, logits
        return alive(references)

    agree(scenario, "native")


@pytest.mark.parametrize("program", [lambda x, w: x @ w, lambda x, w: _Double.apply(x @ w)])
@pytest.mark.parametrize("how", ["forward", "backward", "twice"])
def test_the_tensors_that_were_traced_are_not_kept(program, how):
    def scenario(compile):
        f, x, w, grad = compile(program), torch.randn(2, 3), leaf(3, 3), torch.randn(2, 3)
        references = [*map(memory, (x, w, grad))]
        y = f(x, w)
        if how != "forward":
            torch.autograd.grad(y, w, grad, create_graph=how == "twice")
        del x, w, grad, y
        return alive(references)

    agree(scenario, "native")


@pytest.mark.parametrize("dynamic", [False, True])
def test_saved_tensors_hooks_can_offload_inputs_and_outputs(dynamic):
    def scenario(compile):
        source, w = leaf(2, 3), leaf(3, 3)
        x, shift = source * 2, torch.randn(2, 3)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.tolist(), torch.tensor):
            y = compile(lambda x, shift, w: ((x + shift) @ w).tanh())(x, shift, w)
        references, loss = [*map(memory, (x, shift, y))], y.sum()
        del x, shift, y
        seen = alive(references)
        (slope,) = torch.autograd.grad(loss, source, create_graph=True)
        slope.square().sum().backward()
        return seen, slope, w.grad

    agree(scenario, "native", dynamic=dynamic)
