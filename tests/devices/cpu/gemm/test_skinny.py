import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from devices.cpu.gemm import gemm_support
from devices.cpu.gemm.gemm_support import check, node_for, prepare, run_routine

import firesteel

aten = torch.ops.aten
E4M3 = torch.float8_e4m3fn


def times_e4m3(x, weight, tiling):
    """The routine as it is once a cast of its right operand has been fused into it."""
    routine, values, results = prepare(node_for(aten.mm.default, x, weight.float().t()))
    left, right = routine.operands
    values[1] = F.pad(weight.view(torch.uint8).flatten(), [gemm_support.MARGIN] * 2, value=0x7F)
    routine = dataclasses.replace(routine, operands=(left, dataclasses.replace(right, dtype="float8_e4m3fn")))
    return run_routine(routine, values, results, tiling)[0]


@pytest.fixture(params=[("host", "znver3"), ("host", "x86-64"), ("avx512", "znver3"), ("neon", "x86-64")], ids="-".join)
def tiling(request, monkeypatch):
    """Both ways of reading e4m3, at each width."""
    name, cpu = request.param
    plain = gemm_support.tiling(name)
    if plain.target.is_x86:
        plain = dataclasses.replace(plain, target=dataclasses.replace(plain.target, cpu=cpu))
    monkeypatch.setattr(gemm_support, "tiling", lambda _: plain)
    return name


def test_every_e4m3_code_is_exact_in_every_position(tiling):
    codes = (torch.arange(256)[:, None] + torch.zeros(70, dtype=torch.int64)).to(torch.uint8).view(E4M3)
    picks = torch.zeros(3, 70)
    for position in range(0, 70, 3):
        picks.zero_()[[0, 1, 2], [position, (position + 1) % 70, (position + 2) % 70]] = torch.tensor([1, 2e35, 1e-30])
        got = times_e4m3(picks, codes, tiling)
        torch.testing.assert_close(got, picks @ codes.float().t(), rtol=0, atol=0, equal_nan=True)


def test_e4m3_nans_and_infinite_inputs_reach_only_their_results(tiling):
    x, weight = torch.randn(6, 131), (torch.randn(37, 131) * 50).to(E4M3)
    x[4, 100], weight[5, 130] = math.inf, math.nan
    torch.testing.assert_close(times_e4m3(x, weight, tiling), x @ weight.float().t(), atol=2e-3, rtol=0, equal_nan=True)


@pytest.mark.parametrize("depth", [1, 33, 64])
def test_each_bfloat16_of_a_pair_meets_its_own_input(tiling, depth):
    x, weight = torch.randint(-2, 3, (5, depth)).bfloat16(), torch.randint(-2, 3, (11, depth)).bfloat16()
    weight[3, -1] = math.nan
    got = run_routine(*prepare(node_for(aten.mm.default, x, weight.t())), tiling)[0]
    torch.testing.assert_close(got, (x.float() @ weight.float().t()).bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_a_depth_of_several_passes_and_many_columns():
    check(aten.mm.default, torch.randn(5, 33000), torch.randn(7, 33000).t())
    check(aten.mm.default, torch.randn(1, 9), torch.randn(9001, 9).t())


@pytest.mark.parametrize("rows", [1, 3])
def test_threads_share_the_depth_of_a_row_major_operand(rows, threads):
    threads(3)
    check(aten.addmm.default, torch.randn(301), torch.randn(rows, 515), torch.randn(515, 301))


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("group", [32, 512])
def test_weights_are_dequantised_as_they_are_read(rows, group):
    def layer(x, codes, zeros, scales):
        return F.linear(x, ((codes.view(600, -1, group) - zeros).float() * scales).view(600, 512))

    codes, zeros = (torch.randint(-8, 8, shape, dtype=torch.int8) for shape in [(600, 512), (600, 512 // group, 1)])
    arguments = torch.randn(rows, 512), codes, zeros, torch.rand(600, 512 // group, 1)
    compiled = firesteel.compile(layer, fullgraph=True, dynamic=False)
    torch.testing.assert_close(compiled(*arguments), layer(*arguments), atol=1e-3, rtol=1e-5)
    assert firesteel.stats(compiled).kernels == 1
