"""A product with a small result and a great depth is shared out along the depth."""

import pytest
import torch
from passes.pass_helpers import operators, optimised

import firesteel


def weight_gradient(grad, inputs):
    return (grad * 2).t() @ inputs


def operands(depth, rows, columns, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-3, 4, (depth, width), generator=generator).to(dtype) for width in (rows, columns)]


@pytest.mark.parametrize(
    "case, is_split",
    [
        ((2100, 24, 9), True),
        ((2053, 24, 9), False),
        ((1024, 24, 9), False),
        ((2100, 130, 9), False),
        ((2100, 24, 9, torch.bfloat16), False),
    ],
)
def test_which_products_are_split(case, is_split):
    assert operators(optimised(weight_gradient, *operands(*case)))["bmm"] == is_split


@pytest.mark.parametrize("columns", [3, 9])
def test_values_and_strides_are_eagers(columns):
    given, compiled = operands(2100, 24, columns), firesteel.compile(weight_gradient, fullgraph=True)
    torch.testing.assert_close(compiled(*given), weight_gradient(*given), rtol=0, atol=0, check_stride=True)
    assert firesteel.stats(compiled).kernels == 2
