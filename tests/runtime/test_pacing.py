"""A callable with graph breaks is left to eager where that is faster. The clock here is the test's own."""

import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.runtime import dispatch, pacing

SETTLED = 1 + pacing.WINDOW + len(pacing.TURNS)


@pytest.fixture
def costs(monkeypatch):
    """The seconds that a call of `broken` takes, compiled and not."""
    found = types.SimpleNamespace(compiled=1e-4, eager=5e-5, now=0.0)
    monkeypatch.setattr(dispatch, "time", types.SimpleNamespace(perf_counter=lambda: found.now))
    return found


@firesteel.disable
def spend(costs, is_compiled):
    costs.now += costs.compiled if is_compiled else costs.eager


def broken(x, costs):
    is_compiled = torch.compiler.is_compiling()
    spend(costs, is_compiled)
    return x.sin().sin(), is_compiled


def ways(f, costs, calls):
    return [f(torch.ones(2), costs)[1] for _ in range(calls)]


def test_the_faster_way_serves_and_is_counted_apart(costs):
    f = firesteel.compile(broken)
    first = ways(f, costs, SETTLED)
    assert all(first[: 1 + pacing.WINDOW]) and not any(ways(f, costs, 20))
    stats = firesteel.stats(f)
    assert (stats.declined_calls, stats.uncompiled_calls) == (first.count(False) + 20, 0)

    costs.eager = 1.0  # as when the inputs grow
    ways(f, costs, pacing.WINDOW)
    assert all(ways(f, costs, 5))


def test_a_trial_that_compiled_code_wins_is_seldom_repeated(costs):
    costs.eager = 2e-4
    found = ways(firesteel.compile(broken), costs, SETTLED + 100)
    assert found.count(False) == pacing.TURNS.count(True) and all(found[SETTLED:])


@pytest.mark.parametrize(
    "seconds, options", [(1.0, {}), (1e-4, {"backend": "eager"}), (1e-4, {"options": {"fused_random": True}})]
)
def test_what_is_never_tried_in_eager(costs, seconds, options):
    costs.compiled = seconds
    assert all(ways(firesteel.compile(broken, **options), costs, SETTLED + 5))


def test_a_checkpoint_recomputes_as_it_computed(costs):
    f, x = firesteel.compile(broken), torch.ones(2, requires_grad=True)
    for _ in range(SETTLED):
        checkpoint(f, x, costs, use_reentrant=False)[0].sum().backward()
    assert not firesteel.stats(f).declined_calls
    torch.testing.assert_close(x.grad, SETTLED * x.sin().cos() * x.cos())
