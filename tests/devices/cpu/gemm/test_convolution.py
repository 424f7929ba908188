import math

import pytest
import torch
from devices.cpu.gemm.gemm_support import check, match_here, node_for, run_node

from firesteel.devices.cpu.gemm import convolution

CONVOLUTION = torch.ops.aten.convolution.default


def arguments(image, filters, window, stride=(1, 1), padding=(0, 0), dilation=(1, 1), bias=True, groups=1):
    torch.manual_seed(0)
    weight = torch.randn(filters, image[1] // groups, *window)
    added = torch.randn(filters) if bias else None
    return [torch.randn(image), weight, added, list(stride), list(padding), list(dilation), False, [0, 0], groups]


@pytest.mark.parametrize("tiling", ["host", "avx512"])
def test_direct(tiling):
    for case in [
        arguments((2, 3, 23, 19), 20, (7, 7), (2, 2), (3, 3)),
        arguments((2, 3, 4, 2), 16, (7, 7), padding=(8, 9), bias=False),
        arguments((3, 70, 9, 8), 33, (1, 1)),
        arguments((3, 70, 9, 8), 33, (1, 1), (2, 3), (0, 1)),
        arguments((1, 5, 12, 13), 17, (3, 3), padding=(2, 1), dilation=(2, 3)),
        arguments((1, 421, 11, 10), 150, (3, 3), (2, 2), (1, 1)),
        arguments((0, 5, 6, 6), 16, (3, 3)),
    ]:
        check(CONVOLUTION, *case, tiling_name=tiling)


@pytest.fixture
def winograd_is_used(monkeypatch):
    suits, answers = convolution._suits_winograd, []

    def noting(*arguments):
        answers.append(suits(*arguments))
        return answers[-1]

    monkeypatch.setattr(convolution, "_suits_winograd", noting)
    yield
    assert answers and all(answers)


@pytest.mark.parametrize("tiling", ["host", "avx512", "neon"])
def test_winograd(tiling, winograd_is_used):
    for case in [
        arguments((2, 32, 30, 37), 80, (3, 3), padding=(1, 1)),
        arguments((4, 304, 7, 7), 48, (3, 3), padding=(1, 1), bias=False),
        arguments((1, 272, 28, 27), 32, (3, 3), padding=(0, 2)),
    ]:
        check(CONVOLUTION, *case, tiling_name=tiling)


def test_winograd_keeps_what_is_not_finite_in_its_place(winograd_is_used):
    case = arguments((1, 32, 20, 20), 32, (3, 3), padding=(1, 1))
    case[0][0, 3, 5, 6], case[0][0, 1, 15, 2] = math.inf, math.nan
    got = run_node(node_for(CONVOLUTION, *case))[0]
    expected = CONVOLUTION(*(item.double() if torch.is_tensor(item) else item for item in case))
    assert int(expected.isfinite().logical_not().sum()) == 2 * 9 * 32
    torch.testing.assert_close(got, expected.float(), rtol=0, atol=1e-3, equal_nan=True)


def test_groups_and_other_types_are_left_to_pytorch():
    assert match_here(node_for(CONVOLUTION, *arguments((1, 32, 5, 5), 32, (3, 3), groups=2))) is None
    doubles = [item.double() if torch.is_tensor(item) else item for item in arguments((1, 4, 5, 5), 32, (3, 3))]
    assert match_here(node_for(CONVOLUTION, *doubles)) is None
