"""One function decides what a fault becomes, no other handler hides one, and what runs uncompiled is counted."""

import ast
import collections
import gc
import re
from pathlib import Path

import pytest
import torch
from api.api_support import smooth
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import firesteel
from firesteel.devices.cpu import checks
from firesteel.passes import templates
from firesteel.runtime import tiering
from firesteel.tracing.recording import natives

POLICY = "hands the error to handle_fault"
CARRIES = "carries the error on to the policy, past the program's own handlers"
RERAISES = "tidies up, and raises the same error"
REFUSAL = "PyTorch may refuse with any type; reraise_unless_refusal lets the rest through"
PROGRAMS = "the error is the interpreted program's own, and is thrown into it"
PYTHON = "a twin of CPython, which does the same"

# For each function, the reason of each of its handlers.
BROAD_HANDLERS = {
    "tracing/autodiff/joint.py:trace_backward": ["words a break as an error, and raises the rest unchanged"],
    "tracing/autodiff/forward_code.py:<generated>": [RERAISES],
    "capture/natives/autograd.py:recorded": [REFUSAL],
    "capture/natives/autograd.py:_recomputed": [PROGRAMS],
    "capture/natives/caches.py:_try_out": [PROGRAMS],
    "capture/cached_calls.py:cached_result": ["the program's own error fails a guard, and the next trace raises it"],
    "capture/tracer.py:run_whole": ["the program's own error becomes a break, at which it is raised for real"],
    "capture/segment.py:<generated>": ["the dispatcher replays the call, and hands what is left to handle_fault"],
    "capture/tensors.py:call": [REFUSAL],
    "capture/trace.py:_run": ["the program ends in this error, so the call runs uncompiled and raises it"],
    "capture/tracer.py:_hook": [CARRIES],
    "capture/tracer.py:observe": [PROGRAMS],
    "capture/tracer.py:real": [PROGRAMS],
    "core/signals.py:__call__": ["around the user's signal handler, whose exception is raised a little later"],
    "core/premises.py:import_error": ["around an import of the program's, whose outcome is compared with the trace's"],
    "store/backwards.py:fitting": [POLICY],
    "store/backwards.py:put": [POLICY],
    "store/compiler.py:_load": [POLICY],
    "store/compiler.py:keep": [POLICY],
    "api/compiled.py:compiled": [RERAISES],
    "pipeline.py:compile_backward": [POLICY],
    "runtime/arena.py:empty": [RERAISES],
    "runtime/dispatch.py:_compile": [POLICY],
    "runtime/dispatch.py:_may_compile": [POLICY],
    "runtime/tiering.py:counted": [POLICY],
    "interpreter/generators.py:resume_generator": [RERAISES],
    "interpreter/lookup.py:directly": [PROGRAMS],
    "interpreter/lookup.py:finish_import": [PROGRAMS],
    "interpreter/machine.py:_call_function": [PROGRAMS],
    "interpreter/machine.py:native": [PROGRAMS],
    "interpreter/machine.py:run": [CARRIES, RERAISES],
    "interpreter/machine.py:run_to_error": ["throws an interruption into a program that runs for real"],
    "interpreter/machine.py:step": [RERAISES],
    "interpreter/tracebacks.py:call_from": ["catches what it has just raised, to make it the handled exception"],
    "interpreter/twins/generator.py:finalise": [PYTHON],
    "interpreter/twins/generator.py:throw": [PYTHON],
    "interpreter/twins/statements.py:delegate_throw": [PYTHON],
    "artifact/archive.py:save": [RERAISES],
    "passes/driver.py:expand": [REFUSAL],
    "tracing/recording/control.py:cond": [REFUSAL],
    "tracing/recording/inference.py:_at_present_sizes": [REFUSAL],
    "tracing/recording/inference.py:_compute": [REFUSAL, REFUSAL],
    "tracing/recording/inference.py:_second_opinion": [REFUSAL],
    "core/cache.py:put": [RERAISES],
}
BROAD = re.compile(r"\b(Base)?Exception\b")


def broad_handlers(node, function="<module>"):
    match node:
        case ast.FunctionDef(name):
            function = name
        case ast.ExceptHandler(kind) if kind is None or BROAD.search(ast.unparse(kind)):
            yield function
        case ast.Call(callee) if ast.unparse(callee).endswith("suppress") and BROAD.search(ast.unparse(node)):
            yield function
        case ast.Constant(str(text)) if re.search(r"\bexcept(:| [^:\n]*\b(Base)?Exception\b[^:\n]*:)", text):
            yield "<generated>"
    for child in ast.iter_child_nodes(node):
        yield from broad_handlers(child, function)


def test_every_broad_handler_has_a_reason():
    root = Path(firesteel.__file__).parent
    found = collections.Counter(
        f"{path.relative_to(root).as_posix()}:{function}"
        for path in root.rglob("*.py")
        if "except" in (text := path.read_text(encoding="utf-8")) or "suppress" in text
        for function in broad_handlers(ast.parse(text))
    )
    assert dict(found) == {place: len(reasons) for place, reasons in BROAD_HANDLERS.items()}


def broken(*given):
    raise ValueError("planted")


def counts(*compiled):
    stats = firesteel.stats(*compiled)
    return stats.compilations, stats.faults, stats.uncompiled_calls


def test_a_fault_is_an_error_in_the_tests():
    with pytest.raises(RuntimeError, match="failed to compile .*planted"):
        firesteel.compile(smooth, backend=broken)(torch.ones(2))


def test_a_slip_in_the_recorder_is_not_taken_for_an_operators_error(monkeypatch):
    monkeypatch.delattr(natives, "call")
    with pytest.raises(RuntimeError, match=r"failed to compile .*AttributeError"):
        firesteel.compile(smooth)(torch.ones(2))


def test_a_slip_in_a_template_is_not_taken_for_a_gap_in_pytorchs_tables(monkeypatch):
    monkeypatch.delattr(templates, "on_fake_tensors")
    with pytest.raises(RuntimeError, match=r"failed to compile .*NameError"):
        firesteel.compile(lambda x: x.log_softmax(0))(torch.ones(2))


def test_guards_that_fail_to_compile_stay_in_python_with_a_warning(monkeypatch, fallback):
    monkeypatch.setattr(tiering, "HOT_CALLS", 1)
    monkeypatch.setattr(checks, "accelerate", broken)
    compiled, x = firesteel.compile(smooth), torch.ones(2)
    with pytest.warns(RuntimeWarning, match="guards of .*planted") as warned:
        assert_close([compiled(x), compiled(x)], [smooth(x)] * 2)
    assert len(warned) == 1 and warned[0].filename == __file__ and counts(compiled) == (1, 1, 0)


def test_calls_after_a_fault_are_counted(fallback):
    compiled = firesteel.compile(smooth, backend=broken)
    with pytest.warns(RuntimeWarning, match="planted"):
        for _ in range(3):
            compiled(torch.ones(2))
    assert counts(compiled) == (0, 1, 3)


def test_each_backward_that_pytorch_runs_is_counted(fallback):
    backends = iter([lambda graph, inputs: graph, broken])
    compiled = firesteel.compile(smooth, backend=lambda *given: next(backends)(*given))
    with pytest.warns(RuntimeWarning, match="backward of .*planted"):
        for _ in range(2):
            compiled(torch.ones(2, requires_grad=True)).sum().backward()
    assert counts(compiled) == (1, 1, 2)


def test_calls_past_the_limit_under_a_mode_and_replays_are_counted():
    compiled = firesteel.compile(lambda x, index: x[index], dynamic=False, options={"recompile_limit": 1})
    x, index = torch.ones(2), torch.tensor([0])
    compiled(x, index)
    assert counts(compiled) == (1, 0, 0)
    with FlopCounterMode(display=False):
        compiled(x, index)
    with pytest.raises(IndexError):
        compiled(x, index + 5)
    with pytest.warns(RuntimeWarning, match="now run uncompiled"):
        compiled(torch.ones(3), index)
    assert counts(compiled) == (1, 0, 3)


def test_the_totals_of_the_process_outlive_a_function_and_end_at_a_reset():
    def fn(x):
        firesteel.graph_break()
        return smooth(x)

    firesteel.reset()
    kept, dropped, x = firesteel.compile(smooth), firesteel.compile(fn), torch.ones(2)
    kept(x), dropped(x)
    with FlopCounterMode(display=False):
        dropped(x)
    del dropped
    gc.collect()
    stats = firesteel.stats()
    assert counts() == (2, 0, 1) and stats.kernels == firesteel.stats(kept).kernels > 0
    assert "explicit-break" in [found.id for found in stats.graph_breaks]
    firesteel.reset()
    assert counts() == (0, 0, 0) and not firesteel.stats().graph_breaks
