import pytest
import torch
from loops.loop_support import check, compare, trace

from firesteel.api.native import NativeBackend


def with_ties(*shape, dtype=torch.float32):
    x = (torch.randn(shape) * 30).round().to(dtype)
    if dtype.is_floating_point:
        for special in (float("nan"), -float("nan"), float("inf"), -float("inf"), -0.0, 1e-40):
            x[torch.rand(shape) < 0.003] = special
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8])
def test_sort_is_stable(dtype):
    def program(x):
        return *x.sort(stable=True), *x[:, 1:].sort(dim=0, descending=True, stable=True)

    others = [(with_ties(*shape, dtype=dtype),) for shape in [(96, 97), (2, 3), (3, 5001)]]
    check(program, with_ties(7, 203, dtype=dtype), exact=True, also=others)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_topk_breaks_ties_as_eager_does(dtype):
    def program(x):
        return *x.topk(50), *x.topk(7, largest=False), *x.t().topk(2, dim=0, sorted=False), *x.topk(1), *x.topk(0)

    x = with_ties(9, 3211, dtype=dtype)
    x[0], x[1] = 3, torch.arange(3211) // 40
    check(program, x, exact=True)


def test_an_unstable_sort_and_a_large_k_break_ties_as_eager_does():
    def program(x):
        k = x.shape[1] // 3
        return (
            *x.sort(),
            *x.sort(descending=True),
            *x.topk(k),
            *x.topk(k, sorted=False),
            *x.topk(2),
            *x.topk(x.shape[1]),
        )

    others = [(with_ties(5, length) // 8,) for length in (6, 16, 17, 127, 128, 4001)]
    check(program, with_ties(3, 40), exact=True, also=others)


def test_rows_that_defeat_the_median_of_three():
    """Musser's sequence exhausts the depth of a quicksort, and a heap takes over."""
    half = torch.arange(1, 1001)
    killer = torch.cat([torch.where(half % 2 == 1, half, 999 + half), 2 * half])
    pipe = torch.cat([half, half.flip(0)])
    x = torch.stack([killer, killer // 2, pipe, -pipe, pipe.roll(1)]).float()
    check(
        lambda x: (*x.sort(), *x.topk(1000, largest=False), *x.topk(1900, largest=False, sorted=False)), x, exact=True
    )


def test_empty_rows_and_checked_accesses():
    def program(x):
        return x.sort()[0], *x.sort(descending=True), *x.topk(x.shape[1] // 70), *x.topk(x.shape[1] // 2)

    for shape in [(0, 5), (5, 0), (3, 1), (2, 95), (2, 777)]:
        x = torch.randn(shape)
        compare(NativeBackend(check_bounds=True)(trace(program, x)), program, [x], exact=True)
