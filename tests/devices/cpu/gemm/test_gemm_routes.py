"""The GEMMs inside compiled graphs, and the choice between them and PyTorch's libraries."""

import itertools

import pytest
import torch
from devices.cpu.gemm.gemm_support import node_for, prepare
from loops.loop_support import trace
from torch.nn import functional

from firesteel.api.native import compile_native
from firesteel.devices.cpu import gemm, jit, targets
from firesteel.devices.cpu.gemm import choice, libraries
from firesteel.runtime.driver import load_run
from firesteel.torch_private.onednn import onednn_linear


def check(function, *calls, library=()):
    compiled = compile_native(trace(function, *calls[0], symbolic=len(calls) > 1))
    assert compiled.library_ops == set(library)
    for inputs in calls:
        got, expected = compiled.run(*inputs)[0], function(*inputs)
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, check_stride=True)


def test_one_graph_serves_every_number_of_rows():
    torch.manual_seed(0)
    weight, bias = torch.randn(80, 19), torch.randn(80)
    calls = [(torch.randn(rows, 21), weight, bias) for rows in (7, 2, 64, 200)]
    check(lambda x, weight, bias: functional.linear(x[:, 2:], weight, bias).relu(), *calls)


def test_convolutions_keep_eagers_strides():
    torch.manual_seed(0)
    weights = torch.randn(32, 3, 3, 3) / 5, torch.randn(32, 32, 3, 3) / 17

    def network(image, first, second):
        return functional.conv2d(functional.conv2d(image, first, stride=2).relu(), second, padding=1)

    check(network, (torch.randn(2, 3, 50, 41), *weights))


@pytest.mark.parametrize("winner", ["ours", "pytorch", "onednn"])
def test_a_large_gemm_goes_to_the_winner(winner, monkeypatch):
    if winner == "onednn" and onednn_linear() is None:
        pytest.skip("this PyTorch is built without oneDNN")
    monkeypatch.setattr(choice, "fastest", lambda *_: winner)
    torch.manual_seed(0)
    inputs = torch.randn(512, 512), torch.randn(512, 512) / 20, torch.randn(512)
    check(functional.linear, inputs, library=() if winner == "ours" else ["aten.addmm.default"])


def test_every_trial_runs():
    trials = libraries._trials(torch.float32, libraries.GemmOptions(True, True), load_run)
    assert trials.pop("ours")() == 0
    assert trials and all(torch.as_tensor(trial()).eq(512).all() for trial in trials.values())


@pytest.mark.parametrize(
    "default, other, answer",
    [([10], [5], "other"), ([10], [9.8], "default"), ([10], [30], "default"), ([10, 40, 40], [5], None)],
)
def test_only_a_clear_measurement_is_stored(default, other, answer, monkeypatch, tmp_path):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(choice, "_answers", {})
    clock = [0.0]
    monkeypatch.setattr(choice.time, "perf_counter", lambda: clock[0])

    def taking(seconds):
        turns = itertools.cycle(seconds)
        return lambda: clock.__setitem__(0, clock[0] + next(turns))

    assert (
        choice.fastest(targets.host(), "test", lambda: {"default": taking(default), "other": taking(other)}) == answer
    )
    choice._answers.clear()
    assert choice.fastest(targets.host(), "test", lambda: {"again": taking([1])}) == (answer or "again")


@pytest.mark.parametrize("name", ["avx512_bf16", "neon_bf16"])
def test_every_kind_of_routine_compiles_for_other_processors(name):
    aten, heads, image = torch.ops.aten, torch.randn(1, 1, 9, 8), torch.randn(1, 32, 20, 20)
    left, right = torch.randn(2, 80, 80).bfloat16()
    nodes = [
        node_for(aten.mm.default, left.t(), right),
        node_for(aten.mm.default, left[:1], right.t()),
        node_for(aten._scaled_dot_product_flash_attention_for_cpu.default, heads, heads, heads),
        node_for(aten.convolution.default, image, torch.randn(32, 32, 3, 3), None, [1], [1], [1], False, [0], 1),
    ]
    for node in nodes:
        launch = gemm.bind(prepare(node)[0], targets.NAMED[name], load_run)
        jit.finish_launches([launch])
        parts = [word for word in launch.table if not isinstance(word, int)]
        assert parts and all(part.file.code.startswith(b"\x7fELF") for part in parts)
