"""The routines alone, on each tiling, with NaNs around every tensor."""

import math

import pytest
import torch
from devices.cpu.gemm.gemm_support import check, match_here, node_for, run_node
from devices.cpu.gemm.gemm_support import tiling as named_tiling

from firesteel.devices.cpu.gemm.convolution import planning

FORWARD, BACKWARD = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default


def arguments(image, filters, window, stride=1, padding=0, dilation=1, groups=1, extra=None, bias=True):
    """With `extra`, an output padding, the convolution is transposed."""
    torch.manual_seed(0)
    sizes = (filters, image[1] // groups) if extra is None else (image[1], filters // groups)
    lists = [
        [each] * len(window) if isinstance(each, int) else [*each] for each in (stride, padding, dilation, extra or 0)
    ]
    tensors = torch.randn(image), torch.randn(*sizes, *window), torch.randn(filters) if bias else None
    return [*tensors, *lists[:3], extra is not None, lists[3], groups]


def gradient_arguments(case, which):
    return [torch.randn_like(FORWARD(*case)), *case[:2], None, *case[3:], [n == which for n in range(3)]]


def check_with_gradients(case, **options):
    check(FORWARD, *case, **options)
    for which in (0, 1):
        check(BACKWARD, *gradient_arguments(case, which), **options)


DIRECT = {
    "pointwise": lambda: arguments((3, 70, 9, 8), 33, (1, 1)),
    "pointwise with strides": lambda: arguments((3, 70, 9, 8), 33, (1, 1), (2, 3), (0, 1)),
    "few channels": lambda: arguments((2, 3, 23, 19), 20, (7, 7), 2, 3),
    "patches": lambda: arguments((2, 3, 23, 19), 20, (4, 4), 4),
    "mostly padding": lambda: arguments((2, 3, 4, 2), 16, (7, 7), 1, (8, 9), bias=False),
    "dilated": lambda: arguments((1, 5, 12, 13), 17, (3, 3), 1, (2, 1), (2, 3)),
    "many blocks": lambda: arguments((1, 221, 11, 10), 150, (3, 3), 2, 1),
    "groups in one dimension": lambda: arguments((2, 24, 50), 36, (5,), 3, 2, groups=3),
    "three dimensions": lambda: arguments((2, 6, 5, 6, 7), 9, (2, 3, 3), (1, 2, 1), 1),
    "transposed": lambda: arguments((2, 20, 5, 6), 18, (4, 3), (2, 3), 1, (1, 2), groups=2, extra=1),
    "no images": lambda: arguments((0, 5, 6, 6), 16, (3, 3)),
}


@pytest.mark.parametrize("name", DIRECT)
def test_direct(name):
    check_with_gradients(DIRECT[name]())
    check_with_gradients(DIRECT[name](), symbolic=True)


@pytest.mark.parametrize("name", ["pointwise", "few channels", "dilated", "groups in one dimension", "transposed"])
def test_direct_with_wide_vectors(name):
    check_with_gradients(DIRECT[name](), tiling_name="avx512")


def test_direct_with_wide_vectors_and_more_filters_than_a_panel():
    check_with_gradients(arguments((2, 20, 9, 7), 84, (3, 2), 2, 1), tiling_name="avx512")


@pytest.mark.parametrize(
    "options",
    [
        ((2, 20, 5, 130), 20, (3, 3), 1, 1, 1, 20),
        ((2, 300, 13, 11), 300, (3, 3), 2, 1, 1, 300),
        ((2, 3, 40), 3, (31,), 1, 15, 2, 3),
        ((1, 9, 3, 4, 5), 9, (2, 3, 3), (2, 1, 2), 1, 1, 9, 0),
    ],
)
def test_depthwise(options):
    check_with_gradients(arguments(*options), symbolic=True)


def winograd_case(*options, tiling="host", **more):
    case = arguments(*options, **more)
    shape = planning.LayerShape(*match_here(node_for(FORWARD, *case)).options)
    assert planning.suits_winograd(shape, named_tiling(tiling))
    return case


@pytest.mark.parametrize("tiling", ["host", "avx512", "neon"])
def test_winograd(tiling):
    for case in [
        winograd_case((2, 32, 30, 37), 80, (3, 3), 1, 1, tiling=tiling),
        winograd_case((4, 304, 7, 7), 48, (3, 3), 1, 1, bias=False, tiling=tiling),
        winograd_case((1, 272, 36, 31), 96, (3, 3), 1, (0, 2), tiling=tiling),
    ]:
        check_with_gradients(case, tiling_name=tiling)


def test_winograd_with_ragged_channels_and_in_three_dimensions():
    check_with_gradients(winograd_case((2, 101, 11, 14), 21, (3, 3), 1, 1), symbolic=True)
    check_with_gradients(winograd_case((2, 19, 5, 8, 11), 35, (3, 3, 3), 1, 1))
    check_with_gradients(winograd_case((1, 48, 7, 8, 8), 16, (2, 3, 3), (2, 1, 1), 1, (2, 1, 1)))


def test_winograd_keeps_what_is_not_finite_in_its_place():
    case = winograd_case((1, 32, 20, 20), 32, (3, 3), 1, 1)
    case[0][0, 3, 5, 6], case[0][0, 1, 19, 19] = math.inf, math.nan
    for operator, given, count in (
        (FORWARD, case, (9 + 4) * 32),
        (BACKWARD, gradient_arguments(case, 1), (9 + 4) * 32),
    ):
        expected = operator(*(item.double() if torch.is_tensor(item) else item for item in given))
        expected = expected if operator is FORWARD else expected[1]
        assert int(expected.isfinite().logical_not().sum()) == count
        got = run_node(node_for(operator, *given))[0]
        torch.testing.assert_close(got, expected.float(), rtol=0, atol=1e-3, equal_nan=True)


def test_tiny_groups_and_other_types_are_left_to_pytorch():
    assert match_here(node_for(FORWARD, *arguments((1, 8, 5, 5), 8, (3, 3), groups=4))) is None
    doubles = [item.double() if torch.is_tensor(item) else item for item in arguments((1, 4, 5, 5), 32, (3, 3))]
    assert match_here(node_for(FORWARD, *doubles)) is None
