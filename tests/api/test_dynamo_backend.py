import pytest
import torch
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.api import dynamo_backend


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x @ x.T).softmax(0) * x.shape[0],
        lambda x: checkpoint(lambda x: x.sin().exp(), x, use_reentrant=False),
        lambda x: Halved.apply(x * 3).sin(),
        lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)),
    ],
)
def test_torch_compile_finds_us_by_name(fn, monkeypatch):
    made = []
    monkeypatch.setattr(dynamo_backend, "compile", lambda *a, **k: made.append(firesteel.compile(*a, **k)) or made[-1])
    torch.compiler.reset()
    f, reference = torch.compile(fn, backend="firesteel", fullgraph=True), torch.compile(fn, backend="eager")
    for rows in (3, 5):
        x = torch.randn(rows, 4, requires_grad=True)
        got = f(x)
        want = reference(x)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in (got, want)))
    found = [firesteel.stats(part) for part in made]
    assert found and all(stats.kernels and not stats.graph_breaks for stats in found), found
