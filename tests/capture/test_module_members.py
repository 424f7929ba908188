"""The shortcut for `Module.__getattr__` reads and guards what its bytecode does."""

import pytest
import torch
from capture.capture_support import agrees
from torch import nn

from firesteel.capture.history import History
from firesteel.capture.natives import modules
from firesteel.capture.trace import capture
from firesteel.core.starts import Entry
from firesteel.torch_private.controls import searches_member_tables


def test_it_leaves_the_same_guards_as_the_bytecode(monkeypatch):
    def subjects():
        trace = capture(Entry(model, (torch.ones(2, 3),), {}), History(None), set(), pytest.fail)
        return [str(guard) for guard in trace.guards.checks if "Module.__getattr__" not in guard.subject]

    assert searches_member_tables(nn.Module.__getattr__.__code__), "PyTorch has changed it: compare the shortcut"
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3)).eval()
    quick = subjects()
    monkeypatch.setattr(modules, "searches_member_tables", lambda code: False)
    assert set(quick) == set(subjects())


@agrees(backend="eager")
def test_a_member_may_move_between_the_tables_or_be_missing(compile):
    module, x = nn.Module(), torch.ones(2)
    run = compile(lambda x: x * getattr(module, "factor", 5))
    results = [run(x)]
    module.register_buffer("factor", torch.full((2,), 2.0))
    results.append(run(x))
    module._parameters["factor"] = nn.Parameter(torch.full((2,), 3.0))
    results.append(run(x))
    vars(module)["factor"] = 4
    return [*results, run(x)]
