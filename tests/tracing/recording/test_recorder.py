"""The recorder and autodiff on their own, with the user's Python run natively on the fakes."""

import operator
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from firesteel.core.emitter import define
from firesteel.core.graphs import CompiledGraph
from firesteel.core.guards import Guard, GuardedFunction, with_definitions
from firesteel.runtime.autograd import load_wrapper
from firesteel.tracing.autodiff import describe, trace_joint
from firesteel.tracing.recording import Recorder, Unsupported


def layouts(value):
    tensors = value if isinstance(value, (tuple, list)) else [value]
    return [(tuple(map(int, t.shape)), tuple(map(int, t.stride())), int(t.storage_offset()), t.dtype) for t in tensors]


def build(rec, outputs):
    joint = trace_joint(rec, outputs)
    return joint, load_wrapper(describe(joint), CompiledGraph(joint.graph), None)


def holds(joint, *inputs):
    steps = list(with_definitions(Guard(each.test) for _, each in joint.conditions()))
    function = GuardedFunction(joint.rec.inputs.variables, steps, len(steps), [], ["return True"], {})
    return define(function.python())(*inputs) is True


INPUTS = {
    "contiguous": lambda: torch.randn(4, 6, 9, 10),
    "channels last": lambda: torch.randn(4, 6, 9, 10).contiguous(memory_format=torch.channels_last),
    "permuted": lambda: torch.randn(10, 4, 9, 6).permute(1, 3, 2, 0),
    "with gaps": lambda: torch.randn(4, 7, 9, 20)[:, 1:, :, ::2],
    "expanded": lambda: torch.randn(4, 1, 9, 10).expand(4, 6, 9, 10),
    "unit sizes": lambda: torch.randn(1, 6, 1, 10).contiguous(memory_format=torch.channels_last),
}
PROGRAMS = {
    "pointwise": lambda x: (x.sin(), x > 0, x.double(), x[0] * x, torch.ones(10) + x, torch.zeros_like(x)),
    "reductions": lambda x: (x.sum(1, keepdim=True), *x.max(2), x.softmax(1), F.layer_norm(x, (10,))),
    "views": lambda x: (x.transpose(1, 3), x[:, -2:], x[-1], x.unsqueeze(2), x[:, :1].expand(3, -1, 5, -1, -1)),
    "reshapes": lambda x: (x.reshape(-1, 10), x.flatten(0, 1), x.unflatten(3, (2, 5)), x.reshape(x.shape[0], 1, -1)),
    "others": lambda x: (torch.cat([x, x], 1), F.pad(x, (1, 1, 0, 0), mode="reflect"), x @ x.mT),
}


@pytest.mark.parametrize("dynamic", [frozenset(), frozenset({0, 2})], ids=["static", "symbolic"])
@pytest.mark.parametrize("make", INPUTS.values(), ids=INPUTS)
def test_fakes_have_eagers_layouts(make, dynamic):
    x, rec = make(), Recorder(None)
    fake = rec.add_tensor(x, dynamic)
    for name, program in PROGRAMS.items():
        assert layouts(rec.call(program, (fake,), {})) == layouts(program(x)), name


def test_conditions_reject_each_kind_of_change():
    rec = Recorder(None)
    x, y = torch.randn(3, 4), torch.randn(3, 4)
    result = rec.call(torch.Tensor.add_, (rec.add_tensor(x), rec.add_tensor(y)), {})
    joint, _ = build(rec, [result])
    assert holds(joint, torch.randn(5, 4)[2:], y)
    others = (x.double(), x[:2], torch.randn(4, 3).t(), x.clone().requires_grad_(), x.to_sparse(), x.to("meta"), y[:])
    assert not any(holds(joint, other, y) for other in others)


def test_decisions_on_numbers_become_conditions():
    rec = Recorder(None)
    rate = rec.add_number(0.5)
    assert rec.decide(rec.arithmetic(operator.gt, rec.arithmetic(operator.truediv, 1, rate), 1.5))
    joint, _ = build(rec, [])
    assert [holds(joint, value) for value in (0.1, 0.9, 0.0, 1)] == [True, False, False, False]


def test_a_call_that_cannot_be_captured_leaves_no_write():
    rec = Recorder(None)
    x = torch.zeros(3)
    fake = rec.add_tensor(x)
    with pytest.raises(Unsupported):
        rec.call(lambda t: t.add_(1).to_sparse(), (fake,), {})
    _, run = build(rec, [rec.call(torch.cos, (fake,), {})])
    assert run(None, x)[0].tolist() == [1, 1, 1]
    assert x.tolist() == [0, 0, 0]


def test_recording_draws_no_random_numbers():
    rec, state = Recorder(None), torch.get_rng_state()
    fake = rec.add_tensor(torch.ones(4, 4))
    rec.call(lambda x: (F.dropout(x), torch.randn(3), x.normal_(), torch.randperm(4), x.multinomial(1)), (fake,), {})
    assert rec.node_count > 5
    assert torch.equal(state, torch.get_rng_state())


def test_values_that_no_input_affects_are_known_while_tracing():
    rec = Recorder(None)
    count = rec.call(lambda: (torch.arange(5) > torch.tensor(2)).sum().item(), (), {})
    assert (type(count), count) == (int, 2)


def test_static_training_imports_neither_sympy_nor_dynamo():
    script = """
import sys, torch, firesteel
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU(), torch.nn.LayerNorm(4))
x = torch.randn(2, 4, requires_grad=True)
firesteel.compile(model, fullgraph=True, backend="eager")(x * 2).sum().backward()
print(x.grad is not None, "sympy" in sys.modules, "torch._dynamo" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["True", "False", "False"]
