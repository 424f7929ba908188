import dataclasses
import math

import pytest
import torch
from devices.cpu.cpu_support import HOST, RUNNABLE
from devices.cpu.kernel_support import CASES, Writer, assert_results, blank, dtype_name, reduction, sample

from firesteel.core import ir
from firesteel.devices.cpu.kernels import plan

each_case = pytest.mark.parametrize("case", CASES)
each_shape_kind = pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])


@pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)
@each_shape_kind
@each_case
def test_loops_agree_with_pytorch(case, symbolic, target, threads):
    threads(2)
    writer, results = CASES[case](symbolic)
    assert writer.run(target) == 0
    assert_results(results)


@each_shape_kind
@each_case
def test_loops_stay_inside_their_buffers(case, symbolic):
    writer, results = CASES[case](symbolic)
    assert writer.run(HOST, check_bounds=True) == 0
    assert_results(results)


@pytest.mark.parametrize("case", ["broadcast", "strided", "transposed", "columns", "scattered"])
@pytest.mark.parametrize("buffer", [0, -1])
def test_the_bounds_check_catches_a_short_buffer(case, buffer):
    writer, _ = CASES[case](False)
    writer.tensors[buffer] = writer.tensors[buffer][:-1]
    with pytest.raises(AssertionError, match="outside a buffer"):
        writer.run(HOST, check_bounds=True)


@pytest.mark.parametrize("position", [0, 150_000, 300_002])
def test_a_failed_check_is_reported_from_any_thread(position, threads):
    threads(3)
    fine = torch.ones(300_003, dtype=torch.bool)
    writer = Writer(fine.shape)
    writer.op("check", writer.load(fine), attr=ir.ZERO_DIVISION)
    assert writer.run(HOST) == 0
    fine[position] = False
    assert writer.run(HOST) == ir.ZERO_DIVISION


@pytest.mark.parametrize("shape", [(2_000_003,), (100_003, 16)])
def test_long_sums_are_accurate_and_the_same_with_any_threads(shape, threads):
    x = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 1000).t()
    answers = []
    for count in (1, 3):
        threads(count)
        writer = Writer(x.shape[:-1], x.shape[-1:])
        writer.in_pass = True
        total = writer.op("reduce", writer.load(x), attr="sum")
        writer.in_pass = False
        answers.append(writer.store(blank(*x.shape[:-1]), total))
        writer.run(HOST)
    assert torch.equal(*answers)
    torch.testing.assert_close(answers[0].double(), x.double().sum(-1), rtol=2**-23, atol=0)


@pytest.mark.parametrize("position", [0, 50_000, 100_002])
def test_a_minimum_keeps_nan(position):
    x = sample(100_003)
    x[position] = math.nan
    writer, results = reduction(False, x, 0)
    writer.run(HOST)
    assert results[-1][0].isnan()


@pytest.mark.parametrize("case", ["broadcast_threaded", "rows"])
def test_stores_that_bypass_the_caches_agree(case, monkeypatch, threads):
    threads(2)
    monkeypatch.setattr(plan, "cache_bytes", lambda threads: threads)
    writer, results = CASES[case](False)
    target = dataclasses.replace(HOST, name="streaming")
    monkeypatch.setattr(type(target), "streams_stores", True)
    assert plan.choose(writer.kernel(), target).streamed
    writer.run(target)
    assert_results(results)


def test_indices_are_64_bits_wide():
    x, out = sample(20), blank(20)
    writer = Writer((20,))
    writer.store(out, writer.load(x, offset=-(2**33), shift=writer.const(2**33, "int64")))
    far = writer.store(blank(20, dtype=torch.int64), writer.index(2**31))
    writer.run(HOST)
    assert_results([(out, x), (far, torch.arange(20) * 2**31)])


EDGES = [0, 1, -1, 2, -3, 7, 127, -128, 255, 300, 2**31 - 1, -(2**31), 2**63 - 1, -(2**63)]
FLOAT_EDGES = [0.0, -0.0, 0.5, -1.5, 2.5, 100.7, -100.7, 1e-40, math.inf, -math.inf, math.nan]
ANY = {"eq": torch.eq, "ne": torch.ne, "lt": torch.lt, "le": torch.le, "max": torch.maximum, "min": torch.minimum}
LOGIC = {"and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor, "not": torch.bitwise_not}
NUMERIC = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "neg": torch.neg, "abs": torch.abs}
FLOATING = {"div": torch.div, "floor": torch.floor, "ceil": torch.ceil, "trunc": torch.trunc, "round": torch.round}
UNARY = {"not", "neg", "abs", "floor", "ceil", "trunc", "round"}
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64]


def edge_values(dtype):
    return torch.tensor(FLOAT_EDGES if dtype.is_floating_point else EDGES).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_operations_agree_with_pytorch_at_the_edges(dtype):
    left, right = torch.cartesian_prod(edge_values(dtype), edge_values(dtype)).t().contiguous()
    writer, results = Writer(left.shape), []

    def expect(op, function, *tensors):
        expected = function(*tensors)
        value = writer.op(op, *map(writer.load, tensors), dtype=dtype_name(expected))
        results.append((op, writer.store(torch.empty_like(expected), value), expected))

    table = ANY | (FLOATING if dtype.is_floating_point else LOGIC) | ({} if dtype == torch.bool else NUMERIC)
    for op, function in table.items():
        expect(op, function, *([left] if op in UNARY else [left, right]))
    if dtype != torch.bool and not dtype.is_floating_point:
        divisor = right.where((right != 0) & (right != -1), 5)
        expect("div", lambda a, b: torch.div(a, b, rounding_mode="trunc"), left, divisor)
        expect("rem", torch.fmod, left, divisor)
        expect("shl", torch.bitwise_left_shift, left, right & 7)
        expect("shr", torch.bitwise_right_shift, left, right & 7)
    for goal in DTYPES:
        source = left.nan_to_num(0, 0, 0) if dtype.is_floating_point and goal in DTYPES[1:6] else left
        expect("cast", lambda x, goal=goal: x.to(goal), source)
    writer.run(HOST)
    for op, actual, expected in results:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=op)
