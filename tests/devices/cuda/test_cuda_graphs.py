"""`mode="reduce-overhead"`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from devices.cuda.cuda_support import DEVICE, HAS_GPU, needs_gpu, some
from torch import nn

import firesteel
from firesteel import float8
from firesteel.runtime.cuda import replay


class PretendGraph:
    """Like a CUDA graph, it writes nothing until replayed, and then always reads and writes the same memory."""

    def __init__(self, run, arguments):
        self.run, self.arguments = run, arguments
        memories = [value.untyped_storage() for value in arguments if torch.is_tensor(value)]
        before = [memory.clone() for memory in memories]
        self.outputs = run(*arguments)
        for memory, contents in zip(memories, before):
            memory.copy_(contents)
        self.own = [torch.is_tensor(t) and not any(t.untyped_storage() is m for m in memories) for t in self.outputs]

    def replay(self):
        for own, old, new in zip(self.own, self.outputs, self.run(*self.arguments)):
            if own:
                old.untyped_storage().copy_(new.untyped_storage())


@pytest.fixture
def replays(monkeypatch):
    """Has an entry for each replay. Without a GPU, graphs of CPU tensors are replayed by a `PretendGraph`."""
    kind = torch.cuda.CUDAGraph if HAS_GPU else PretendGraph
    graphs, original = [], kind.replay
    monkeypatch.setattr(kind, "replay", lambda graph: (graphs.append(id(graph)), original(graph)))
    if not HAS_GPU:
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(replay, "_GPU", "cpu")
        monkeypatch.setattr(replay, "current_stream", lambda index: 0)
        monkeypatch.setattr(
            replay, "_capture", lambda run, inputs, _: (graph := PretendGraph(run, inputs), graph.outputs)
        )
    return graphs


def graphed(function):
    return firesteel.compile(function, mode="reduce-overhead", fullgraph=True)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_modes_leave_cpu_programs_as_they_are(mode):
    compiled, x = firesteel.compile(lambda x: x * 2 + 1, mode=mode, fullgraph=True), torch.randn(9)
    assert torch.equal(compiled(x), x * 2 + 1) and firesteel.stats(compiled).kernels == 1


@pytest.mark.parametrize("keep", [lambda y: y, lambda y: y[2:], lambda y: y.detach().view(torch.int32)])
def test_an_output_that_is_held_is_never_overwritten(keep, replays):
    compiled, held = graphed(lambda x: (x * 2, x + 1)), []
    for step in range(40):
        x = torch.full((8,), float(step), device=DEVICE)
        if step in (5, 6, 20, 21, 22, 33):
            held.append((keep(compiled(x)[step % 2]), keep((x * 2, x + 1)[step % 2])))
        else:
            assert torch.equal(compiled(x)[0], x * 2)
    assert all(torch.equal(*pair) for pair in held) and len(replays) == 39


@pytest.mark.parametrize("recipe", some([None, "delayed", "rowwise"], None))
def test_training_gives_the_same_weights_as_without_graphs(recipe, replays):
    first = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 64)).to(DEVICE)
    if recipe:
        float8.convert_to_float8_training(first, config=float8.Float8LinearConfig.from_recipe_name(recipe))
    second, batches, losses = copy.deepcopy(first), torch.randn(24, 2, 32, 64, device=DEVICE), []
    for model, compiled in ((first, graphed(first)), (second, firesteel.compile(second))):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, (a, b) in enumerate(batches):
            loss = compiled(a).square().mean() + (compiled(b).sin().mean() if step % 5 == 4 else 0)
            loss.backward()
            losses.append(loss.detach())
            if step % 3 != 1:
                if recipe == "delayed":
                    float8.sync_float8_amax_and_scale_history(model)
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(losses[:24], losses[24:], rtol=0, atol=0)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert len(replays) > 40


def test_writes_views_and_changing_sizes(replays):
    def update(x, y):
        total = x.add_(y) * 2
        return x[1:], total, total[:2], total, y

    compiled, inputs = graphed(update), []
    for step in range(24):
        x, y = torch.randn(5 + step % 3, device=DEVICE), torch.randn(1, device=DEVICE).expand(5 + step % 3)
        inputs.append(x)
        want, got = update(x.clone(), y), compiled(x, y)
        torch.testing.assert_close(got, want)
        assert got[0].data_ptr() == x[1:].data_ptr() and got[1] is got[3] and got[4] is y
        assert got[1].data_ptr() == got[2].data_ptr()
    assert len(replays) > 15


@needs_gpu
def test_each_replay_draws_new_random_numbers(replays):
    compiled, x = graphed(lambda x: F.dropout(x) + torch.rand_like(x)), torch.ones(256, device=DEVICE)
    assert len({tuple((compiled(x) > 1).tolist()) for _ in range(6)}) == 6 and len(replays) == 5


@needs_gpu
def test_attention_is_replayed_forward_and_backward(replays):
    def attend(x):
        return F.scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True)

    compiled = graphed(attend)
    attend(torch.randn(2, 2, 64, 64, device=DEVICE, dtype=torch.bfloat16))  # PyTorch ranks its kernels at first use.
    for _ in range(6):
        x = torch.randn(2, 2, 64, 64, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
        got, want = (torch.autograd.grad(function(x).float().sum(), x) for function in (compiled, attend))
        torch.testing.assert_close(got, want, rtol=0.05, atol=0.05)
    assert len(replays) == 10


@needs_gpu
@pytest.mark.parametrize("function", [lambda x: x[x > 0] * 2, lambda x: x.cpu() + 1, torch.linalg.inv])
def test_a_program_that_waits_for_the_gpu_runs_without_a_graph(function, replays):
    compiled = graphed(function)
    for _ in range(4):
        x = torch.randn(4, 4, device=DEVICE)
        torch.testing.assert_close(compiled(x), function(x))
    assert not replays
