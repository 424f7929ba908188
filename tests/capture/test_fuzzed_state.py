"""Small programs that the stateful fuzzer found to differ from eager."""

import pytest
import torch
from sweeps import custom_operators  # noqa: F401 (defines torch.ops.fuzz)

import firesteel


@pytest.mark.parametrize("leaf", [True, False])
def test_no_gradient_passes_a_view_taken_under_no_grad(leaf):
    def program(x):
        with torch.no_grad():
            rows = x[:2]
        return rows[0]

    for function in (program, firesteel.compile(program, fullgraph=True)):
        base = torch.ones(3, 2, requires_grad=True)
        x = base if leaf else base * 2
        result = function(x)
        assert result.data_ptr() == x.data_ptr()
        assert torch.autograd.grad(result.sum(), base, allow_unused=True) == (None,)


@pytest.mark.parametrize("view", [lambda x: x.chunk(2)[1], lambda x: x.narrow(0, 1, 2), lambda x: x.flatten()])
def test_composite_views_of_an_ordinary_tensor_in_inference_mode(view):
    x = torch.randn(4, 3)
    with torch.inference_mode():
        got, want = firesteel.compile(view, fullgraph=True)(x), view(x)
    assert torch.equal(got, want) and got.data_ptr() == want.data_ptr() and not got.is_inference()


def test_a_custom_operator_cannot_write_to_an_inference_tensor_outside_inference_mode():
    def program(x):
        torch.ops.fuzz.bump_(x)
        return x * 2

    for function in (program, firesteel.compile(program)):
        with torch.inference_mode():
            x = torch.ones(3)
            assert function(x).tolist() == [4, 4, 4]
        with pytest.raises(RuntimeError, match="inference tensor"):
            function(x)


def test_random_integers_of_a_symbolic_size():
    compiled = firesteel.compile(lambda x: torch.randint_like(x, 9), fullgraph=True, dynamic=True)
    x = torch.ones(40)
    torch.manual_seed(0)
    want = torch.randint_like(x, 9)
    torch.manual_seed(0)
    assert torch.equal(compiled(x), want)


def test_dropout_of_an_empty_tensor_is_that_tensor():
    x = torch.ones(0, 5)
    assert torch.dropout(x, 0.5, True) is x
    assert firesteel.compile(lambda x: torch.dropout(x, 0.5, True), fullgraph=True, dynamic=True)(x) is x
