import math

import pytest
import torch
from devices.cpu.kernel_support import CASES, Writer, assert_results, blank, dtype_name, reduction, sample, softmax
from devices.cuda.cuda_support import needs_gpu, run_kernel, simulator, some

from firesteel.core import ir
from firesteel.core.code import GpuTarget
from firesteel.devices.cuda import building, launching, tuning
from firesteel.devices.cuda.casts import FLOAT8
from firesteel.devices.cuda.tiling import Tiler
from firesteel.runtime.cuda import driver

H100 = GpuTarget(90, 132)
each_shape_kind = pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])


@each_shape_kind
@pytest.mark.parametrize(
    "case", some(CASES, "broadcast_empty", "strided", "transposed", "softmax", "everything", "padded")
)
def test_loops_agree_with_pytorch(case, symbolic):
    writer, results = CASES[case](symbolic)
    run_kernel(writer)
    assert_results(results)


@pytest.mark.parametrize("case", some(["transposed", "softmax", "columns"], "softmax"))
def test_every_candidate_tiling_is_right(case, monkeypatch):
    writer, _ = CASES[case](False)
    tilings = Tiler(writer.kernel(), (), H100).candidates()
    assert len(tilings) > 3
    for tiling in some(tilings, tilings[-1]):
        writer, results = CASES[case](False)
        monkeypatch.setattr(tuning, "best_known", lambda *_, tiling=tiling: tiling)
        run_kernel(writer)
        assert_results(results)


def test_a_row_too_long_for_registers_takes_several_steps():
    writer, results = softmax(False, (2, 17001))
    run_kernel(writer)
    assert_results(results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int8, torch.bfloat16], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_scatters_add_every_term(dtype, deterministic, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    rows, picks, out = sample(21, 35, dtype=dtype), sample(21, dtype=torch.int64).abs(), torch.zeros(9, 35, dtype=dtype)
    writer = Writer((21, 35), ordered=(0,))
    shift = writer.op("mul", writer.load(picks), writer.const(35, "int64"))
    writer.store(out, writer.load(rows), op="accumulate", strides=[0, 1], shift=shift)
    run_kernel(writer)
    assert torch.equal(out, torch.zeros_like(out).index_add(0, picks, rows))


@pytest.mark.parametrize("position", [0, 9_000, 20_002])
def test_a_split_minimum_keeps_nan(position):
    x = sample(20_003)
    x[position] = math.nan
    writer, results = reduction(False, x, 0)
    assert Tiler(writer.kernel(), (), H100).default().shares > 1
    run_kernel(writer)
    assert results[-1][0].isnan()


def test_indices_become_64_bits_wide_where_they_must():
    x, out = sample(20), blank(20)
    writer = Writer((20,))
    writer.store(out, writer.load(x, offset=-(2**33), shift=writer.const(2**33, "int64")))
    far = writer.store(blank(20, dtype=torch.int64), writer.index(2**31))
    run_kernel(writer)
    assert_results([(out, x), (far, torch.arange(20) * 2**31)])

    writer = Writer((20,))
    near = writer.index(2**20)
    squares = writer.store(blank(20, dtype=torch.int64), writer.op("mul", near, near))
    run_kernel(writer)
    assert torch.equal(squares, (torch.arange(20) * 2**20) ** 2)


def test_a_misaligned_tensor_gets_a_binary_of_its_own():
    x, out = sample(1025)[1:], blank(1024)
    writer = Writer((1024,))
    writer.store(out, writer.load(x))
    run_kernel(writer)
    assert torch.equal(out, x)


EDGES = [0, 1, -1, 2, -3, 7, 127, -128, 255, 300, 2**31 - 1, -(2**31), 2**63 - 1, -(2**63)]
FLOAT_EDGES = [0.0, -0.0, 0.5, -1.5, 2.5, 100.7, -100.7, 1e-40, math.inf, -math.inf, math.nan]
ANY = {"eq": torch.eq, "ne": torch.ne, "lt": torch.lt, "le": torch.le, "max": torch.maximum, "min": torch.minimum}
LOGIC = {"and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor, "not": torch.bitwise_not}
NUMERIC = {name: getattr(torch, name) for name in ("add", "sub", "mul", "neg", "abs")}
FLOATING = {name: getattr(torch, name) for name in ("div", "floor", "ceil", "trunc", "round")}
BINARY_MATH = ("pow", "atan2", "hypot", "fmod")
UNARY = {"not", "neg", "abs", "floor", "ceil", "trunc", "round", "sqrt", *ir.MATH.difference(BINARY_MATH)}
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64]


def every_operation(dtype, table):
    edges = torch.tensor(FLOAT_EDGES if dtype.is_floating_point else EDGES).to(dtype)
    left, right = torch.cartesian_prod(edges, edges).t().contiguous()
    cases = [(op, function, [left] if op in UNARY else [left, right]) for op, function in table.items()]
    if "add" in table and not dtype.is_floating_point:
        divisor = right.where((right != 0) & (right != -1), 5)
        left_of_divisor = left.clamp(min=torch.iinfo(dtype).min + 1)
        cases.append(("div", lambda a, b: torch.div(a, b, rounding_mode="trunc"), [left_of_divisor, divisor]))
        cases.append(("rem", torch.fmod, [left, divisor]))
        cases += [
            ("shl", torch.bitwise_left_shift, [left, right & 7]),
            ("shr", torch.bitwise_right_shift, [left, right & 7]),
        ]
    for goal in DTYPES if "eq" in table else ():
        source = left.nan_to_num(0, 0, 0) if dtype.is_floating_point and goal in DTYPES[1:6] else left
        cases.append(("cast", lambda x, goal=goal: x.to(goal), [source]))
    writer, results = Writer(left.shape), []
    for op, function, tensors in cases:
        expected = function(*tensors)
        value = writer.op(op, *map(writer.load, tensors), dtype=dtype_name(expected))
        results.append((op, writer.store(torch.empty_like(expected), value), expected))
    return writer, results


def exact_operations(dtype):
    return ANY | (FLOATING if dtype.is_floating_point else LOGIC) | ({} if dtype == torch.bool else NUMERIC)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_operations_are_exact_at_the_edges(dtype):
    writer, results = every_operation(dtype, exact_operations(dtype))
    run_kernel(writer)
    for op, actual, expected in results:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=op)
        if dtype.is_floating_point and op in ("neg", "mul", "div", "ceil", "round"):
            assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit()), op


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_library_functions_agree_with_pytorch(dtype):
    def on_gpu(name):
        return lambda *tensors: getattr(torch, name)(*(tensor.cuda() for tensor in tensors)).cpu()

    writer, results = every_operation(dtype, {name: on_gpu(name) for name in (*ir.MATH, "sqrt")})
    run_kernel(writer)
    for op, actual, expected in results:
        ulps, subnormal = 4 * torch.finfo(dtype).eps, 4 * torch.finfo(dtype).eps * torch.finfo(dtype).tiny
        torch.testing.assert_close({op: actual}, {op: expected}, rtol=ulps, atol=subnormal, equal_nan=True)


def float8_casts(name, clamped):
    """Every float16, the float32 values on either side of it, and more of every size."""
    halves = torch.arange(-(2**15), 2**15, 16).to(torch.int16).view(torch.float16).float()
    beside = [halves.nextafter(torch.tensor(way)) for way in (-math.inf, math.inf)]
    x = torch.cat([halves, *beside, torch.tensor([1e-30, -1e-42, 7e4, -1e30, 3e38])])
    writer, limit = Writer(x.shape), torch.finfo(getattr(torch, name)).max
    value = writer.load(x)
    if clamped:
        value = writer.op(
            "min", writer.op("max", value, writer.const(-limit, "float32")), writer.const(limit, "float32")
        )
    expected = (x.clamp(-limit, limit) if clamped else x).to(getattr(torch, name))
    narrow = writer.op("cast", value, dtype=name)
    outputs = (
        writer.store(torch.empty_like(expected), narrow),
        writer.store(blank(len(x)), writer.op("cast", narrow, dtype="float32")),
    )
    return writer, outputs, expected


@pytest.mark.parametrize("clamped", [False, True], ids=["any", "clamped"])
@pytest.mark.parametrize("name", FLOAT8)
def test_float8_casts_give_pytorchs_bytes(name, clamped):
    writer, (narrow, widened), expected = float8_casts(name, clamped)
    run_kernel(writer)
    numbers = ~expected.float().isnan()
    assert torch.equal(narrow.view(torch.uint8)[numbers], expected.view(torch.uint8)[numbers])
    torch.testing.assert_close(widened, expected.float(), rtol=0, atol=0, equal_nan=True)


def test_triton_s_interpreter_alone_would_round_float8_wrongly(monkeypatch):
    """When this fails, the interpreter has been mended and `convert_as_a_gpu` can go."""
    machine = simulator()
    from devices.cuda import simulator as module

    monkeypatch.setattr(module, "convert_as_a_gpu", module.interpreter._convert_float)
    writer, (narrow, _), expected = float8_casts("float8_e4m3fn", clamped=True)
    run_kernel(writer, machine)
    assert (narrow.float() != expected.float())[~expected.float().isnan()].any()


@pytest.mark.parametrize("capability", some([80, 89, 90, 100], 90))
def test_kernels_build_without_a_gpu_and_come_back_from_the_disk(capability, monkeypatch):
    machine = simulator(target=GpuTarget(capability, 108), run=False)
    for writer in (float8_casts("float8_e4m3fn", clamped=True)[0], CASES["gathered"](True)[0]):
        run_kernel(writer, machine)
    binaries = machine.build()
    assert len(binaries) == 2 and all(binary.code.startswith(b"\x7fELF") for binary in binaries.values())
    monkeypatch.setattr(building, "_compile", None)
    assert machine.build() == binaries


def test_new_sizes_seldom_need_new_binaries():
    machine = simulator(run=False)
    for rows in range(300, 900, 7):
        run_kernel(reduction(True, torch.empty(rows, 64), 1)[0], machine)
    assert machine.launches > 80 and len(machine.sources) <= 2


def test_a_failed_check_stops_the_kernel_only_inside_the_loop():
    fine = torch.ones(37, dtype=torch.bool)
    writer = Writer(fine.shape)
    writer.op("check", writer.load(fine), attr=ir.INDEX_ERROR)
    run_kernel(writer, simulator())
    fine[36] = False
    with pytest.raises(IndexError, match="index out of range"):
        run_kernel(writer, simulator())


@pytest.mark.parametrize("on_disk", [True, False])
def test_the_best_tiling_is_remembered(monkeypatch, on_disk):
    monkeypatch.setattr(tuning, "_winners", {})
    if not on_disk:
        monkeypatch.setattr(tuning.cache, "get", lambda key: None)
    x = torch.empty(1024, 1024)
    writer = Writer(x.shape)
    writer.store(torch.empty_like(x), writer.load(x.t()))
    tiler = Tiler(writer.kernel(), (), H100)
    default, better, *_ = tiler.candidates()
    assert tuning.best_known(tiler, "one") == default
    tuning.record_best(tiler, "one", {default: 1.0, better: 0.5})
    if on_disk:
        tuning._winners.clear()
    assert (tuning.best_known(tiler, "one"), tuning.best_known(tiler, "another")) == (better, default)


@needs_gpu
def test_tuning_leaves_an_updated_tensor_updated_once(monkeypatch):
    x = torch.zeros(1 << 21, device="cuda")
    writer = Writer(x.shape)
    writer.store(x, writer.op("add", writer.load(x), writer.const(1.0, "float32")))
    launching.Launcher(writer.kernel(), driver.gpu(0, building.build), tune=True)(x)
    monkeypatch.setattr(tuning, "measure", None)
    launching.Launcher(writer.kernel(), driver.gpu(0, building.build), tune=True)(x)
    assert (x == 2).all()


def test_a_round_trip_through_bfloat16_rounds_as_pytorch_does():
    x = torch.cat([torch.randn(500), torch.tensor(FLOAT_EDGES), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38])])
    writer = Writer(x.shape)
    narrow = writer.op("cast", writer.load(x), dtype="bfloat16")
    rounded = writer.store(blank(len(x)), writer.op("cast", narrow, dtype="float32"))
    widened = writer.store(blank(len(x)), writer.op("cast", writer.load(x.bfloat16()), dtype="float32"))
    run_kernel(writer)
    torch.testing.assert_close([rounded, widened], [x.bfloat16().float()] * 2, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_a_saturating_cast_is_right_in_both_layouts_and_when_widened_again(name):
    """Triton 3.6's own float8 cast gets these wrong on a GPU, and only there."""
    dtype, x = getattr(torch, name), (200 * torch.randn(128, 128)).bfloat16()
    limit = torch.finfo(dtype).max
    expected = x.float().clamp(-limit, limit).to(dtype)
    for outputs in ([blank(128, 128, dtype=dtype), blank(128, 128, dtype=dtype).t()], [blank(128, 128)]):
        writer = Writer(x.shape)
        above = writer.op("max", writer.op("cast", writer.load(x), dtype="float32"), writer.const(-limit, "float32"))
        narrow = writer.op("cast", writer.op("min", above, writer.const(limit, "float32")), dtype=name)
        for output in outputs:
            writer.store(output, narrow if output.dtype == dtype else writer.op("cast", narrow, dtype="float32"))
        run_kernel(writer)
        assert all(torch.equal(output.float(), expected.float()) for output in outputs)
