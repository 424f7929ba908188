"""Writes, views and aliases behave as in eager."""

import pytest
import torch
from tracing.autodiff.tensor_support import agree, backward, leaf, outcome

backends = pytest.mark.parametrize("backend", ["eager", "native"])

VIEWS = {
    "slice": lambda x: x[1:, ::2],
    "select": lambda x: x[2],
    "transposed": lambda x: x.t()[1:3],
    "permuted": lambda x: x.view(2, 2, 6).permute(2, 0, 1)[3],
    "diagonal": lambda x: x.diagonal(1),
    "split": lambda x: x.split(4, 1)[1],
    "sizes": lambda x: x.split([1, 3])[1],
    "unbind": lambda x: x.unbind(1)[4],
    "unfold": lambda x: x.unfold(1, 2, 3),
    "strided": lambda x: x.as_strided((2, 3), (7, 2), 1),
    "squeezed": lambda x: x[None, :1].squeeze(),
    "expanded": lambda x: x[0].expand(1, 6),
    "row of expanded": lambda x: x[None].expand(2, 4, 6)[1:],
    "window": lambda x: x.unfold(1, 3, 1)[:, 1],
    "bits": lambda x: x.view(torch.int32)[1],
    "complex": lambda x: torch.view_as_complex(x.view(4, 3, 2)).conj()[1],
    "detached": lambda x: x.detach()[0],
    "data": lambda x: x.data[0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_write_through_a_view_reaches_every_alias(view):
    def fn(x):
        inner, row = x * 2, x[2]
        for base in (x, inner):
            view(base).mul_(3).add_(1)
        return row, row + 1, inner, view(inner), view(x)

    def scenario(compile):
        x = torch.randn(4, 6)
        return compile(fn)(x), x, x._version > 0

    agree(scenario)


@pytest.mark.parametrize("name", ["slice", "select", "transposed", "permuted", "diagonal", "unfold", "strided"])
def test_gradients_pass_through_a_write_to_a_view(name):
    def fn(x, w):
        inner = x * 2
        for base in (x, inner):
            VIEWS[name](base).mul_(w)
        return inner.sin(), VIEWS[name](inner), VIEWS[name](x)

    def scenario(compile):
        source, w = leaf(4, 6), leaf()
        x = source + 1
        results = compile(fn)(x, w)
        backward(results, x)
        return results, x, source.grad, w.grad

    agree(scenario)


@backends
def test_overlapping_inputs_see_each_others_writes(backend):
    def fn(a, b, c):
        before = b.sum()
        a.mul_(2)
        b.add_(1)
        return before, a + 0, b + 0, c + 0

    def scenario(compile):
        f, seen = compile(fn), []
        for cut in (
            lambda p: (p[:4], p[4:8], p[8:]),
            lambda p: (p[2:6], p[:4], p[3:7]),
            lambda p: (p[:4], p[2:6], p[1:5]),
            lambda p: (p[::3], p.view(3, 4).t()[1:, 1:], p[5].expand(2)),
        ):
            pool = torch.randn(12)
            seen += [f(*cut(pool)), pool]
        return seen

    agree(scenario, backend)


@backends
def test_inputs_of_any_layout_are_written_in_place(backend):
    def fn(x):
        x[0] = 5
        return x.add_(1).sum()

    def scenario(compile):
        f, pool = compile(fn), torch.randn(6, 8)
        return [f(x) for x in (pool[1:4, 2:7:2], pool[2:5, 1:6:2], pool.t(), pool[3])], pool

    agree(scenario, backend)


@backends
def test_a_write_to_one_row_of_an_expanded_input_shows_in_all(backend):
    def fn(x):
        x[1].add_(1)
        return x * 2

    def scenario(compile):
        f, row, line = compile(fn), torch.randn(3), torch.randn(6)
        return f(row.expand(2, 3)), row, f(line.unfold(0, 3, 1)), line

    agree(scenario, backend)


@backends
def test_outputs_that_alias_are_real_views(backend):
    def fn(x, w):
        y = x * w
        return y, y[1], y.t(), y.detach(), x[0], x, *y.split(1, 1)

    def scenario(compile):
        x, w = leaf(2, 3), leaf(3)
        results = compile(fn)(x, w)
        results[1].mul_(3)
        backward(results[:6])
        return results[:6], x, x.grad, w.grad, results[5] is x

    agree(scenario, backend)


def test_equal_views_are_distinct_objects():
    def scenario(compile):
        first, second = compile(lambda x: ((row := x.t()), row[...]))(torch.randn(2, 3))
        return first.t_(), second

    agree(scenario)


@backends
def test_a_lone_view_can_be_written_afterwards(backend):
    def scenario(compile):
        x = leaf(3, 4)
        y = compile(lambda x: (x * 2).t()[1:])(x)
        backward(y.mul_(x[0, 0]))
        return y, x.grad

    agree(scenario, backend)


def test_metadata_changes_and_data_assignment():
    def fn(x, p, out):
        x.t_().unsqueeze_(0).mul_(2)
        inner = (p * 1).detach().transpose_(0, 1)
        p.data = p.data * 0.5
        torch.add(p.detach(), 1, out=out)
        return x + 1, inner, torch.max(out, 1, out=(torch.empty(0), torch.empty(0, dtype=torch.long)))

    def scenario(compile):
        x, p, out = torch.randn(2, 3), leaf(2, 3), torch.empty(0)
        return compile(fn)(x, p, out), x, p, out

    agree(scenario)


def test_writes_that_eager_refuses_are_refused():
    programs = (
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x[:1].expand(3).add_(1),
        lambda x: x.long().mul_(0.5),
        lambda x: x[:1].add_(x),
        lambda x: x.repeat(2, 1).index_put_((x > 0,), x[0]),
        lambda x: x.clone().requires_grad_().add_(1),
        lambda x: x[None] @ x.double()[:, None],
    )
    for program in programs:

        def scenario(compile, program=program):
            return outcome(compile(lambda x: (x.sin(), program(x)), fullgraph=False), torch.ones(4))

        assert scenario(lambda f, **_: f) in ("RuntimeError", "IndexError")
        agree(scenario)


@backends
def test_nothing_is_written_when_the_graph_raises(backend):
    def fn(x, count):
        torch._check(x.sum().long().item() > 0)
        count.add_(1)

    def scenario(compile):
        f, count = compile(fn), torch.zeros(())
        return [outcome(f, torch.full((2,), v), count) for v in (1.0, -1.0, 1.0)], count

    agree(scenario, backend)


@backends
def test_a_write_invalidates_what_eager_code_saved(backend):
    def scenario(compile):
        seen = []
        for fn in (lambda x: x.add_(1), lambda x: x.data.add_(1)):
            x, w = torch.randn(3), leaf(3)
            y = (x * w).sum()
            compile(fn)(x)
            seen += [outcome(y.backward), w.grad]
        return seen

    agree(scenario, backend)


@backends
def test_custom_operator_that_writes(backend):
    def scenario(compile):
        x, total = torch.randn(2, 3), torch.zeros(2, 3)
        return compile(lambda x, total: _accumulate(x, total[1], 2) + total)(x, total), total

    agree(scenario, backend)


@torch.library.custom_op("firesteel_tests::accumulate", mutates_args=["total"])
def _accumulate(x: torch.Tensor, total: torch.Tensor, times: int) -> torch.Tensor:
    total += x.sum(0) * times
    return x * 2


_accumulate.register_fake(lambda x, total, times: torch.empty_like(x))


@backends
def test_inference_mode(backend):
    def scenario(compile):
        layer, x = torch.nn.Linear(3, 3), torch.randn(2, 4, 3)
        with torch.inference_mode():
            y = compile(lambda x: layer(x.mul_(2)).softmax(-1).transpose(0, 1))(x)
        return y, x, y.is_inference()

    agree(scenario, backend)


@backends
def test_an_empty_differentiable_write_to_an_input(backend):
    def fn(x):
        x[1:] = x[:-1].clone()
        return x * x

    def scenario(compile):
        source = leaf(1, 3)
        backward(compile(fn)(source.clone()))
        return source.grad

    agree(scenario, backend)
