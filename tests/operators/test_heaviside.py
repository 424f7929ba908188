import math

import pytest
import torch
from loops.loop_support import check

from firesteel.operators import lookup


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_heaviside_becomes_a_loop(dtype):
    special = [math.nan, math.inf, -math.inf] if dtype.is_floating_point else []
    x = torch.tensor([0.0, -0.0, 2.0, -3.0, *special]).to(dtype)
    assert lookup(torch.ops.aten.heaviside.default).fuses_pointwise
    check(torch.heaviside, x[:, None], x, exact=True)
