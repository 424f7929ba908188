"""Short runs of the sweeps, and proof that they notice faults. `make fuzz` and `make operators` run them in full."""

import os

import pytest
import torch
from sweeps import fuzz, operators
from sweeps.isolation import outcomes
from sweeps.programs import Program, generate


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


def test_programs_follow_from_their_seeds():
    assert generate(5) == generate(5) != generate(6)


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
    program = Program(setup, ("x0",), ("v0 = x0 * 1",), ("v0",), ((1, 2, 3),), "cpu")
    assert fuzz.difference(program, "aot_eager") is None
    assert fuzz.difference(program, _faulty(FAULTS[kind])).startswith(kind)


def test_a_crash_is_one_failure():
    results = dict(outcomes(lambda item: os._exit(3) if item == 1 else item * 2, range(4)))
    assert results == {0: 0, 1: "crash: the process ended with status 3", 2: 4, 3: 6}


@pytest.mark.parametrize("name", ["logsumexp", "nn_functional_batch_norm", "nn_functional_avg_pool1d", "sort"])
def test_operator_samples_agree_with_eager(name):
    assert operators.check(name, torch.float32, samples=2, layouts=True) == "passed"
