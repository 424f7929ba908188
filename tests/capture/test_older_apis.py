"""TorchScript, packed sequences, copies, `max` and `min`, `istft`, and optimizers that branch on their step."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from capture.capture_support import agrees, assert_same, compare
from torch import nn
from torch.nn.utils import rnn

import firesteel

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


def mixed(x: torch.Tensor, rounds: int, gain: float = 2.0, bias: torch.Tensor | None = None):
    parts = []
    for index in range(rounds):
        if bias is not None and x.dim() > 1:
            x = x + bias * index
        parts.append(x.to(torch.float64)[:, 1:] * gain / x.size(-1) ** 0.5)
    assert len(parts) > 0, f"{rounds} rounds"
    rows, _ = x.shape
    return torch.cat(parts).softmax(-1), [F.gelu(x), torch.ones(rows, dtype=x.dtype, device=x.device)], gain


@agrees(backend="eager", dynamic=True, compilations=1)
def test_a_script_with_control_flow_and_defaults(compile):
    script = torch.jit.script(mixed)
    f, seen = compile(lambda x, b: (script(x * 2, 2, 3, bias=b), script(x, rounds=1))), []
    for rows in (5, 6):
        x, b = torch.randn(rows, 3, requires_grad=True), torch.randn(3, requires_grad=True)
        seen += [out := f(x, b), torch.autograd.grad(out[0][0].square().sum() + out[1][1][0].sum(), (x, b))]
    return seen


@agrees(backend="eager")
def test_a_traced_function_keeps_the_path_of_its_example(compile):
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(lambda x: x.view(x.size(0) * 2, -1) if x.sum() > 0 else x, torch.ones(2, 4))
    return compile(lambda x: traced(x) + 1)(-torch.rand(3, 2))


@pytest.mark.parametrize("make", [torch.jit.script, lambda net: torch.jit.trace(net.eval(), torch.ones(4, 2))])
def test_a_script_module_is_read_on_each_call(make):
    def scenario(compile):
        net = make(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout()))
        f = compile(lambda x: net(x) * 2)
        (first := f(torch.randn(4, 2))).square().sum().backward()
        getattr(net, "0").weight = nn.Parameter(torch.randn(3, 2))
        second, _ = f(torch.randn(4, 2)), net.eval()
        return first, second, f(torch.randn(4, 2)), [p.grad for p in net.parameters()][1:], list(net.buffers())

    compare(scenario, backend="eager")


def test_a_script_raises_its_own_error():
    script = torch.jit.script(mixed)
    with pytest.raises(torch.jit.Error, match="0 rounds"):
        firesteel.compile(lambda x: script(x + 1, 0), backend="eager")(torch.ones(2, 2))


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, dropout=0.5, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, bias=False),
    "rnn": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_packed_sequences_train_with_any_lengths(name):
    def scenario(compile):
        layer, seen = LAYERS[name]().double(), []

        def encode(x, lengths):
            packed, last = layer(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
            return *rnn.pad_packed_sequence(packed, batch_first=True, padding_value=-1), last, packed

        f = compile(encode)
        for lengths in ([2, 5, 3], [4, 1, 4]):
            x = torch.randn(3, 6, 3, dtype=torch.float64, requires_grad=True)
            out = f(x, torch.tensor(lengths))
            loss = out[0].square().sum() + out[2][-1].sum()
            seen += [out, out[0].stride(), torch.autograd.grad(loss, [x, *layer.parameters()])]
        return seen

    compare(scenario, backend="native" if name == "gru" else "eager", compilations=1)


@agrees(backend="eager")
def test_a_sequence_that_was_packed_outside(compile):
    layer = nn.GRU(2, 3)
    f = compile(lambda packed: rnn.pad_packed_sequence(layer(packed)[0], total_length=6))
    return [f(rnn.pack_sequence([torch.randn(n, 2) for n in lengths])) for lengths in ((4, 2, 2), (5, 3), (3, 3, 1))]


@pytest.mark.parametrize("lengths", [[2, 0], [1, 3]])
def test_wrong_lengths_raise_eagers_error(lengths):
    f = firesteel.compile(lambda x, lengths: rnn.pack_padded_sequence(x * 2, lengths), backend="eager")
    with pytest.raises(RuntimeError, match="greater than 0|sorted in decreasing order"):
        f(torch.ones(3, 2), torch.tensor(lengths))


@pytest.mark.parametrize("options", [{}, {"win_length": 11, "normalized": True}, {"center": False}])
def test_istft_of_any_length(options):
    def scenario(compile):
        window, seen = torch.hamming_window(options.get("win_length", 16), dtype=torch.float64), []
        f = compile(lambda s, n: [torch.istft(s, 16, 5, window=window, length=k, **options) for k in (n, None)])
        for frames, length in ((7, 30), (8, 37), (10, 44 if "win_length" in options else 90), (12, 20)):
            spectrum = torch.randn(2, 9, frames, dtype=torch.complex128, requires_grad=True)
            with warnings.catch_warnings(action="ignore"):
                out = f(spectrum, length)
            seen += [out, torch.autograd.grad(out[0].square().sum() + out[1].sum(), spectrum)]
        return seen

    compare(scenario, backend="eager", compilations=2)


@agrees(backend="eager")
def test_copies_of_tensors(compile):
    def f(x, w):
        state, shallow = copy.deepcopy({"x": x, "again": x, "w": w}), copy.copy(x)
        x.mul_(2)
        return state, shallow, state["x"] is state["again"], state["w"].grad

    x, w = torch.randn(2, 3).t(), torch.randn(2, requires_grad=True)
    w.grad, x.note = torch.randn(2), ["kept"]
    out = compile(f)(x, w)
    made = out[0]["x"]
    return out, made.stride(), made.note, made.note is x.note, out[1].data_ptr() == x.data_ptr()


@agrees(backend="eager", breaks=["unsupported-tensor"])
def test_deep_copies_of_overlapping_tensors_overlap(compile):
    def f(a, b):
        a, b = copy.deepcopy([a, b])
        return a.add_(1), b * 2

    f, x = compile(f), torch.randn(8)
    return f(x[:3], x[4:7]), f(x[:3], x[1:4])


@agrees()
def test_max_and_min_of_tensors(compile):
    f, seen = compile(lambda x: max(row.sum() for row in x) * min(x[0, 0] * 2, x[1, 1].exp())), []
    for x in (torch.randn(3, 2), torch.randn(3, 2), torch.tensor([[1, 2], [torch.nan, 0], [3, 4]])):
        seen += [out := f(x.requires_grad_()), torch.autograd.grad(out, x)]
    return seen


@pytest.mark.parametrize(
    ("program", "kind"),
    [
        (lambda a, b: max(a, b).add_(1) * 2, "unsupported-operator"),
        (lambda a, b: (max(a, b) is a, a * 2), "data-dependent-branch"),
        (lambda a, b: (max(a, b)[None], a * 2), "escaping-object"),
    ],
)
def test_max_returns_its_very_operand_where_that_shows(program, kind):
    def scenario(compile):
        a, b = torch.tensor(2.0), torch.tensor(1.0)
        return compile(program)(a, b), a.add_(1)

    compare(scenario, backend="eager", breaks={kind, "data-dependent-branch"})


@agrees(backend="eager")
def test_max_and_min_of_a_tensor_and_a_number(compile):
    f, seen = compile(lambda x: (x / max(x.norm(), 2)).mul_(min(1.0, 3 / x.norm()) * 2 - 0.5)), []
    for scale in (0.1, 9.0):
        x = (torch.randn(3) * scale).requires_grad_()
        seen += [out := f(x), torch.autograd.grad(out.sum(), x)]
    return seen


@pytest.mark.parametrize(
    "use",
    [lambda m: m**2, np.sqrt, lambda m: isinstance(m, float), lambda m: m + torch.arange(2), torch.is_tensor, repr],
)
@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_a_number_that_max_returns_stays_a_number_where_that_shows(use):
    def program(x):
        return use(max(x.sum(), 1.5)), x * 2

    compiled = firesteel.compile(program, backend="eager")
    for x in (torch.zeros(2, dtype=torch.float64), torch.ones(2, dtype=torch.float64)):
        assert_same(compiled(x), program(x))
    assert firesteel.stats(compiled).graph_breaks and not firesteel.stats(compiled).faults


@agrees(backend="eager", compilations=1)
def test_what_max_chose_leaves_the_graph_as_itself(compile):
    f, seen = compile(lambda a, b: (max(a, b, a * b), 1 - min(a, 0.5) * 3)), []
    for a, b in torch.tensor([[0.25, 0.125], [0.75, 0.875], [2.0, 3.0]]):
        largest, mixed = f(a, b)
        seen += [largest, largest is a, largest is b, mixed]
    return seen


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("make", [torch.optim.RAdam, lambda *args, **kwargs: torch.optim.ASGD(*args, t0=3, **kwargs)])
def test_optimizers_that_branch_on_their_step(make, foreach):
    def scenario(compile):
        weight = torch.randn(3, requires_grad=True)
        optimizer = make([weight], lr=0.1, foreach=foreach)
        step = compile(lambda: optimizer.step())
        for _ in range(14):
            weight.grad = torch.randn(3)
            step()
        return weight, optimizer.state[weight]

    compare(scenario, backend="eager")


def test_a_script_function_may_be_called_through_its_class():
    traced, call = torch.jit.trace(lambda x: x * 2, torch.ones(2)), torch.jit.ScriptFunction.__call__
    assert firesteel.compile(lambda x: call(traced, x) + 1, fullgraph=True)(torch.ones(2)).tolist() == [3, 3]


def scaled_parts(parts: dict[str, torch.Tensor], gain: float):
    total = parts["first"] * gain
    for part in parts.values():
        total = total + part
    return {"total": total, "first": parts["first"]}


@agrees(backend="eager")
def test_a_script_takes_and_returns_dicts(compile):
    script = torch.jit.script(scaled_parts)
    return compile(lambda x: script({"first": x, "second": x.sin()}, 2))(torch.randn(3))


@agrees(compilations=1)
def test_a_sum_is_divided_by_a_count_of_at_least_one(compile):
    f = compile(lambda x: (x.relu().sum() / max((x > 0).sum(), 1), x * (min((x > 0).sum(), 2) + 1), max(x.argmax(), 1)))
    return f(torch.arange(5.0)), f(-torch.ones(5))
