"""The mean that comes with a variance is NaN or infinite where eager's is."""

import pytest
import torch

import firesteel


@pytest.mark.parametrize("dynamic", [False, True])
def test_mean_of_rows_with_an_infinity(dynamic):
    def fn(x):
        return torch.var_mean(x, -1), torch.std_mean(x, 0, keepdim=True), torch.var_mean(x)

    compiled = firesteel.compile(fn, fullgraph=True, dynamic=dynamic)
    for place in range(20):
        for infinity in (torch.inf, -torch.inf):
            x = torch.randn(4, 5)
            x.view(-1)[place] = infinity
            torch.testing.assert_close(compiled(x), fn(x), equal_nan=True)
    assert not firesteel.stats(compiled).library_ops
