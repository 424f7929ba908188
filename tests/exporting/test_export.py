import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import firesteel
from firesteel import float8


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.head = nn.Linear(4, 4)
        self.head.weight = self.body[0].weight
        self.register_buffer("total", torch.zeros(()), persistent=False)
        self.gain = torch.full((4,), 2.0)

    def forward(self, batch, power=1):
        self.total = self.total + batch["x"].sum()
        hidden = self.body(batch["x"]) * self.gain + torch.tensor([1.0, 2, 3, 4])
        return {"out": self.head(hidden) ** power, "rest": [batch["y"] + self.total, None]}

    def encode(self, x):
        return self.head(x).relu()


def batch(rows):
    return {"x": torch.randn(rows, 4), "y": torch.randn(rows)}


def test_a_module_with_state_pytrees_and_a_dynamic_size():
    model, rows = Net(), Dim("rows", max=64)
    shapes = {"batch": {"x": {0: rows}, "y": {0: rows}}, "power": None}
    program = firesteel.export(firesteel.compile(model), (batch(3),), {"power": 2}, dynamic_shapes=shapes)
    assert model.total == 0 and model.body[1].num_batches_tracked == 0
    assert list(program.state_dict.keys() ^ model.state_dict().keys()) == []
    run = reloaded(program)
    for size in (2, 7):
        given = batch(size)
        torch.testing.assert_close(run(given, power=2), model(given, power=2))
    torch.testing.assert_close(run.state_dict()["body.1.running_var"], model.body[1].running_var)
    with pytest.raises((AssertionError, RuntimeError)):
        run(batch(65), power=2)


def test_nodes_name_their_modules_and_lines():
    program = firesteel.export(firesteel.compile(Net().eval()), (batch(3),))
    first = program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)[0]
    assert [path for path, _ in first.meta["nn_module_stack"].values()] == ["", "body", "body.0"]
    assert "self.body(batch" in first.meta["stack_trace"]
    assert "firesteel" not in str(first.meta["nn_module_stack"]) and "src/firesteel" not in first.meta["stack_trace"]


def test_methods_and_functions():
    model, x = Net(), torch.randn(3, 4)
    program = firesteel.export(model.encode, (x,))
    assert "head.bias" in program.state_dict
    torch.testing.assert_close(reloaded(program)(x), model.encode(x))
    run = firesteel.export(lambda a, b: a.add_(b), (x, x)).module()
    target = torch.ones(3, 4)
    assert torch.equal(run(target, x), x + 1) and torch.equal(target, x + 1)


def test_asserts_and_cond_are_kept():
    def fn(x):
        found = x.nonzero()
        torch._check(found.shape[0] >= 2)
        return torch.cond(x.sum() > 0, lambda x: x * torch.tensor([1.0, 2, 3]), lambda x: -x, (x,)), found

    run = reloaded(firesteel.export(fn, (torch.ones(3),)))
    assert run(torch.tensor([1.0, 0, 1]))[0].tolist() == [1, 0, 3]
    assert run(-torch.ones(3))[0].tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError):
        run(torch.tensor([1.0, 0, 0]))


def test_what_the_trace_assumed_of_a_size_is_checked():
    def fn(x):
        return x * 2 if x.shape[0] % 2 == 0 else x

    run = reloaded(firesteel.export(fn, (torch.ones(4),), dynamic_shapes=({0: Dim.DYNAMIC},)))
    assert run(torch.ones(6)).sum() == 12
    with pytest.raises((AssertionError, RuntimeError)):
        run(torch.ones(5))


def test_derived_sizes():
    n = Dim("n")
    program = firesteel.export(lambda a, b: a + b[1:], (torch.ones(4), torch.ones(5)), dynamic_shapes=([n], [n + 1]))
    assert reloaded(program)(torch.ones(8), torch.ones(9)).shape == (8,)


def test_a_size_that_the_program_fixes_is_an_error():
    with pytest.raises(ValueError, match=f"{__file__}:.*size 0 of x is to vary, and the program fixes it at 4"):
        firesteel.export(lambda x: x + torch.ones(4), (torch.ones(4),), dynamic_shapes=({0: Dim("n")},))


def test_a_side_effect_is_an_error_that_names_its_line():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x + 1

    line = Counting.forward.__code__.co_firstlineno + 1
    with pytest.raises(firesteel.GraphBreakError, match=f"{__file__}:{line}: the program changes self.calls"):
        firesteel.export(Counting(), (torch.ones(1),))


def test_the_result_suits_pytorchs_own_tools():
    model, given = Net().eval(), batch(5)
    shapes = ({"x": {0: Dim.AUTO}, "y": {0: Dim.AUTO}},)
    lowered = firesteel.export(copy.deepcopy(model), (batch(3),), dynamic_shapes=shapes).run_decompositions()
    torch.testing.assert_close(lowered.module()(given), model(given))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "delayed", "mxfp8"])
def test_float8_models(recipe):
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    model, x = float8.convert_to_float8_training(nn.Sequential(nn.Linear(32, 32)), config=config), torch.randn(32, 32)
    with torch.no_grad():
        torch.testing.assert_close(firesteel.export(model.eval(), (x,)).module()(x), model(x), rtol=1e-4, atol=1e-4)


def test_a_llama_runs_in_a_process_without_firesteel(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(hidden_size=32, intermediate_size=64, num_attention_heads=4, num_key_value_heads=2)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, use_cache=False, **sizes)).eval()
    options = {"return_dict": False}
    shapes = {"input_ids": {1: Dim("length", max=256)}}
    program = firesteel.export(model, (torch.randint(64, (2, 8)),), options, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "llama.pt2")
    ids = torch.randint(64, (2, 19))
    torch.save((ids, model(ids).logits), tmp_path / "case.pt")
    script = """
import sys, torch
sys.modules["firesteel"] = sys.modules["transformers"] = None
ids, want = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("llama.pt2").module()(ids, return_dict=False)[0], want)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
