import math

import pytest
import torch
from devices.cpu.gemm.gemm_support import check, match_here, node_for, prepare, run_routine

from firesteel.core import dropout_attention
from firesteel.devices.cpu import targets

FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def inputs(queries, keys, width, heads=2, key_heads=2, batch=2, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = [(batch, queries, heads, width), *[(batch, keys, key_heads, width)] * 2]
    return [torch.randn(shape, dtype=dtype).transpose(1, 2) for shape in shapes]


def check_both_ways(tensors, causal=False, how=(), **options):
    output, logsumexp = FORWARD(*tensors, 0.0, causal, **options)
    check(FORWARD, *tensors, 0.0, causal, **options, **dict(how))
    check(BACKWARD, torch.randn_like(output), *tensors, output, logsumexp, 0.0, causal, **options, **dict(how))


@pytest.mark.parametrize("tiling", ["host", "avx512", "neon"])
@pytest.mark.parametrize("causal", [False, True])
def test_sizes(tiling, causal):
    for sizes in [(1, 9, 8), (7, 7, 5), (50, 300, 20), (530, 70, 64), (290, 290, 72)]:
        check_both_ways(inputs(*sizes, batch=1), causal, {"tiling_name": tiling})


def test_grouped_queries_with_run_time_sizes():
    check_both_ways(inputs(61, 270, 16, heads=6, key_heads=2), True, {"symbolic": True}, scale=0.4)


@pytest.mark.parametrize("shape", [(33, 301), (2, 1, 1, 301), (1, 2, 33, 301)])
def test_masks(shape):
    tensors = inputs(33, 301, 12)
    mask = torch.randn(shape).masked_fill(torch.rand(shape) < 0.3, -math.inf)
    mask[..., :200] = -math.inf
    check_both_ways(tensors, attn_mask=mask)


@pytest.mark.parametrize("queries", [17, 24, 25, 33, 41])
def test_a_causal_mask_and_an_added_one_at_each_width_of_the_last_panel(queries):
    check(FORWARD, *inputs(queries, 140, 10), 0.0, True, attn_mask=torch.randn(queries, 140))


def test_a_query_that_sees_nothing_gives_zeros():
    mask = torch.zeros(30, 10)
    mask[3] = -math.inf
    check_both_ways(inputs(30, 10, 8), attn_mask=mask)


def test_large_scores_do_not_overflow():
    query, key, value = inputs(20, 600, 8)
    check(FORWARD, query * 50, key * 50, value, tolerance=1e-3)


def test_a_nan_spoils_only_its_query():
    query, key, value = inputs(40, 40, 8)
    query[0, 1, 5, 2] = math.nan
    check(FORWARD, query, key, value)


@pytest.mark.parametrize("empty", ["queries", "keys"])
def test_a_length_that_turns_out_to_be_zero(empty):
    tensors = inputs(7, 9, 8)
    for node in (node_for(FORWARD, *tensors), node_for(BACKWARD, tensors[0], *tensors, *FORWARD(*tensors), 0.0, False)):
        routine, values, results = prepare(node, symbolic=True)
        values = [
            0 if isinstance(value, int) and value == {"queries": 7, "keys": 9}[empty] else value for value in values
        ]
        for result in run_routine(routine, values, results):
            absent = result.shape[2] == {"queries": 7, "keys": 9}[empty]
            assert result.isnan().all() if absent else result.eq(0).all()


def test_float16():
    check_both_ways(inputs(40, 45, 20, dtype=torch.float16), True, {"tolerance": 4e-3})


def test_bfloat16_goes_to_the_bfloat16_unit_if_there_is_one():
    tensors = inputs(40, 45, 20, dtype=torch.bfloat16)
    if targets.host().has_bfloat16_dot:
        assert match_here(node_for(FORWARD, *tensors)) is None
    else:
        check_both_ways(tensors, True, {"tolerance": 3e-2})


@pytest.mark.parametrize("tiling", ["host", "avx512", "neon"])
def test_few_queries(tiling):
    check(FORWARD, *inputs(1, 601, 76, heads=6), tiling_name=tiling)
    check(FORWARD, *inputs(3, 3, 76), 0.0, True, tiling_name=tiling)


def test_few_queries_with_a_mask_and_nans():
    query, key, value = inputs(4, 21, 16, dtype=torch.bfloat16)
    mask = torch.randn(4, 21).masked_fill(torch.rand(4, 21) < 0.3, -math.inf)
    mask[2] = -math.inf
    query[0, 1, 3, 2], value[1, 0, 20, 5] = math.nan, math.nan
    check(FORWARD, query, key, value, attn_mask=mask.bfloat16())


@pytest.mark.parametrize(("tiling", "symbolic"), [("host", True), ("avx512", False)])
def test_dropout(tiling, symbolic):
    for queries, keys, causal, masked in [(1, 9, False, False), (53, 301, False, True), (70, 67, True, False)]:
        tensors = inputs(queries, keys, 20, heads=4)
        mask = torch.randn(queries, keys).masked_fill(torch.rand(queries, 1) < 0.2, -math.inf) if masked else None
        settings = torch.rand(2, 4, queries, keys) < 0.7, 0.3, causal, mask, None
        output, logsumexp = dropout_attention.FORWARD(*tensors, *settings)
        how = {"tiling_name": tiling, "symbolic": symbolic}
        check(dropout_attention.FORWARD, *tensors, *settings, **how)
        check(dropout_attention.BACKWARD, torch.randn_like(output), *tensors, output, logsumexp, *settings, **how)
