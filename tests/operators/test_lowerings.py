import math

import pytest
import torch
import torch.nn.functional as F
from loops.loop_support import assert_same, check, trace

from firesteel.api.native import NativeBackend, compile_native

aten = torch.ops.aten
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 7.0, 1e-3, -1e4, math.inf, -math.inf, math.nan]
NARROW = [torch.bfloat16, torch.float16]


def pairs(values, dtype):
    column = torch.tensor(values, dtype=dtype)
    return column.repeat_interleave(len(values)), column.repeat(len(values))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_exact_float_operators(dtype):
    def operators(a, b):
        unary = (a.neg(), a.abs(), a.sign(), a.floor(), a.ceil(), a.round(), a.trunc(), a.reciprocal(), a.signbit())
        binary = (a + b, a - b, a * b, a / b, a.copysign(b), a < b, a >= b, a != b, a.logical_xor(b), a.isnan())
        return *unary, *binary, a * 0, a + 0, a * 0.1, a / 0.3, a == 1e-3, a.clamp(-1, 2), a.where(a > b, b), a**2

    check(operators, *pairs(SPECIAL, dtype), exact=True)


@pytest.mark.parametrize("dtype", NARROW)
def test_numbers_round_as_in_eager(dtype):
    x, scale = torch.randn(256).to(dtype), torch.tensor(0.3)
    check(
        lambda x, s: (x + 0.3, x - 0.3, 0.3 - x, x * 0.3, x / 0.3, x * s, x + s, s * x, x > 0.3), x, scale, exact=True
    )


def test_division_of_floats():
    def divisions(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a.maximum(b), a.minimum(b), a.clamp(b, b + 1)

    check(divisions, *pairs(SPECIAL, torch.float32))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integers_wrap_and_divide(dtype):
    info = torch.iinfo(dtype)
    a, b = pairs([1, 2, 3, 7, 100, info.max] + [-1, -2, -7, info.min + 1] * dtype.is_signed, dtype)

    def operators(a, b):
        divisions = (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a // 3, a % 5, a / b)
        return *divisions, a + b, a * b, -a, a.abs(), a**3, a << b, a >> b, a & b, ~a, a.sign(), a.add(b, alpha=3)

    check(operators, a, b, exact=True)


def test_least_integer_by_minus_one_wraps():
    least = torch.tensor([-(2**63)] * 5)
    quotient, rest = compile_native(trace(lambda a, b: (a // b, a % b), least, least.clone())).run(
        least, torch.full((5,), -1)
    )
    assert torch.equal(quotient, least) and not rest.any()


def test_promotion():
    def mixed(i, f, h, b, d):
        return i + f, i * h, b + b, b * b, b + 1, i / 2, i < 2.5, h + d, f * d, i.sin(), torch.where(b, i, f), b < b[:1]

    i, f = torch.arange(-3, 4), torch.randn(7)
    check(mixed, i, f, f.half(), i > 0, torch.tensor(0.1, dtype=torch.float64))


def test_casts_round_even_when_fused():
    def casts(x):
        narrow = [x.to(dtype).float() * 3 for dtype in (*NARROW, torch.float8_e4m3fn, torch.float8_e5m2)]
        return *narrow, x.to(torch.int32), x.bool(), x.double().half(), x.view(torch.int32) + 1

    check(casts, torch.randn(100) * 50, exact=True)


def test_activations_and_their_backwards():
    def activations(x, g):
        forward = (F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), x.sigmoid(), x.relu(), x.abs() ** 1.7)
        backward = (aten.silu_backward(g, x), aten.gelu_backward(g, x), aten.gelu_backward(g, x, approximate="tanh"))
        simple = (aten.sigmoid_backward(g, x), aten.tanh_backward(g, x), aten.threshold_backward(g, x, 0))
        return *forward, *backward, *simple, x.lerp(g, 0.9), x.addcmul(g, g, value=2), x.addcdiv(g, g, value=2)

    check(activations, torch.randn(50) * 3, torch.randn(50))


def test_creation():
    def made(x):
        ranges = (torch.arange(5), torch.arange(7, -3, -2), torch.arange(0.5, 2, 0.3))
        return *ranges, torch.full((2, 3), 1.5), torch.ones_like(x), x.new_zeros(4), x.tril(1), x.triu(), x[:0] + 1

    check(made, torch.randn(5, 4).t())


@pytest.mark.parametrize("dims", [(0,), (1,), (2,), (0, 2), (0, 1, 2)])
def test_reductions(dims):
    def reductions(x):
        sums = (x.sum(dims), x.mean(dims, keepdim=True), x.bfloat16().sum(dims), (x > 0).sum(dims))
        return *sums, x.amax(dims), x.amin(dims), (x > 2).any(dims), (x > -2).all(dims)

    check(reductions, torch.randn(3, 37, 19))


def test_extremes_take_the_first_tie_and_the_first_nan():
    x = torch.randint(3, (9, 40)).float()
    x[2, 7] = x[2, 30] = math.nan
    x[3] = -math.inf
    check(lambda x: (*x.max(1), *x.min(0, keepdim=True), x.argmax(), x.t().argmin(), x.max(), x[:, :3].argmax(1)), x)


def test_views():
    def views(x):
        y = x * 2
        pieces = (
            *y.split([1, 5], 1),
            *y.unbind(0),
            y.diagonal(1, 1, 2),
            y.unfold(2, 3, 2),
            y.as_strided((3, 3), (5, 2), 1),
        )
        shaped = (y.view(8, 24).t(), y.transpose(0, 2).reshape(-1, 4), y[:, -4:5:2, None], y[1, :1].expand(5, 8))
        return [each + 1 for each in (*pieces, *shaped)]

    check(views, torch.randn(4, 6, 8))


def test_movement():
    def moved(x, y):
        joined = (torch.cat([x, y], 1), torch.cat([x, y.double(), x[:1]]), torch.cat([-x[:, 3:], x[:, :3]], 1))
        placed = (x.slice_scatter(y[:, :3], 1, 3), x.slice_scatter(y[::2], 0, 0, 5, 2), x.select_scatter(y[0], 0, -2))
        woven = x.slice_scatter(y[:, :3], 1, 1, 6, 2), x.slice_scatter(y[:, :2].exp(), 1, 1, 3)
        return *woven, *joined, *placed, F.pad(x.exp(), (2, -1, 0, 3), value=7), x.flip(0, 1), x.repeat(2, 1, 3)

    check(moved, torch.randn(5, 6), torch.randn(5, 6))


def test_gathers_and_scatters():
    def indexed(x, i, j):
        reads = (x[i], x[:, j], x[i, :, i], x[i[:, None], j], x.gather(1, j.abs().view(1, 3, 1).expand(2, 3, 2)))
        rows = (x.index_select(2, i), F.embedding(i, x[0]), x.index_add(0, i, x[:3] * 2))
        spread = i.view(3, 1, 1).expand(3, 2, 4)
        writes = (
            x.index_put((i,), x[0], accumulate=True),
            x.index_put((i[:2], j[:2]), x[0, 0]),
            x.scatter(0, spread, 2.0),
        )
        return *reads, *rows, *writes, x.scatter_add(0, spread, x), x.index_put((x[:, :, 0] > 0,), x[0, 0, 0])

    check(indexed, torch.randn(4, 5, 6), torch.tensor([3, 0, 3]), torch.tensor([-1, 2, 0]))


@pytest.mark.parametrize(
    "function, error",
    [
        (lambda x, i: x[i][:1] * 2, IndexError),
        (lambda x, i: x.gather(0, i), RuntimeError),
        (lambda x, i: x.index_put((i,), x[:2]), IndexError),
        (lambda x, i: 7 // (i - 4), RuntimeError),
    ],
)
def test_bad_values_raise_and_the_next_call_works(function, error):
    x, good = torch.randn(4), torch.tensor([1, 2])
    compiled = check(function, x, good)
    with pytest.raises(error):
        compiled.run(x, torch.tensor([1, 4]))
    assert torch.equal(compiled.run(x, good)[0], function(x, good))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pooling(layout):
    def pooled(x):
        best, places = aten.max_pool2d_with_indices(x, [3, 3], [2, 2], [1, 1])
        back = aten.max_pool2d_with_indices_backward(best, x, [3, 3], [2, 2], [1, 1], [1, 1], False, places)
        averages = (F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 2, 1, False, False))
        tiles = aten._adaptive_avg_pool2d(x, [2, 3])
        spread = [
            aten.avg_pool2d_backward(F.avg_pool2d(x, *options), x, *options, None)
            for options in (([3, 3], [2, 2], [1, 1], True, False), ([2, 3], [3, 1], [0, 1], False, True))
        ]
        larger = aten.upsample_nearest2d(x, [16, 36], 2.0, None)
        smaller = aten.upsample_nearest2d_backward(larger, [16, 36], x.shape)
        lowest = aten.max_pool2d_with_indices(x.masked_fill(x < 1, -math.inf), [3, 2], [2, 1], [1, 1], [1, 1], True)
        return (
            *spread,
            larger,
            smaller,
            *lowest,
            best,
            places,
            back,
            *averages,
            tiles,
            aten._adaptive_avg_pool2d_backward(tiles, x),
        )

    check(pooled, torch.randn(2, 3, 8, 9).contiguous(memory_format=layout))


def test_pooling_in_three_dimensions():
    def pooled(x):
        window = [2, 3, 2], [2, 2, 1], [1, 1, 0]
        best, places = aten.max_pool3d_with_indices(x, *window)
        average = aten.avg_pool3d(x, *window, True, False)
        back = aten.max_pool3d_with_indices_backward(best, x, *window, [1, 1, 1], False, places)
        return best, places, back, average, aten.avg_pool3d_backward(average, x, *window, True, False, None)

    check(pooled, torch.randn(2, 3, 5, 8, 4))


@pytest.mark.parametrize("corners", [False, True])
def test_linear_interpolation(corners):
    def resized(x):
        results = []
        for size, scales in (([19, 4], [None, None]), ([7, 13], [None, 1.5])):
            results.append(aten.upsample_bilinear2d(x, size, corners, *scales))
            results.append(aten.upsample_bilinear2d_backward(results[-1], size, x.shape, corners, *scales))
        return results

    check(resized, torch.randn(2, 5, 7, 9).contiguous(memory_format=torch.channels_last))


def test_fused_dropout_is_seeded_and_looks_random():
    x = torch.ones(256, 256)
    graph = trace(lambda x: (*aten.native_dropout(x, 0.25, True), aten.bernoulli.p(x, 0.75)), x)
    compiled = NativeBackend(fused_random=True)(graph)
    torch.manual_seed(1)
    out, mask, other = compiled.run(x)
    later = compiled.run(x)[1]
    torch.manual_seed(1)
    assert torch.equal(compiled.run(x)[1], mask) and not compiled.library_ops
    assert torch.equal(out, mask / 0.75)
    assert abs(mask.float().mean() - 0.75) < 0.01
    for unrelated in (later, other.bool(), mask.roll(1, 0), mask.roll(1, 1), mask.roll(2, 1)):
        assert abs((mask & unrelated).float().mean() - 0.75**2) < 0.01


def test_small_whole_and_half_powers():
    x = torch.cat(
        [torch.randn(200) * 3, torch.tensor([0.0, -0.0, 1e-44, 3e38, -3e38, torch.inf, -torch.inf, torch.nan])]
    )
    exponents = (-12, -3, -2.5, -1.5, 1.5, 2.5, 4, 5, 16)
    results = check(lambda x: [x**exponent for exponent in exponents], x).run(x)
    for result, exponent in zip(results, exponents):
        assert_same([result], [x.double().pow(exponent).float()], exact=True)


def test_what_has_no_lowering_runs_in_pytorch():
    def mixed(x):
        values, order = (x.t() * 2).kthvalue(2, 1)
        return values + order, torch.view_as_real(torch.complex(x, x + 1) * 2)[..., 1] + 1

    library = ["aten.kthvalue.default", "aten.complex.default", "aten.mul.Tensor", "aten.view_as_real.default"]
    check(mixed, torch.randn(5, 7), library=library)


def test_a_number_that_overflows_is_left_to_pytorch():
    x = torch.ones(3, dtype=torch.uint8)
    check(lambda x: (x + 300, x.half() + 1e10), x, library=["aten.add.Tensor"])


def test_assertions_on_tensors_keep_their_messages():
    def program(x):
        aten._assert_async.msg(x.min() > 0, "not positive")
        aten._assert_async.msg((x < 9).all()[None], "too large")
        return x * 2

    compiled = check(program, torch.ones(5))
    for value, message in ((0.0, "not positive"), (9.0, "too large")):
        with pytest.raises(RuntimeError, match=message):
            compiled.run(torch.full((5,), value))
