"""A forward and its traced backward run from their description alone, once the trace is gone."""

import gc
import weakref

import pytest
import torch

from firesteel import passes
from firesteel.core.graphs import CompiledGraph
from firesteel.runtime.autograd import load_wrapper
from firesteel.tracing import autodiff
from firesteel.tracing.recording import Recorder


class OnlyExpected:
    """A `BackwardCompiler` that has one graph and cannot trace."""

    def __init__(self, graph):
        self.graph, self.compilations = graph, 0

    def known(self, real):
        return ()

    def trace(self, real):
        raise LookupError(real.request)

    def compile(self, backward):
        self.compilations += 1
        return CompiledGraph(self.graph)


def logits_and_loss(x, w):
    logits = (x @ w).tanh()
    return logits, (logits * logits).sum()


def operands():
    torch.manual_seed(0)
    return torch.randn(3, 4), torch.randn(4, 2, requires_grad=True)


@pytest.fixture
def loaded():
    rec = Recorder(None)
    joint = autodiff.trace_joint(rec, rec.call(logits_and_loss, tuple(map(rec.add_tensor, operands())), {}))
    with autodiff.neutral_modes():
        split = passes.partition(joint.graph, inputs=joint.inputs, outputs=joint.outputs)
        wrapper = autodiff.describe(joint, split.saved, split.backward)
    for module in (split.forward, split.backward):
        for node in module.graph.nodes:
            node.meta.clear()  # the graphs stand for machine code, which holds no fakes
    compiler = OnlyExpected(split.backward)
    run = load_wrapper(wrapper, CompiledGraph(split.forward), compiler)
    traced = [weakref.ref(part) for part in (rec, joint, *joint.nodes[0].roots, *(t.fake for t in rec.inputs.tensors))]
    return run, wrapper, compiler, traced


def test_the_expected_backward_runs_after_the_trace_is_collected(loaded):
    run, _, compiler, traced = loaded
    gc.collect()
    assert [reference() for reference in traced] == [None] * len(traced)
    x, w = operands()
    expected = torch.autograd.grad(logits_and_loss(x, w)[1], w)
    loss = run(None, x, w)[1]
    assert compiler.compilations == 0
    torch.testing.assert_close(torch.autograd.grad(loss, w, retain_graph=True), expected)
    torch.testing.assert_close(torch.autograd.grad(loss, w), expected)
    assert compiler.compilations == 1
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_any_other_backward_is_asked_of_the_compiler(loaded):
    logits, _ = loaded[0](None, *operands())
    with pytest.raises(LookupError) as caught:
        logits.sum().backward()
    assert caught.value.args[0].kinds == (torch.Tensor, None)


def test_the_description_prints_its_code_and_layers(loaded):
    text = str(loaded[1])
    assert "def run(context, i0, i1):" in text and "def backward(call, saved, bound):" in text
    assert "layers=[[1], [0]]" in text
