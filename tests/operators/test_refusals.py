"""A call that eager's kernel refuses is refused, even if nothing uses its result."""

import pytest
import torch

import firesteel


@pytest.mark.parametrize("method", ["index_add", "index_add_", "index_copy", "index_copy_"])
def test_a_source_of_another_dtype(method):
    def fn(x, source):
        getattr(x * 2, method)(0, torch.zeros(1, dtype=torch.long), source)
        return x + 1

    compiled, x = firesteel.compile(fn), torch.ones(2, dtype=torch.float64)
    assert compiled(x, x[:1].clone()).tolist() == [2, 2] and not firesteel.stats(compiled).graph_breaks
    with pytest.raises(RuntimeError, match="same (scalar |d)type"):
        compiled(x, torch.ones(1))


def test_a_roll_of_float16_under_bfloat16_autocast():
    compiled = firesteel.compile(lambda x: torch.roll(input=x, shifts=1, dims=0))
    with torch.autocast("cpu"):
        assert compiled(torch.arange(3.0)).tolist() == [2, 0, 1] and not firesteel.stats(compiled).graph_breaks
        with pytest.raises(RuntimeError, match="autocast"):
            compiled(torch.ones(3, dtype=torch.float16))
