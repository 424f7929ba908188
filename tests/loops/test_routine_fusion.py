"""Pointwise work as the loads and stores of GEMMs."""

import pytest
import torch
import torch.nn.functional as F
from loops.loop_support import check, compare, kernels_of, trace

from firesteel.api.native import NativeBackend
from firesteel.core.ir import Routine


def tensors(*shapes):
    return [torch.randn(shape) / 4 for shape in shapes]


def activation_and_residual(x, weight, bias, residual):
    return torch.tanh(F.linear(x, weight, bias)) + residual


@pytest.mark.parametrize("rows", [1, 3, 23, 101])
def test_a_store_has_the_activation_and_the_residual(rows):
    check(activation_and_residual, *tensors((rows, 37), (83, 37), (83,), (rows, 83)), kernels=1)


def test_a_store_with_symbolic_sizes():
    cases = [
        tensors((b, m, k), (n, k), (n,), (b, m, n)) for b, m, n, k in [(3, 7, 40, 9), (2, 2, 3, 5), (2, 70, 131, 1300)]
    ]
    check(activation_and_residual, *cases[0], kernels=1, also=cases[1:])


def test_a_store_broadcasts_over_a_batch_and_changes_the_type():
    def scores(a, b, scale, mask):
        return torch.where(mask, torch.bmm(a, b) * scale, -1.0).double()

    check(scores, *tensors((3, 9, 5), (3, 5, 21), (3, 1, 1)), torch.rand(9, 21) > 0.5, kernels=1)


def test_a_result_that_others_read_is_kept():
    def gated(x, gate, up):
        hidden = x @ gate
        return torch.sigmoid(hidden) * (x @ up), hidden, (x @ gate.flip(0)).relu().sum(0)

    check(gated, *tensors((70, 8), (8, 130), (8, 130)))


def test_a_gemm_waits_for_what_its_store_reads():
    def late(x, weight, other):
        product = x @ weight
        return product * other.sum(1, keepdim=True)

    check(late, *tensors((20, 8), (8, 32), (20, 7)), kernels=2)


def test_a_gemm_reads_an_input_before_it_is_overwritten():
    def update(x, weight):
        product = x @ weight
        doubled = x * 2
        result = product + doubled
        x.copy_(doubled)
        return result

    check(update, *tensors((20, 32), (32, 32)))


def test_a_transposing_reader_is_no_store():
    check(lambda x, weight: (x @ weight).t().contiguous(), *tensors((20, 8), (8, 32)), kernels=2)


def dequantised(x, codes, scales):
    weight = codes.view(codes.shape[0], -1, 32) * scales[..., None]
    return x @ weight.view(codes.shape).t()


@pytest.mark.parametrize("rows", [2, 30, 70])
def test_a_load_dequantises_groups_of_weights(rows):
    codes = torch.randint(-8, 8, (133, 160), dtype=torch.int8)
    check(dequantised, *tensors((rows, 160)), codes, *tensors((133, 5)), kernels=1)


def test_loads_of_both_operands_with_symbolic_sizes():
    def product(a, b, scale):
        return (a * scale).transpose(1, 2) @ (b + 1)

    cases = [tensors((b, k, m), (b, k, n), (k, 1)) for b, m, n, k in [(2, 99, 101, 97), (3, 2, 5, 7)]]
    check(product, *cases[0], kernels=1, also=cases[1:])


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.bfloat16, torch.float8_e4m3fn])
def test_an_exact_cast_needs_no_load(dtype):
    def widened(x, weight):
        return x @ weight.float().t()

    inputs = *tensors((7, 33)), (torch.rand(19, 33) * 100).to(dtype)
    (routine,) = kernels_of(widened, *inputs)
    assert isinstance(routine, Routine) and not routine.loads
    check(widened, *inputs)


def test_a_rounding_cast_is_a_load():
    def narrowed(x, weight):
        return x.bfloat16() @ weight.bfloat16().t()

    check(narrowed, *[(each * 8).round() + 0.001 for each in tensors((130, 131), (129, 131))], kernels=1)


def test_loads_and_stores_stay_in_bounds():
    def both(x, codes, scales):
        return dequantised(x, codes, scales).relu()

    inputs = *tensors((21, 160)), torch.randint(-8, 8, (133, 160), dtype=torch.int8), *tensors((133, 5))
    compiled = NativeBackend(check_bounds=True)(trace(both, *inputs))
    assert len(compiled.kernels) == 1
    compare(compiled, both, inputs)


def test_heads_are_not_copied_around_attention():
    def attend(x, weight):
        heads = [(x @ own).view(1, 20, 2, 16).transpose(1, 2).contiguous() for own in weight]
        return F.scaled_dot_product_attention(*heads).transpose(1, 2).contiguous().view(20, 32) @ weight[0]

    check(attend, *tensors((20, 32), (3, 32, 32)), kernels=5)
