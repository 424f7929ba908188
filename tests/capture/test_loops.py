"""`scan`, `map` and `while_loop` as loops in the graph. The reference is the plain Python loop."""

import pytest
import torch
import torch.nn.functional as F
from capture.capture_support import compare
from torch import _higher_order_ops as operators

import firesteel


def scan(step, state, xs):
    if torch.compiler.is_compiling():
        return operators.scan(step, state, xs)
    ys = []
    for x in xs:
        state, y = step(state, x)
        ys.append(y)
    return state, torch.stack(ys)


def map_rows(function, xs, *others):
    if torch.compiler.is_compiling():
        return operators.map(function, xs, *others)
    return torch.stack([function(x, *others) for x in xs])


def while_loop(test, step, state):
    if torch.compiler.is_compiling():
        return torch.while_loop(test, step, state)
    while test(*state):
        state = step(*state)
    return state


def recurrent(xs, w):
    def cell(state, x):
        h = (state["h"] @ w + x).tanh()
        return {"h": h, "n": state["n"] + 1}, h * state["n"]

    state, ys = scan(cell, {"h": xs[0] * 2, "n": torch.tensor(1)}, xs)
    return ys + state["h"]


def nested(xs, w):
    def cell(h, x):
        h = torch.cond(x.sum() > 0, lambda h: h.sin() * w[0], lambda h: h + x, (h,)) if compiling else plain(h, x)
        return h, map_rows(lambda row, gain: row.cumsum(0) * gain * h[0], x, w[1])

    def plain(h, x):
        return h.sin() * w[0] if x.sum() > 0 else h + x

    compiling = torch.compiler.is_compiling()
    return scan(cell, torch.ones_like(xs[0]), xs)[1]


def grown(xs, w):
    def step(i, y):
        return i + 1, y * 1.5 + (y @ w).sin().square() + i

    return while_loop(lambda i, y: y.sum() < 200, step, (0, xs.abs()))[1]


PROGRAMS = {
    "recurrent": recurrent,
    "last state only": lambda xs, w: scan(lambda h, x: (h @ w * x, h.sum()), xs[0].t().contiguous().t(), xs)[0],
    "dropout": lambda xs, w: scan(lambda h, x: (F.dropout(h @ w) + x, h * torch.rand(3)), xs[0], xs)[1],
    "map": lambda xs, w: map_rows(lambda x, w: (x @ w).softmax(1), xs.transpose(0, 1), w),
    "nested": nested,
    "while": grown,
    "no round": lambda xs, w: while_loop(lambda y: y.sum() > 1e9, lambda y: (y @ w,), (xs @ w,))[0],
    "vmap": lambda xs, w: torch.vmap(recurrent, (1, None))(xs, w),
}


def trained(program, compile, *lengths):
    compiled, seen = compile(program), []
    for length in lengths:
        inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((length, 2, 3), (3, 3))]
        out = compiled(*inputs)
        seen += [out, torch.autograd.grad(out, inputs, torch.rand(out.shape, dtype=out.dtype))]
    return seen


@pytest.mark.parametrize("name", PROGRAMS)
def test_loops_train(name):
    backend = None if name in ("recurrent", "while") else "eager"
    compare(lambda compile: trained(PROGRAMS[name], compile, 4, 4), compilations=1, backend=backend)


@pytest.mark.parametrize("name", ["recurrent", "while"])
def test_one_graph_serves_every_length(name):
    compare(lambda compile: trained(PROGRAMS[name], compile, 5, 7, 4), compilations=1, dynamic=True, backend="native")


def test_the_graph_does_not_grow_with_the_length():
    def nodes(length):
        graphs = []
        compiled = firesteel.compile(recurrent, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        compiled(torch.randn(length, 2, 3), torch.randn(3, 3))
        return len(graphs[0].graph.nodes)

    assert nodes(4) == nodes(400)


def test_scan_takes_trees_and_a_direction():
    def sums(x, y):
        step = lambda total, row: (total + row["x"], [total * row["y"]])  # noqa: E731
        return operators.scan(step, torch.zeros(2), {"x": x, "y": y}, dim=1, reverse=True)

    x, y = torch.randn(2, 2, 5)
    total, (products,) = firesteel.compile(sums, fullgraph=True, backend="eager")(x, y)
    torch.testing.assert_close((total, products), (x.sum(1), (x.flip(1).cumsum(1).flip(1) - x) * y))


def test_a_write_to_what_the_body_read_is_caught_in_backward():
    gain, xs = torch.ones(3), torch.randn(4, 3, requires_grad=True)
    out = firesteel.compile(lambda xs: map_rows(lambda x: x * gain, xs), fullgraph=True, backend="eager")(xs)
    gain.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_break_in_a_body_does_not_start_dynamo(monkeypatch):
    def body(x):
        firesteel.graph_break()
        return x.sin()

    def program(x):
        return torch.cond(x.sum() > 0, body, torch.cos, (x * 2,)) + operators.map(body, x)

    compiled = firesteel.compile(program, backend="eager")
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: pytest.fail("Dynamo was started"))
    for x, branch in ((torch.ones(2, 3), torch.sin), (-torch.ones(2, 3), torch.cos)):
        torch.testing.assert_close(compiled(x), branch(x * 2) + x.sin())
    assert firesteel.stats(compiled).compilations and firesteel.stats(compiled).graph_breaks
