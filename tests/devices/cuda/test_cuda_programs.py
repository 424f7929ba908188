"""Whole programs through the CUDA back end: on a GPU where there is one, and otherwise in the simulator."""

import ast
import copy
import dataclasses
import math
import re
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from devices.cuda.cuda_support import DEVICE, HAS_GPU, cuda_back_end, needs_gpu, simulator, some
from devices.cuda.rules import broken_rules
from torch import nn

import firesteel
from firesteel import float8
from firesteel.api.modules import dispatchers_within
from firesteel.core.code import GpuTarget
from firesteel.runtime.cuda import scaled_mm

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RECIPES = ("tensorwise", "delayed", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8")


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def generated(compiled):
    stats = firesteel.stats(compiled)
    return stats.kernels > 0 and not stats.graph_breaks


def sqnr(got, want):
    return 20 * (want.float().norm() / (want.float() - got.float()).norm()).log10().item()


def test_a_language_model_step_agrees_with_eager_at_changing_sizes():
    def loss(table, weight, tokens):
        hidden = F.layer_norm(F.embedding(tokens, table), (24,), weight)
        return F.cross_entropy(F.gelu(hidden) @ table.t(), tokens.roll(1))

    table, weight = randn(50, 24, requires_grad=True), randn(24, requires_grad=True)
    with cuda_back_end():
        compiled = firesteel.compile(loss, fullgraph=True)
        for length in some((9, 40, 5000 if HAS_GPU else 300), 9):
            tokens = torch.randint(50, (length,), device=DEVICE)
            got, want = (function(table, weight, tokens) for function in (compiled, loss))
            torch.testing.assert_close(got, want)
            torch.testing.assert_close(*(torch.autograd.grad(each, (table, weight)) for each in (got, want)))
    assert generated(compiled)


@pytest.mark.parametrize(("rows", "recipe"), [(1, None), (3, "blockwise"), *some([(16, None)])])
@torch.no_grad()
def test_few_rows_read_a_float8_weight_with_no_wide_copy(rows, recipe):
    config, x = recipe and float8.Float8LinearConfig.from_recipe_name(recipe), randn(rows, 256)
    layer = float8.convert_to_float8_inference(nn.Linear(256, 130, device=DEVICE), config=config)
    with cuda_back_end():
        compiled = firesteel.compile(layer, fullgraph=True)
        torch.testing.assert_close(compiled(x), layer(x))
    source = dispatchers_within(compiled)[0].segments[0].graphs[0][2].run.source
    made = [math.prod(ast.literal_eval(sizes)) for sizes in re.findall(r"empty_strided\((\(.*?\))", source)]
    assert 0 < max(made) <= 16 * 130 and not firesteel.stats(compiled).library_ops, source


@pytest.mark.parametrize(("rows", "is_fused"), [(2, True), (17, False)])
def test_only_few_rows_widen_an_int8_weight_as_they_read_it(rows, is_fused):
    def layer(x, codes, bias):
        return F.linear(x, codes.to(x.dtype), bias)

    arguments = randn(rows, 40).bfloat16(), randn(9, 40).mul(30).to(torch.int8), randn(9).bfloat16()
    with cuda_back_end():
        compiled = firesteel.compile(layer, fullgraph=True)
        torch.testing.assert_close(compiled(*arguments), layer(*arguments))
    assert generated(compiled) and bool(firesteel.stats(compiled).library_ops) != is_fused


def test_fused_dropout_follows_the_seed_and_its_backward_the_mask():
    x = torch.ones(4000, device=DEVICE, requires_grad=True)
    with cuda_back_end():
        compiled = firesteel.compile(lambda x: F.dropout(x, 0.25), fullgraph=True, options={"fused_random": True})
        draws = []
        for seed in (1, 2, 1):
            torch.manual_seed(seed)
            draws.append(compiled(x))
        assert torch.equal(torch.autograd.grad(draws[0].sum(), x)[0], draws[0])
    assert torch.equal(draws[0], draws[2]) and not torch.equal(draws[0], draws[1])
    assert 0.22 < (draws[0] == 0).float().mean() < 0.28 and generated(compiled)


@pytest.mark.parametrize("sizes", [(37, 50, 21), *[(256, 512, 384)] * HAS_GPU], ids=str)
@pytest.mark.parametrize("dtype", some([torch.bfloat16, torch.float32], torch.bfloat16), ids=str)
@pytest.mark.parametrize("recipe", some(RECIPES, "delayed"))
def test_float8_layers_agree_with_their_emulation(recipe, dtype, sizes):

    tokens, inputs, outputs = sizes
    plain = nn.Sequential(nn.Linear(inputs, outputs, device=DEVICE, dtype=dtype))
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    ours = float8.convert_to_float8_training(copy.deepcopy(plain), config=config)
    theirs = float8.convert_to_float8_training(plain, config=dataclasses.replace(config, emulate=True))
    with cuda_back_end():
        compiled = firesteel.compile(ours, fullgraph=True)
        for _ in range(2):
            x, gradient = randn(tokens, inputs, dtype=dtype, requires_grad=True), randn(tokens, outputs, dtype=dtype)
            results = []
            for function, model in ((compiled, ours), (theirs, theirs)):
                y = function(x)
                results.append((y, *torch.autograd.grad(y, (x, *model.parameters()), gradient)))
                if recipe == "delayed":
                    float8.sync_float8_amax_and_scale_history(model)
            # The same bytes go in, so only the last rounding and the tensor cores' short accumulators differ.
            assert min(map(sqnr, *results)) > 48
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert generated(compiled)


def test_one_kernel_casts_writes_both_layouts_and_measures_amax():
    layer = float8.Float8Linear.from_float(nn.Linear(96, 80, bias=False))
    x = torch.randn(48, 96)
    layer(x).sum().backward()
    float8.sync_float8_amax_and_scale_history(layer)
    with simulator(run=False).installed() as machine:
        firesteel.compile(layer, fullgraph=True)(x)
    casts = [source for source in machine.sources if source.signature.count("*u8") == 2 and "tl.reduce" in source.text]
    assert any("* 96" in each.text and "* 48" in each.text and "satfinite" in each.text for each in casts)


def operands(rows=32, depth=64, columns=48):
    a, b = torch.randn(rows, depth).to(E4M3), torch.randn(columns, depth).to(E4M3).t()
    return {"a": a, "b": b, "scale_a": torch.ones(()), "scale_b": torch.ones(()), "out_dtype": torch.bfloat16}


HOPPER = "sm_90", "13.0"
REFUSED = {
    "row-major": lambda call: {"a": call["a"].t().contiguous().t()},
    "column-major": lambda call: {"b": call["b"].contiguous()},
    "contracted size": lambda call: operands(depth=40),
    "number of columns": lambda call: operands(columns=40),
    "both be e5m2": lambda call: {"a": call["a"].to(E5M2), "b": call["b"].to(E5M2)},
    "bias needs a 16-bit": lambda call: {"bias": torch.ones(48), "out_dtype": torch.float32},
    "two numbers": lambda call: {"scale_a": torch.ones(32, 1)},
    "float32": lambda call: {"scale_a": torch.ones((), dtype=torch.bfloat16)},
}


@pytest.mark.parametrize("rule", REFUSED)
def test_the_rules_catch_what_cuda_refuses(rule):
    call = operands()
    assert broken_rules(HOPPER, **call) == []
    call |= REFUSED[rule](call)
    assert any(rule in broken for broken in broken_rules(HOPPER, **call))
    if DEVICE == "cuda":
        with pytest.raises((RuntimeError, ValueError)):
            moved = {name: value.cuda() if torch.is_tensor(value) else value for name, value in call.items()}
            torch._scaled_mm(moved.pop("a"), moved.pop("b"), **moved)


def test_a_gpu_without_a_float8_unit_emulates_with_one_warning():
    def product(a, b, scale_a, scale_b, out_dtype):
        return torch._scaled_mm(a, b, scale_a * 2, scale_b, out_dtype=out_dtype)

    scaled_mm._warn_of_emulation.cache_clear()
    with simulator(target=GpuTarget(80, 108)).installed() as machine, pytest.warns(UserWarning) as warned:
        for call in (operands(), operands(rows=16)):
            torch.testing.assert_close(firesteel.compile(product, fullgraph=True)(**call), product(**call))
    assert ["emulated" in str(warning.message) for warning in warned] == [True] and not machine.products


def test_the_back_end_imports_neither_llvmlite_nor_triton():
    names = "devices.cuda.backend", "runtime.cuda.replay", "api.native", "loops.scheduler"
    modules = ", ".join(f"firesteel.{name}" for name in names)
    script = f"import sys; sys.modules['llvmlite'] = sys.modules['triton'] = None; import {modules}"
    subprocess.run([sys.executable, "-c", script], check=True)


@needs_gpu
def test_a_training_step_never_waits_for_the_gpu():
    model = nn.Sequential(nn.Embedding(64, 64), float8.Float8Linear.from_float(nn.Linear(64, 64)), nn.Dropout()).cuda()
    compiled, tokens = firesteel.compile(model, fullgraph=True), torch.arange(64, device="cuda")
    try:
        for step in range(4):
            torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
            compiled(tokens).sum().backward()
            float8.sync_float8_amax_and_scale_history(model)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert generated(compiled)


@needs_gpu
def test_kernels_run_on_the_current_stream():
    compiled, x = firesteel.compile(lambda x: x * 2 + 1, fullgraph=True), torch.zeros(1 << 20, device="cuda")
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert (compiled(x.fill_(3)) == 7).all() and generated(compiled)


@needs_gpu
def test_a_new_thread_can_launch():
    compiled, x, results = firesteel.compile(lambda x: x.sin().sum(), fullgraph=True), randn(100_000), []
    expected = compiled(x)
    threads = [threading.Thread(target=lambda: results.extend(compiled(x) for _ in range(50))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 200 and (torch.stack(results) == expected).all()


@needs_gpu
def test_a_graph_may_mix_devices():
    def mixed(x, y, scale):
        return (x * scale + y.exp().cuda()).relu(), (x + 1).cpu() * y

    inputs, compiled = (randn(33), torch.randn(33), torch.tensor(0.5)), firesteel.compile(mixed, fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), mixed(*inputs))
    assert generated(compiled)


@needs_gpu
def test_more_than_two_billion_elements():
    x = torch.zeros(2**16 + 1, 2**15, dtype=torch.int8, device="cuda")
    x[-1, -3:] = 5
    compiled = firesteel.compile(lambda x: (x + 1, x.amax(), x.amax(0), x.t().contiguous()), fullgraph=True)
    for got, want in zip(compiled(x), (x + 1, x.amax(), x.amax(0), x.t())):
        assert torch.equal(got, want)
    assert generated(compiled)


@needs_gpu
def test_a_bad_index_is_a_device_assertion_as_in_eager():
    script = (
        "import torch, firesteel; f = firesteel.compile(lambda x, i: x[i] + 1, fullgraph=True)\n"
        "print(f(torch.ones(4).cuda(), torch.tensor([9]).cuda()))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode and "device-side assert" in result.stderr and "firesteel" in result.stderr + result.stdout
