"""Run a scenario uncompiled and compiled, and compare all that it observes."""

import torch

import firesteel


def assert_same(got, want):
    if isinstance(want, torch.Tensor):
        assert type(got) is type(want)
        assert got.requires_grad == want.requires_grad
        torch.testing.assert_close(got.as_subclass(torch.Tensor), want.as_subclass(torch.Tensor), equal_nan=True)
    elif isinstance(want, dict):
        assert list(got) == list(want)
        assert_same(list(got.values()), list(want.values()))
    elif isinstance(want, list | tuple):
        assert type(got).__name__ == type(want).__name__ and len(got) == len(want)
        for one, other in zip(got, want):
            assert_same(one, other)
    elif isinstance(want, float):
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6)
    else:
        assert type(got) is type(want) and got == want, (got, want)


def compare(scenario, *, breaks=(), compilations=None, backend=None, **options):
    """`scenario(compile)` must observe the same either way, with exactly these ids of breaks.

    Without a `backend` it is compiled for "eager", which tests capture alone, and then for "native".
    """
    torch.manual_seed(0)
    want = scenario(lambda fn: fn)
    for each in [backend] if backend else ["eager", "native"]:
        _compare_compiled(scenario, want, breaks, compilations, backend=each, **options)


def _compare_compiled(scenario, want, breaks, compilations, **options):
    made = []

    def compile(fn):
        made.append(firesteel.compile(fn, fullgraph=not breaks, **options))
        return made[-1]

    torch.manual_seed(0)
    assert_same(scenario(compile), want)
    found = [firesteel.stats(compiled) for compiled in made]
    assert all(stats.compilations for stats in found), found
    assert {record.id for stats in found for record in stats.graph_breaks} == set(breaks), found
    if compilations is not None:
        assert sum(stats.compilations for stats in found) == compilations, found


def agrees(**expectations):
    """Turn a scenario into a test."""

    def decorate(scenario):
        def test():
            compare(scenario, **expectations)

        return test

    return decorate
