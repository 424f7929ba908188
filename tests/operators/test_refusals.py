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


def test_out_of_another_dtype_is_cast_or_refused_as_the_operator_does():
    x, out = torch.ones(2, dtype=torch.float64), torch.empty(2)
    assert firesteel.compile(lambda x, out: torch.add(x, 1, out=out), fullgraph=True)(x, out).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="dtype"):
        firesteel.compile(lambda x, out: torch.neg(x, out=out))(x, out)


def test_a_view_of_an_inference_tensor_refuses_writes():
    with torch.inference_mode():
        x = torch.ones(2, 1)
    _, view = firesteel.compile(lambda x: (x + 1, x[1:]), fullgraph=True)(x)
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        view.add_(1)
