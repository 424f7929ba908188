"""The stages of a compilation, one at a time."""

import torch
from torch.testing import assert_close

import firesteel
from firesteel import pipeline
from firesteel.api.native import compile_native
from firesteel.capture.history import History
from firesteel.capture.trace import capture
from firesteel.core.code import GraphCode
from firesteel.core.guards import Miss
from firesteel.core.starts import Entry
from firesteel.passes.driver import Rewriter
from firesteel.runtime.segment import load


def logged_tanh(x, log):
    log.append(len(x))
    return (x * 2).tanh()


def trace_of(function, *args):
    breaks = []
    trace = capture(Entry(function, args, {}), History(None), set(), breaks.append)
    assert breaks == []
    return trace


def test_capture_runs_no_pass_and_commits_no_effect(monkeypatch):
    monkeypatch.delattr(Rewriter, "of_copy")
    log = []
    trace = trace_of(logged_tanh, torch.randn(3, requires_grad=True), log)
    assert log == [] and trace.joint.differentiable
    guards, _, rest = str(trace).partition("\ngraph:")
    graph, _, effects = rest.partition("\nthen:")
    assert "the number of arguments is 2" in guards and "tanh_backward" in graph and "append" in effects


def test_a_linked_segment_is_data_that_loads_again_and_again():
    x = torch.randn(3)
    trace = trace_of(logged_tanh, x, [])
    graph, split = pipeline.partition(trace.joint, simplify=True)
    code = pipeline.generate(pipeline.schedule(graph, compile_native), compile_native)
    linked = pipeline.link(trace, graph, split, code)
    assert isinstance(linked.forward.code, GraphCode)
    assert "def segment(args, kwargs):" in str(linked) and "def run(context" in str(linked)
    for _ in range(2):
        segment, log = load(linked, compile_native.load), []
        assert_close(segment.run((x, log), {}), (x * 2).tanh())
        assert log == [3]
        assert type(segment.run((x.double(), log), {})) is Miss


def test_no_stage_after_capture_runs_under_the_users_function_modes():
    class Passing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    def backend(graph, examples):
        devices.append(torch.empty(0).device.type)
        return graph

    devices, x = [], torch.randn(3)
    with torch.device("meta"), Passing():
        result = firesteel.compile(lambda x: x.sin(), backend=backend, fullgraph=True)(x)
        assert torch.empty(0).is_meta
    assert devices == ["cpu"]
    assert_close(result, x.sin())
