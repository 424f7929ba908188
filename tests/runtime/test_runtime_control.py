import pytest
import torch
from loops.loop_support import check, compare, trace
from torch import fx
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.while_loop import while_loop_op

from firesteel.api.native import compile_native
from firesteel.core import events


def test_sizes_that_depend_on_data():
    def program(x):
        rows = x[(x[:, 0] > 0).nonzero()[:, 0]]
        return (rows * 2).sum(0), rows.exp().t() + rows.shape[0]

    x = torch.rand(9, 4) + 1
    one = torch.cat([x[:1], -x[1:]])
    check(program, x, library=["aten.nonzero.default"], also=[(-x,), (one,), (torch.randn(30, 7),)])


def test_numbers_read_from_tensors_and_their_checks():
    def program(x, count, scale):
        n = count.item()
        torch.ops.aten._assert_scalar(n >= 0, "a count is not negative")
        torch._check(n >= 0)
        return torch.ones(n, 2) * scale.item() + x[0], x + n // 2, n * 3

    inputs = [(torch.randn(3), torch.tensor(n), torch.tensor(n / 7)) for n in (4, 0, 9, -1)]
    compiled = check(program, *inputs[0], also=inputs[1:3])
    with pytest.raises(RuntimeError, match="a count is not negative"):
        compiled.run(*inputs[3])


def test_text_in_a_graph_stays_text():
    message = "\"'); raise SystemExit #\n{0}"
    graph = fx.Graph()
    flag = graph.placeholder("flag")
    flag.meta["val"] = True
    graph.call_function(torch.ops.aten._assert_scalar.default, (flag, message))
    graph.output(())
    with pytest.raises(RuntimeError) as raised:
        compile_native(fx.GraphModule({}, graph)).run(False)
    assert str(raised.value) == message


def test_cond():
    def program(x):
        (y,) = cond_op(x.sum() > 0, lambda a: (a.sin() * 2,), lambda a: (a - a.amax(0),), (x + 1,))
        return y.t() + 1

    x = torch.rand(4, 5)
    check(program, x, also=[(-x,), (torch.rand(7, 3),)])


def test_while_loop():
    def program(count, x):
        return while_loop_op(lambda i, y: i < 5, lambda i, y: (i + 1, y.cos() * i), (count, x), ())

    x = torch.randn(6)
    compiled = compile_native(trace(program, torch.tensor(0), x))
    assert not compiled.library_ops
    for start in (0, 4, 9):
        compare(compiled, program, (torch.tensor(start), x))
    assert compiled.run(torch.tensor(9), x)[1].data_ptr() != x.data_ptr()


def test_kernels_show_in_profiles_and_reports():
    x, seen = torch.randn(4, 5), []
    compiled = compile_native(trace(lambda x: (x @ x.t()).tanh().sum(1), x))
    events.listeners.append(seen.append)
    try:
        with torch.profiler.profile() as profile:
            (result,) = compiled.run(x)
    finally:
        events.listeners.pop()
    assert torch.equal(result, compiled.run(x)[0])
    assert [event.kernel for event in seen] == list(compiled.kernels)
    assert {"firesteel::mm", "firesteel::tanh_sum"} <= {event.name for event in profile.events()}
