import ctypes
import itertools
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from devices.cpu.gemm.gemm_support import check, match_here, node_for, prepare, run_node, tiling

import firesteel.float8.products  # noqa: F401  (defines the block-scaled operator)
from firesteel.devices.cpu import gemm, jit, targets
from firesteel.devices.cpu.gemm import choice, microkernels, native
from firesteel.devices.cpu.gemm.matmul import FLOAT8
from firesteel.devices.cpu.gemm.tiling import tiling_for
from firesteel.runtime.driver import load_run

aten = torch.ops.aten
E4M3, E5M2 = FLOAT8[:2]
LAYOUTS = list(itertools.product([False, True], repeat=2))
SIZES = [
    (1, 1, 1),
    (1, 33, 17),
    (3, 1100, 40),
    (7, 5, 3),
    (50, 1, 37),
    (33, 101, 70),
    (65, 64, 32),
    (200, 290, 1201),
    (1100, 9, 2),
]


@pytest.fixture(autouse=True)
def _on_three_threads(threads):
    threads(3)


def matrix(*shape, transposed=False, dtype=torch.float32):
    *batch, rows, columns = shape
    return (torch.randn(*batch, columns, rows).mT if transposed else torch.randn(shape)).to(dtype)


def operands(m, n, k, layout=(False, True), dtypes=(torch.float32,) * 2):
    return matrix(m, k, transposed=layout[0], dtype=dtypes[0]), matrix(k, n, transposed=layout[1], dtype=dtypes[1])


@pytest.mark.parametrize("tiling", ["host", "avx512", "neon"])
def test_float32_in_every_layout(tiling):
    for sizes, layout in itertools.product(SIZES, LAYOUTS):
        check(aten.mm.default, *operands(*sizes, layout), tiling_name=tiling)


@pytest.mark.parametrize("tiling", ["host", "host+pairs", "neon+pairs"])
def test_bfloat16_in_every_layout(tiling):
    for sizes, layout in itertools.product([(2, 9, 35), (33, 101, 71), (100, 70, 64), (9, 80, 2300)], LAYOUTS):
        check(aten.mm.default, *operands(*sizes, layout, [torch.bfloat16] * 2), tiling_name=tiling)


@pytest.mark.parametrize("sizes", [(0, 4, 5), (4, 0, 5), (2, 5, 0), (9, 70, 0)])
def test_empty(sizes):
    for layout in LAYOUTS:
        check(aten.addmm.default, torch.randn(sizes[1]), *operands(*sizes, layout))
        check(aten.addmm.default, torch.randn(sizes[1]), *operands(*sizes, layout), symbolic=True)


def test_sizes_known_only_at_run_time():
    for rows, layout in itertools.product([2, 4, 5, 16, 17, 64, 65], LAYOUTS):
        check(aten.addmm.default, torch.randn(90), *operands(rows, 90, 37, layout), symbolic=True)


def test_slices_and_broadcasts():
    left, right = torch.randn(40, 90), torch.randn(90, 80)
    check(aten.mm.default, left[::2, 3:33], right[5:35, 7:])
    check(aten.mm.default, left[:, ::3], right[::3, ::2])
    check(aten.mm.default, left[:1].expand(40, 90), right[:, :1].expand(90, 80))
    check(aten.bmm.default, left.expand(3, 40, 90), matrix(3, 90, 20, transposed=True))


@pytest.mark.parametrize("bias_shape", [(), (70,), (20, 1), (20, 70)])
def test_bias(bias_shape):
    for layout in [(False, False), (False, True)]:
        check(aten.addmm.default, torch.randn(bias_shape), *operands(20, 70, 2100, layout))


def test_alpha_and_beta():
    left, right = matrix(5, 9, 11), matrix(5, 11, 13)
    check(aten.baddbmm.default, torch.randn(5, 1, 13), left, right, alpha=0.5, beta=-2)
    check(aten.baddbmm.default, torch.full((5, 9, 13), math.nan), left, right, beta=0)


def test_float16_sums_in_float32():
    check(aten.addmm.default, torch.randn(300).half(), *operands(100, 300, 900, dtypes=[torch.float16] * 2))


@pytest.mark.parametrize("tiling", ["host", "host+pairs"])
def test_infinity_and_nan_reach_only_their_rows_and_columns(tiling):
    for rows, layout in itertools.product([3, 23], LAYOUTS):
        left, right = operands(rows, 75, 19, layout, [torch.bfloat16] * 2)
        left[-1, -1], right[-1, -1], right[0, 4] = math.inf, -math.inf, math.nan
        node = node_for(aten.mm.default, left, right)
        torch.testing.assert_close(run_node(node, tiling)[0], (left.float() @ right.float()).bfloat16(), equal_nan=True)


def scaled(left, right, left_scale, right_scale, bias=None, out_dtype=torch.float32, tiling="host"):
    """The oracle is written out, as some processors' `_scaled_mm` takes only some layouts."""
    node = node_for(aten.mm.default, left.float(), right.float())
    for given, value in zip(node.args, (left, right)):
        given.meta["val"] = value
    extras = [
        tensor if tensor is None else node_for(aten.alias.default, tensor) for tensor in (left_scale, right_scale, bias)
    ]
    node.target, node.args = aten._scaled_mm.default, (*node.args, *extras, None, out_dtype)
    expected = (left.float() * left_scale) @ (right.float() * right_scale) + (0 if bias is None else bias)
    node.meta["val"] = expected.to(out_dtype)
    tolerance = 1e-5 if out_dtype == torch.float32 else 1e-2
    got = run_node(node, tiling)[0].float()
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance * float(expected.abs().max()))
    return got


@pytest.mark.parametrize("tiling", ["host", "avx512+pairs"])
def test_float8_tensorwise(tiling):
    for sizes, layout in itertools.product([(70, 131, 67), (130, 70, 1100)], LAYOUTS):
        scaled(*operands(*sizes, layout, (E5M2, E4M3)), torch.tensor(0.3), torch.tensor([2.5]), tiling=tiling)


@pytest.mark.parametrize("rows", [2, 30, 70])
def test_float8_rowwise_with_bias(rows):
    left, right = operands(rows, 85, 50, dtypes=(E4M3, E4M3))
    scaled(left, right, torch.rand(rows, 1), torch.rand(1, 85), torch.randn(85).bfloat16(), torch.bfloat16)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_finite_float8_value_is_exact(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    column = torch.where(codes.float().isfinite(), codes.float(), 0).to(dtype).view(256, 1)
    one = torch.tensor(1.0)
    got = scaled(column, torch.ones(1, 1).to(dtype), one, one, tiling="host+pairs")
    assert torch.equal(got, column.float())


@pytest.mark.parametrize("block, tiling", [(128, "host"), (32, "host+pairs")])
def test_block_scales(block, tiling):
    for (m, n, k), layout in itertools.product([(3, 70, 40), (110, 45, 901)], LAYOUTS):
        scales = [torch.rand(shape) + 0.1 for shape in [(m, -(-k // block)), (-(-k // block), n)]]
        scales = [scale.log2().floor().exp2() if block == 32 else scale for scale in scales]
        arguments = *operands(m, n, k, layout, (E4M3, E4M3)), *scales, block, torch.float32
        check(torch.ops.firesteel.block_scaled_mm.default, *arguments, tiling_name=tiling)


def test_scales_for_blocks_of_columns_are_left_to_the_operator():
    arguments = *operands(4, 256, 128, dtypes=(E4M3, E4M3)), torch.rand(4, 1), torch.rand(1, 2), 128, torch.float32
    assert match_here(node_for(torch.ops.firesteel.block_scaled_mm.default, *arguments)) is None


def test_other_types_are_left_to_pytorch():
    for dtype in (torch.float64, torch.int64, torch.complex64):
        assert match_here(node_for(aten.mm.default, *operands(3, 3, 3, dtypes=[dtype] * 2))) is None


def test_calls_from_several_threads():
    cases = [operands(70 + 9 * index, 150, 200) for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda pair: check(aten.mm.default, *pair), cases))


@pytest.mark.parametrize("tiling_name", ["host", "avx512", "neon"])
def test_no_arithmetic_is_done_on_stale_working_memory(tiling_name):
    """Subnormals there would be slow. Infinities there, times zero, raise the processor's flag for invalid results."""
    libm, invalid = ctypes.CDLL("libm.so.6"), 1
    torch.set_num_threads(1)
    poison = node_for(aten.mm.default, torch.ones(96, 64), torch.full((64, 256), math.inf))
    for columns in (3, 9, 16, 45, 70):
        routine, values, _ = prepare(node_for(aten.mm.default, torch.zeros(96, 64), torch.ones(64, columns)))
        launch = choice.runner(load_run, gemm.launch(routine, tiling(tiling_name)), *values)
        run_node(poison, tiling_name)
        libm.feclearexcept(invalid)
        assert launch() == 0 and not libm.fetestexcept(invalid), columns


@pytest.mark.parametrize("name", ["avx2", "avx512", "avx512_bf16", "neon", "neon_bf16"])
def test_the_inner_loop_keeps_its_sums_in_registers(name):
    target = targets.NAMED[name]
    shape = tiling_for(target, target.has_bfloat16_dot)
    assembly = jit.assembly(native.generate(microkernels.emit_block, target, shape))
    product = re.compile(r"\t(vdpbf16ps|bfdot)\t" if shape.pairs else r"\t(vfmadd\w+|fmla)\t")
    loops = [match[2] for match in re.finditer(r"(\.LBB\w+):\n((?:(?!\n\.LBB).)*?)\t\1\n", assembly, re.DOTALL)]
    hottest = max(loops, key=lambda loop: len(product.findall(loop)))
    assert len(product.findall(hottest)) == microkernels.UNROLL * shape.rows * shape.vectors
    assert not re.search(r"%rsp|\[sp", hottest)
