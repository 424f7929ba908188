"""Sizes and numbers that vary, sizes that depend on data, asserts and control flow."""

import math

import pytest
import torch
import torch.nn.functional as F
from tracing.autodiff.tensor_support import agree, backward, leaf, outcome

import firesteel

backends = pytest.mark.parametrize("backend", ["eager", "native"])


def trained(f, *inputs):
    results = f(*inputs)
    backward(results)
    return results, [t.grad for t in inputs if isinstance(t, torch.Tensor)]


@backends
def test_one_graph_serves_every_size(backend):
    def fn(x, w):
        batch, length, width = x.shape
        heads = (x @ w).view(batch, length, 2, width // 2).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return torch.cat([mixed.transpose(1, 2).reshape(batch, length, width)[:, 1:], x], 1).softmax(1), batch * length

    def scenario(compile):
        f = compile(fn)
        return [trained(f, leaf(b, n, 4), leaf(4, 4)) for b, n in ((2, 5), (3, 7), (7, 3), (4, 4))]

    agree(scenario, backend, compilations=2)


@backends
def test_sizes_zero_and_one_and_other_strides(backend):
    def scenario(compile):
        f = compile(lambda x, y: (x + y).sum(0), dynamic=True)
        sizes = [((3, 4), (3, 4)), ((1, 4), (3, 4)), ((0, 4), (0, 4)), ((5, 2), (5, 1))]
        return [trained(f, leaf(*a), leaf(*b)) for a, b in sizes], f(torch.randn(4, 3).t(), torch.randn(3, 9)[:, :4])

    agree(scenario, backend)


@backends
def test_arithmetic_on_sizes_is_pythons(backend):
    def fn(x, k):
        n = x.shape[0]
        return x * ((3 - n) // 2) + (k - n) % 3, (k - n) // -4, n / 3, int(math.sqrt(n)), round(n * 0.5), max(n, k)

    def scenario(compile):
        f = compile(fn)
        return [f(torch.ones(n), k) for n, k in ((2, 1), (5, -3), (9, 4), (6, -8), (7, 20))]

    agree(scenario, backend, compilations=2)


@backends
def test_floats_round_as_in_python(backend):
    def scenario(compile):
        f = compile(lambda x, a: (x * (a + 1e16 - 1e16), torch.full((2,), 0.1 * a, dtype=torch.float64)))
        return [trained(f, leaf(3), a) for a in (0.5, 1.5, 2.75, -3.25)]

    agree(scenario, backend, compilations=2)


DATA_DEPENDENT = {
    "item": lambda x, i: x * x.detach().sum().item() + i[0].item(),
    "tolist": lambda x, i: torch.tensor(i.tolist()) * x[:2],
    "mask": lambda x, i: x[x > 0] * x.cos()[x > 0],
    "one mask twice": lambda x, i: (lambda keep: x[keep] + x.exp()[keep])(x > 0).sum(),
    "masked_select": lambda x, i: x.masked_select(x < 0).exp(),
    "unique": lambda x, i: (x.detach().round().unique(return_counts=True), x * 2),
    "slice": lambda x, i: x[i[0] : i[1]].sin(),
    "strided slice": lambda x, i: x.view(3, 2)[i[0] :: 2, ..., : i[1]] * 2,
    "position": lambda x, i: x[i[0]] * x,
    "factory": lambda x, i: x.sum() * torch.ones(i[1].abs().item()),
    "assignment": lambda x, i: (lambda y: (y.__setitem__(slice(i[0], i[1]), 7.0), y)[1])(x * 2),
    "where": lambda x, i: x[torch.where(x > 0)[0]].cumsum(0),
    "repeat": lambda x, i: x[:2].repeat_interleave(i.abs()),
}


@backends
@pytest.mark.parametrize("fn", DATA_DEPENDENT.values(), ids=DATA_DEPENDENT)
def test_values_that_depend_on_data(fn, backend):
    def scenario(compile):
        f = compile(fn)
        return [trained(f, leaf(6), torch.tensor(i)) for i in ((1, 4), (-4, 9), (5, 2), (0, -1))]

    agree(scenario, backend, compilations=1)


def test_a_branch_on_a_data_dependent_size_names_its_origin():
    def fn(x):
        found = x.nonzero()
        return x + 1 if found.shape[0] > 2 else x

    with pytest.raises(firesteel.GraphBreakError, match=r"(?s)nonzero.*test_symbolic_programs.*torch\._check"):
        firesteel.compile(fn, fullgraph=True, backend="eager")(torch.ones(3))


@backends
def test_a_check_is_a_fact_and_is_enforced(backend):
    def fn(x):
        count = x.nonzero().shape[0]
        torch._check(count > 2)
        torch._assert_async(x.min() >= 0)
        return x + 1 if count > 2 else x

    def scenario(compile):
        f = compile(fn)
        return [outcome(f, torch.tensor(v)) for v in ([1.0, 2, 3], [1.0, 0, 3], [1.0, -2, 3], [4.0, 5, 6])]

    agree(scenario, backend, compilations=1)


@pytest.fixture
def plain_control_flow():
    """In eager these would start torch.compile, so the oracle runs plain Python in their place."""

    def cond(predicate, true_fn, false_fn, operands=()):
        if torch.compiler.is_compiling():
            return torch.cond(predicate, true_fn, false_fn, operands)
        return (true_fn if predicate else false_fn)(*operands)

    def while_loop(test, body, carried):
        if torch.compiler.is_compiling():
            return torch.while_loop(test, body, carried)
        while test(*carried):
            carried = body(*carried)
        return carried

    return cond, while_loop


@backends
def test_cond_has_gradients_for_operands_and_closures(backend, plain_control_flow):
    cond, _ = plain_control_flow

    def fn(x, w):
        y = x.sin()
        return cond(
            x.sum() > 0, lambda x: (x * y * w, x.sum()), lambda x: (x.exp() + y * w.detach() + w, y.mean()), (x,)
        )

    def scenario(compile):
        f = compile(fn)
        return [
            trained(f, torch.full((n,), v, requires_grad=True), leaf(n)) for n, v in ((3, 1.0), (4, -2.0), (5, 3.0))
        ]

    agree(scenario, backend, compilations=2)


@backends
def test_cond_on_sizes_with_sizes_as_results(backend, plain_control_flow):
    cond, _ = plain_control_flow

    def fn(x):
        n = x.shape[0]
        y, m = cond(n > 4, lambda x, n: (x[:2] * n, n + 1), lambda x, n: (x.cos(), n * 2), (x, n))
        return y * m, m

    def scenario(compile):
        f = compile(fn, dynamic=True)
        return [trained(f, leaf(n)) for n in (3, 6, 4, 9)]

    agree(scenario, backend, compilations=1)


@backends
def test_facts_and_symbols_stay_in_their_branch(backend, plain_control_flow):
    cond, _ = plain_control_flow

    def fn(x, flag):
        count = x.nonzero().shape[0]

        def sure():
            torch._check(count == 2)
            return (x > 1).nonzero().sum() + count

        return cond(flag, sure, lambda: (x > 1).nonzero().sum() - count) + count

    def scenario(compile):
        f = compile(fn)
        rows = ([1.0, 2, 0], [3.0, 2, 2])
        return [outcome(f, torch.tensor(row), torch.tensor(flag)) for row in rows for flag in (True, False)]

    agree(scenario, backend, compilations=1)


@backends
def test_while_loop(backend, plain_control_flow):
    _, while_loop = plain_control_flow

    def fn(x, limit):
        return while_loop(lambda i, y: y.sum() < limit, lambda i, y: (i + 1, y * 2 + x), (0, x.clone()))

    def scenario(compile):
        f = compile(fn)
        return [tuple(f(torch.rand(3), torch.tensor(limit))) for limit in (20.0, 300.0, -1.0)]

    agree(scenario, backend, compilations=1)


def test_an_operator_that_needs_static_sizes_is_compiled_for_each():
    def scenario(compile):
        f = compile(lambda x: torch.cov(x), dynamic=True)
        return [trained(f, leaf(2, n)) for n in (3, 4)]

    agree(scenario)
