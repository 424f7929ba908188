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


def test_topk_of_much_of_a_row_is_ours_only_without_its_indices():
    others = [(torch.randn(2, length),) for length in (10, 97, 161)]
    check(lambda x: x.topk(10)[0], torch.randn(3, 40), exact=True, also=others)
    check(lambda x: x.topk(10)[1], with_ties(3, 40), library=["aten.topk.default"])


def test_empty_rows_and_checked_accesses():
    def program(x):
        return x.sort()[0], x.topk(x.shape[1] // 70)[0]

    for shape in [(0, 5), (5, 0), (3, 1), (2, 95), (2, 777)]:
        x = torch.randn(shape)
        compare(NativeBackend(check_bounds=True)(trace(program, x)), program, [x], exact=True)
