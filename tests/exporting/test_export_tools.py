"""Wherever a program from `torch.export.export` serves, ours does."""

import io
import math

import pytest
import torch
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim

import firesteel

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
ANY = {0: Dim.DYNAMIC}


def forms(program, tmp_path):
    """The program as each of its consumers runs it."""
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file)
    firesteel.package(loaded, tmp_path / "model.firesteel")
    package = firesteel.load(tmp_path / "model.firesteel")
    return loaded.module(), program.run_decompositions().module(), torch.export.unflatten(program), package


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.activation = nn.Linear(4, 4), nn.Tanh()

    def forward(self, x, gain=1.0):
        return self.activation(x) + self.activation(self.linear(x)) * gain


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()

    def forward(self, x):
        return self.second(self.first(self.first(x, gain=2.0).sin(), gain=-0.5), gain=3.0)


def test_a_module_that_is_called_twice_from_an_example_of_one_row(tmp_path):
    model = Twice()
    program = firesteel.export(model, (torch.randn(1, 4),), dynamic_shapes=({0: Dim("batch", min=1, max=9)},))
    for run in forms(program, tmp_path):
        for x in (torch.randn(1, 4), torch.randn(9, 4)):
            torch.testing.assert_close(run(x), model(x))


def test_a_preserved_module_can_be_replaced():
    model, x = Twice(), torch.randn(3, 4)
    rebuilt = torch.export.unflatten(firesteel.export(model, (x,), preserve_module_call_signature=("second",)))
    torch.testing.assert_close(rebuilt.second(x, gain=3.0), model.second(x, gain=3.0))
    rebuilt.second = model.second = Block()
    torch.testing.assert_close(rebuilt(x), model(x))
    with pytest.raises(ValueError, match=r"names \['third'\]"):
        firesteel.export(model, (x,), preserve_module_call_signature=("third",))


def test_a_side_effect_is_dropped_with_a_warning_unless_strict():
    seen = []
    with pytest.warns(UserWarning, match="which the exported program will not do"):
        program = firesteel.export(lambda x: (seen.append(x), x + 1)[1], (torch.ones(1),), strict=False)
    assert program.module()(torch.ones(1)) == 2 and not seen


class Last(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0][:, -1]


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize(
    "make, operator",
    [
        (lambda: nn.Sequential(nn.Conv1d(5, 3, 3), nn.BatchNorm1d(3), nn.Flatten()), "conv1d"),
        (lambda: Last(nn.GRU(4, 3, batch_first=True, bidirectional=True)), "gru"),
        (lambda: Last(nn.LSTM(4, 3, 2, batch_first=True)), "lstm"),
        (Attend, "scaled_dot_product_attention"),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), "scaled_dot_product_attention"),
    ],
)
def test_a_graph_holds_no_decision_for_one_batch_size_or_device(tmp_path, make, operator):
    model = make().eval()
    program = firesteel.export(model, (torch.randn(4, 5, 4),), dynamic_shapes=({0: Dim("batch", max=64)},))
    assert f"aten.{operator}." in str(program.graph)
    assert [int(bounds.upper) for bounds in program.range_constraints.values()] == [64]
    for run in forms(program, tmp_path):
        for x in (torch.randn(2, 5, 4), torch.randn(64, 5, 4)):
            torch.testing.assert_close(run(x), model(x))


def test_a_recurrent_layer_keeps_its_length_dynamic():
    model, x = Last(nn.LSTM(4, 3, batch_first=True)), torch.randn(2, 9, 4)
    program = firesteel.export(model, (torch.randn(2, 5, 4),), dynamic_shapes=({1: Dim("length")},))
    torch.testing.assert_close(program.module()(x), model(x))


def halve(x):
    return torch.while_loop(lambda n, x: x.sum() > 1, lambda n, x: (n + 1, x / 2), (torch.tensor(0), x))


@pytest.mark.parametrize(
    "fn",
    [
        halve,
        lambda x: (x[: x.shape[0] // 2].softmax(-1), x.new_ones(math.ceil(x.shape[0] / 3))),
        lambda x: (x / math.sqrt(x.shape[0]), x * x.shape[0] ** -0.5, x * math.log(x.shape[0])),
        lambda x: x * round(x.shape[0] / 4) + math.floor(-x.shape[0] / 5) + abs(7 - x.shape[0]),
        lambda x: x * 2 if math.sqrt(x.shape[0]) > 2 else x,
        lambda x: x * math.pow(min(x.sum().long().item(), 4), 2),
    ],
)
def test_programs_that_compute_with_sizes_and_data(tmp_path, fn):
    for run in forms(firesteel.export(fn, (torch.ones(9, 3),), dynamic_shapes=(ANY,)), tmp_path):
        for x in (torch.full((13, 3), 0.06), torch.full((6, 3), 5.0)):
            torch.testing.assert_close(run(x), fn(x))


def test_a_scan_and_a_map_stay_loops_of_any_length(tmp_path):
    def fn(x, weight):
        def step(state, row):
            state = (state @ weight + row).tanh()
            return state, state * 2

        last, rows = scan(step, x.new_zeros(3), x)
        return last, map_rows(lambda row, shift: row.cumsum(0) + shift, rows, last)

    torch.manual_seed(0)
    weight = torch.randn(3, 3)
    program = firesteel.export(fn, (torch.randn(5, 3), weight), dynamic_shapes=(ANY, None))
    assert len(program.graph.find_nodes(op="call_function", target=torch.ops.higher_order.scan)) == 2
    runs = forms(program, tmp_path)
    for x in (torch.randn(2, 3), torch.randn(8, 3)):
        expected = fn(x, weight)
        for run in runs:
            torch.testing.assert_close(run(x, weight), expected)


def test_an_int_may_vary(tmp_path):
    def tile(x, count):
        return x.repeat(count, 1) + count

    x = torch.randn(2, 3)
    for run in forms(firesteel.export(tile, (x, 3), dynamic_shapes=(None, Dim.DYNAMIC)), tmp_path):
        torch.testing.assert_close(run(x, 5), tile(x, 5))


@torch.library.custom_op("export_tools::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x)


def test_a_mutating_custom_operator_keeps_its_own_name():
    def fn(total, x):
        accumulate(total, x * 2)
        return total + 1

    program, total = firesteel.export(fn, (torch.zeros(3), torch.ones(3))), torch.ones(3)
    assert "export_tools.accumulate.default" in str(program.graph) and "firesteel" not in str(program.graph)
    assert program.module()(total, torch.ones(3)).tolist() == [4, 4, 4] and total.tolist() == [3, 3, 3]


class History:
    """Like a key-value cache, it copies the tensors that it is built from, and the program changes it."""

    def __init__(self, rows):
        self.rows = rows.clone()


torch.utils._pytree.register_pytree_node(
    History,
    lambda history: ([history.rows], None),
    lambda children, _: History(*children),
    serialized_type_name="export_tools.History",
    flatten_with_keys_fn=lambda history: ([(torch.utils._pytree.GetAttrKey("rows"), history.rows)], None),
)


def test_an_argument_of_a_registered_class_is_the_programs_to_change():
    def step(x, history):
        history.rows = torch.cat([history.rows, x])
        return history.rows.sum(0), history

    example = torch.ones(1, 2), History(torch.ones(3, 2))
    run = firesteel.export(step, example, dynamic_shapes=(None, [ANY])).module()
    total, history = run(torch.ones(1, 2), History(torch.ones(6, 2)))
    assert total.tolist() == [7, 7] and history.rows.shape == (7, 2) and example[1].rows.shape == (3, 2)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return torch.cond(x.sum() > 0, self.linear, lambda x: x.cos() * torch.tensor([1.0] * 4), (x,))


def test_control_flow_and_torchscript_inside_submodules(tmp_path):
    torch.manual_seed(0)
    branching, script = Branching(), torch.jit.script(nn.Linear(4, 4))
    model = nn.Sequential(nn.Sequential(branching), script)
    for form in forms(firesteel.export(model, (torch.ones(3, 4),)), tmp_path):
        torch.testing.assert_close(form(torch.ones(3, 4)), script(branching.linear(torch.ones(3, 4))))
        torch.testing.assert_close(form(-torch.ones(3, 4)), script(torch.ones(3, 4).cos()))


def test_an_unflattened_program_with_varying_sizes_is_a_break_and_no_fault():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(3, 4)
    rebuilt = torch.export.unflatten(firesteel.export(model, (x,), dynamic_shapes=(ANY,)))
    compiled = firesteel.compile(rebuilt, backend="eager")
    torch.testing.assert_close(compiled(x), model(x))
    assert [found.id for found in firesteel.stats(compiled).graph_breaks] == ["unsupported-tensor"]


class Regions(nn.Module):
    def forward(self, x):
        with torch.autocast("cpu"):
            products = x @ x.t()
        with torch.no_grad():
            shift = x.sum(0)
        return products, map_rows(lambda row, shift: row.cumsum(0) + shift, x, shift)


def test_a_package_takes_the_higher_order_operators_of_torch_export(tmp_path):
    x = torch.arange(12.0).view(3, 4)
    firesteel.package(torch.export.export(Regions(), (x,)), tmp_path / "model.firesteel")
    wanted = (x @ x.t()).bfloat16(), x.cumsum(1) + x.sum(0)
    torch.testing.assert_close(firesteel.load(tmp_path / "model.firesteel")(x), wanted)
