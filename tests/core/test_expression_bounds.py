"""Chains of operators keep indices, sizes and guards small. Unbounded, each of these doubles with every link."""

import math

import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel.core.loop_body import indexing
from firesteel.passes import mask_formulas
from firesteel.tracing.recording.symbols import Symbols


def chain(link, length):
    def fn(x):
        for position in range(length):
            x = link(x, position)
        return x.reshape(-1) + 1

    return fn


def assert_as_eager(compiled, fn, x):
    got, want = compiled(x), fn(x)
    torch.testing.assert_close(got, want)
    if x.requires_grad:
        weights = torch.randn_like(want)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (got, want)))


SHUFFLES = {
    "reshape": lambda x, k: x.reshape((6, 35) if k % 2 else (10, 21)).t(),
    "flip": lambda x, k: x.flip(0).t().reshape(x.shape) + 1,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", SHUFFLES)
def test_indices_stay_small(name, dynamic, monkeypatch):
    counts, substitute = [], indexing.Index.substitute

    def counted(index, *args):
        counts.append(index.count_quotients())
        return substitute(index, *args)

    monkeypatch.setattr(indexing.Index, "substitute", counted)
    fn = chain(SHUFFLES[name], 12)
    assert_as_eager(firesteel.compile(fn, fullgraph=True, dynamic=dynamic), fn, torch.randn(10, 21, requires_grad=True))
    assert 0 < max(counts) < 100


def test_a_short_chain_is_one_kernel():
    compiled = firesteel.compile(chain(SHUFFLES["reshape"], 3), fullgraph=True)
    compiled(torch.randn(210))
    assert firesteel.stats(compiled).kernels == 1


def same_padding(x, k):
    padding = max((math.ceil(len(x) / 2) - 1) * 2 + 3 - len(x), 0)
    return F.pad(x, (padding // 2, padding - padding // 2))[:-2:2]


RESIZES = {
    "same padding": same_padding,
    "pad to a multiple": lambda x, k: F.pad(x, (0, -len(x) % (k + 3))),
    "evens then odds": lambda x, k: torch.cat([x[::2], x[1::2]]),
    "drop a seventh": lambda x, k: x[len(x) // 7 :],
}


@pytest.mark.parametrize("name", RESIZES)
def test_sizes_stay_small(name):
    lengths = []

    def backend(graph, examples):
        values = [node.meta.get("val") for node in graph.graph.nodes]
        lengths.extend(len(str(value.shape)) for value in values if isinstance(value, torch.Tensor))
        return graph

    fn = chain(RESIZES[name], 7)
    firesteel.compile(fn, fullgraph=True, dynamic=True, backend=backend)(torch.randn(1000))
    assert 0 < max(lengths) < 500


@pytest.mark.parametrize("name", RESIZES)
def test_named_sizes_follow_the_input(name):
    fn = chain(RESIZES[name], 5)
    compiled = firesteel.compile(fn, fullgraph=True, dynamic=True)
    for size in (1000, 1003, 777):
        assert_as_eager(compiled, fn, torch.randn(size, requires_grad=True))
    assert firesteel.stats(compiled).compilations == 1


def test_named_sizes_export():
    class Model(torch.nn.Module):
        def forward(self, x):
            return chain(RESIZES["evens then odds"], 4)(x)

    program = firesteel.export(Model(), (torch.randn(100),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert_as_eager(program.module(), Model(), torch.randn(77))


def test_guards_on_computed_numbers_stay_small(monkeypatch):
    def fn(x):
        a, b = x.shape
        for _ in range(12):
            a, b = (a * 3 + b) % 17 + a // 2, max(a - b, b // 3) + 1
        return x * a if (a + b) % 2 else x * b

    lengths, conditions = [], Symbols.conditions

    def measured(symbols):
        found = list(conditions(symbols))
        lengths.extend(len(str(condition.test)) for condition in found)
        return found

    monkeypatch.setattr(Symbols, "conditions", measured)
    compiled = firesteel.compile(fn, fullgraph=True, dynamic=True)
    for rows in range(8, 20):
        assert_as_eager(compiled, fn, torch.randn(rows, 29))
    assert firesteel.stats(compiled).compilations == 2
    assert 0 < max(lengths) < 10_000


def test_a_mask_that_reuses_its_parts_is_not_written_out(monkeypatch):
    visits, element = [], mask_formulas.element
    monkeypatch.setattr(mask_formulas, "element", lambda node, at: visits.append(node) or element(node, at))

    def attend(x, links):
        position = torch.arange(x.shape[2])
        for _ in range(links):
            position = position + position
        return F.scaled_dot_product_attention(x, x, x, position[:, None] >= position)

    for links in (1, 14):
        fn = lambda x, links=links: attend(x, links)  # noqa: E731
        assert_as_eager(firesteel.compile(fn, fullgraph=True, dynamic=True), fn, torch.randn(2, 2, 8, 16))
    assert 0 < len(visits) < 2000
