"""Small writes to large inputs are made in place."""

import pytest
import torch
import torch.nn.functional as F
from sweeps import fuzz

import firesteel
from firesteel.loops import patching
from firesteel.runtime.journal import Journal


def by_slice(cache, new, at):
    cache[:, :, 5:7] = new


def by_row(cache, new, at):
    cache[1, :, 3] += new[0, :, 0]


def by_index_copy(cache, new, at):
    cache.index_copy_(2, at, new)


def by_index(cache, new, at):
    cache[:, :, at] = new


def by_accumulation(cache, new, at):
    cache.index_put_((at % 2, at % 4, at), new[0, 0], accumulate=True)


def by_scatter(cache, new, at):
    cache.scatter_(2, at[:, None].expand_as(new), new)


def from_itself(cache, new, at):
    cache[:, :, 1:3] = cache[:, :, 2:4].clone()


def layer_by_layer(cache, new, at):
    for layer in range(2):
        cache[layer].index_copy_(1, at, new[layer])
        new = new + F.scaled_dot_product_attention(new, cache, cache)


WRITES = [by_slice, by_row, by_index_copy, by_index, by_accumulation, by_scatter, from_itself, layer_by_layer]


@pytest.fixture
def journals(monkeypatch):
    entered = []
    monkeypatch.setattr(Journal, "__enter__", lambda journal: entered.append(journal) or journal)
    return entered


def inputs(*at):
    torch.manual_seed(0)
    return torch.randn(2, 4, 512, 16), torch.randn(2, 4, 2, 16), torch.tensor(at)


def observe(function, arguments):
    try:
        return function(*arguments), arguments[0]
    except (IndexError, RuntimeError) as error:
        return torch.tensor(isinstance(error, IndexError)), arguments[0]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_a_cache_is_not_copied(write, dynamic, journals):
    def step(cache, new, at):
        write(cache, new, at)
        return F.scaled_dot_product_attention(new, cache, cache)

    compiled = firesteel.compile(step, fullgraph=True, dynamic=dynamic)
    for at in ((9, 3), (511, 0)):
        (got, cache), want = observe(compiled, inputs(*at)), observe(step, inputs(*at))
        torch.testing.assert_close((got, cache), want)
        assert cache._version > 0
    assert len(journals) == 2


@pytest.mark.parametrize("write", WRITES)
def test_writes_are_taken_back_when_the_graph_raises(write, journals):
    def step(cache, new, at, first, last):
        before = new[first]
        write(cache, new, at)
        return before + cache[last].sum()

    compiled = firesteel.compile(step, fullgraph=True)
    for at, first, last in (((9, 3), 0, 0), ((9, 3), 7, 0), ((9, 3), 0, 7), ((9, 512), 0, 0)):
        others = torch.tensor([first]), torch.tensor([last])
        got, want = (observe(function, (*inputs(*at), *others)) for function in (compiled, step))
        torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-5)
    assert len(journals) == 4


@pytest.mark.parametrize("read", [lambda c: c[:, :, 5] * 2, lambda c: c.sum(2), lambda c: c[:, :, 4:8].clone()])
def test_a_read_of_the_old_contents_does_not_see_the_write(read):
    def step(cache, new, at):
        old = read(cache)
        by_slice(cache, new, at)
        return old + cache[0, 0, 5, 0]

    compiled = firesteel.compile(step, fullgraph=True)
    torch.testing.assert_close(observe(compiled, inputs(0, 1)), observe(step, inputs(0, 1)), atol=1e-4, rtol=1e-5)


def test_random_programs_agree_when_every_write_is_made_in_place(monkeypatch, journals):
    seeds = 30010, 30042, 30046, 30060, 30062, 30069, 30081, 30119  # of programs that write to part of an input
    monkeypatch.setattr(patching, "SMALLEST", 0)
    monkeypatch.setattr(patching, "SHARE", 1)
    assert [report for seed in seeds if (report := fuzz.check(seed))] == [] and len(journals) >= len(seeds)
