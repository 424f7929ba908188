"""Short runs of the sweeps, and proof that they notice faults. `make fuzz` and `make operators` run them in full."""

import functools
import json
import os
import types

import pytest
import torch
from sweeps import fuzz, operators, stateful_programs
from sweeps.expected import UNEXPLAINED, ExpectedFailures
from sweeps.isolation import outcomes
from sweeps.programs import Call, Program, generate

import firesteel


@pytest.mark.parametrize("seed", [30475, 31619])
def test_programs_that_once_differed(seed):
    report = fuzz.check(seed)
    assert report is None or report.startswith("break:"), report


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_random_programs_agree_with_eager(first):
    reports = [fuzz.check(seed, varying=0, check_bounds=seed % 2 == 1) for seed in range(first, first + 10)]
    assert not any(reports), "\n".join(filter(None, reports))


@pytest.mark.parametrize("seed", range(100, 108))
def test_random_programs_agree_with_eager_as_sizes_change(seed):
    report = fuzz.check(seed, varying=1)
    assert not report, report


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_stateful_programs_agree_with_eager(first):
    reports = [fuzz.check(seed, stateful=True) for seed in range(first, first + 10)]
    reports = [report for report in reports if report and not fuzz.EXPECTED_BREAK.match(report)]
    assert not reports, "\n".join(reports)


def test_programs_follow_from_their_seeds():
    assert generate(5) == generate(5) != generate(6)
    assert stateful_programs.generate(5) == stateful_programs.generate(5) != stateful_programs.generate(6)


def _faulty(spoil):
    return lambda gm, examples: lambda *inputs: [spoil(result, inputs) for result in gm(*inputs)]


FAULTS = {
    "value": lambda result, inputs: result + 0.01,
    "dtype": lambda result, inputs: result.double(),
    "strides": lambda result, inputs: result.t().contiguous().t(),
    "aliasing": lambda result, inputs: inputs[0].detach(),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_the_fuzzer_notices(kind):
    setup = ("x0 = data(0, [b, c], torch.float32)",)
    program = Program(setup, ("x0",), ("v0 = x0 * 1",), ("v0",), (Call((1, 2, 3)),), "cpu")
    assert fuzz.difference(program, "aot_eager") is None
    assert fuzz.difference(program, _faulty(FAULTS[kind])).startswith(kind)


def _stale(function, **_):
    """A faulty compiler, which keeps the results of the first call."""
    return functools.partial(lambda kept, *inputs: kept.setdefault(0, function(*inputs)), {})


def _then(effect):
    """A faulty compiler, whose code does something more than the program."""
    return lambda function, **_: lambda *inputs: (function(*inputs), effect(inputs[0]))[0]


@pytest.mark.parametrize(
    "kind, statement, compiler",
    [
        ("generator", "r0 = torch.rand_like(x0)", _then(torch.rand_like)),
        ("calls", "r0 = torch.ops.fuzz.count(x0)", _then(torch.ops.fuzz.count)),
        ("modes", "r0 = x0 + 1", _then(lambda x: torch.set_grad_enabled(False))),
        ("value", "r0 = torch.rand_like(x0)", lambda function, **_: lambda x: (function(x)[0] + 1e-6,)),
        ("value", "r0 = x0 + torch.is_anomaly_enabled()", _stale),
        ("is_inference", "r0 = x0 + 1", lambda function, **_: torch.inference_mode()(function)),
    ],
)
def test_the_fuzzer_notices_state(monkeypatch, kind, statement, compiler):
    calls = Call((1, 2, 3)), Call((1, 2, 3), ("anomaly",))
    program = Program(("x0 = data(0, [b, c], torch.float32)",), ("x0",), (statement,), ("r0",), calls, "cpu")
    stats = types.SimpleNamespace(compilations=1, uncompiled_calls=0, faults=0)
    monkeypatch.setattr(firesteel, "stats", lambda compiled: stats)
    monkeypatch.setattr(firesteel, "compile", lambda function, **_: function)
    assert fuzz.difference(program) is None
    monkeypatch.setattr(firesteel, "compile", compiler)
    with torch.enable_grad():
        assert fuzz.difference(program).startswith(kind)


@pytest.fixture
def failures(tmp_path):
    path = tmp_path / "failures.json"
    path.write_text(json.dumps({"Sparse": {"a: break": ["float32"], "b: break": ["float32", "int64"]}}))
    return path


@pytest.mark.parametrize(
    "run, kinds, passes, printed",
    [
        ("float32", {"a": "break", "c": None}, True, []),
        ("float32", {"a": "break", "c": "break"}, False, ["NEW FAILURE c: break"]),
        ("float32", {"a": "value"}, False, ["NEW FAILURE a: value", "NO LONGER FAILS a: break"]),
        ("float32", {"a": None}, True, ["NO LONGER FAILS a: break"]),
        ("int64", {"a": "break"}, False, ["NEW FAILURE a: break"]),
    ],
)
def test_a_sweep_is_judged_by_its_list(failures, capsys, run, kinds, passes, printed):
    before = failures.read_text()
    assert ExpectedFailures(failures, run).judge(kinds) == passes
    assert capsys.readouterr().out.splitlines()[:-1] == printed
    assert failures.read_text() == before


def test_an_update_keeps_causes_and_other_runs_and_asks_for_new_causes(failures):
    kinds = {"a": "break", "b": None, "c": "value"}
    assert not ExpectedFailures(failures, "int64").judge(kinds, update=True)
    assert json.loads(failures.read_text()) == {
        "Sparse": {"a: break": ["float32", "int64"], "b: break": ["float32"]},
        UNEXPLAINED: {"c: value": ["int64"]},
    }
    assert not ExpectedFailures(failures, "int64").judge(kinds)


def test_one_unlisted_failure_fails_the_operator_sweep(monkeypatch, failures):
    names = ["to_sparse", "abs"]
    monkeypatch.setattr(operators, "outcomes", lambda run, names, jobs: ((name, run(name)) for name in names))
    assert operators.main(names) == 0
    monkeypatch.setattr(operators, "FAILURES", failures)
    assert operators.main(names) == 1


def test_a_crash_is_one_failure():
    results = dict(outcomes(lambda item: os._exit(3) if item == 1 else item * 2, range(4)))
    assert results == {0: 0, 1: "crash: the process ended with status 3", 2: 4, 3: 6}


@pytest.mark.parametrize("name", ["logsumexp", "nn_functional_batch_norm", "nn_functional_avg_pool1d", "sort"])
def test_operator_samples_agree_with_eager(name):
    assert operators.check(name, torch.float32, samples=2, layouts=True) == "passed"
