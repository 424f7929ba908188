import pytest
import torch
from loops.loop_support import check

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.bool, torch.bfloat16])
@pytest.mark.parametrize("dim", [0, -1])
def test_sums_and_products(dtype, dim):
    x = (torch.randn(37, 45) * 0.1 + 1).to(dtype)
    check(lambda x: (x.cumsum(dim), x.cumprod(dim)), x, kernels=1, exact=dtype == torch.float64)


def test_symbolic_and_degenerate_sizes():
    def program(x):
        return x.cumsum(0), x.cumsum(1, dtype=torch.float64), x.t().cumprod(0), torch.ones_like(x).cumsum(1)

    check(program, torch.randn(3, 20), also=[(torch.randn(19, 2),), (torch.randn(2, 64),)])
    for shape in [(1, 1), (0, 3), (5, 1)]:
        check(program, torch.randn(shape))
    check(lambda x: x.cumsum(0), torch.tensor(2.0))


def test_a_long_sum_is_carried_in_float64():
    check(lambda x: x.cumsum(0), torch.cat([torch.tensor([2.0**24]), torch.ones(70001)]), exact=True)


def test_products_overflow_only_where_eager_does():
    x = torch.full((4, 40), 1e30)
    x[0, 0], x[1, 5], x[2, 1::2], x[3, 20] = 0, 0, 1e-30, NAN
    check(lambda x: x.cumprod(1), x)


def test_a_scan_fuses_with_the_passes_around_it():
    def nucleus(x):
        p = x.exp() / x.exp().sum(1, keepdim=True)
        total = p.cumsum(1)
        return (total / total.amax(1, keepdim=True) - p).cumsum(1)

    check(nucleus, torch.randn(6, 50), kernels=1)


def test_a_scan_is_not_split_by_reshapes_around_it():
    def program(x):
        total = x.transpose(1, 2).reshape(3, 24).cumsum(1)
        return total.view(3, 4, 6).transpose(1, 2) + x, total.view(3, 2, 12).sum(2), total.flip(1).cumsum(1).flip(1)

    check(program, torch.randn(3, 6, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.float16])
@pytest.mark.parametrize("dim", [0, 1])
def test_running_extremes_with_ties(dtype, dim):
    x = torch.randint(-4, 5, (21, 43)).to(dtype)
    if dtype.is_floating_point:
        x[2, 7] = x[2, 30] = x[9, 7] = NAN
        x[0, 0], x[4, 0], x[5], x[5, 1::3] = -INF, INF, 0.0, -0.0
    check(lambda x: (*x.cummax(dim), *x.cummin(dim)), x, exact=True)
