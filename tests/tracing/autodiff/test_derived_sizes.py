"""A size that is computed from others may be 1, or may stop fitting its operator, from one call to the next."""

import pytest
import torch
import torch.nn.functional as F

import firesteel


def stated(z):
    width = (z[0] > 50).sum().item() // 2
    columns = torch.ones(len(z), width).cumsum(0) - 2
    torch._check(width == 1)
    return columns


DERIVED = {
    "chunk": lambda z: z.chunk(2, 1)[-1],
    "half": lambda z: z[:, : z.shape[1] // 2],
    "data": lambda z: z[:, : (z[0] > 50).sum().item() // 2],
    "stated": stated,
}
USES = {
    "add": lambda y, x: y + x,
    "expand": lambda y, x: y.expand_as(x) * x,
    "bias": lambda y, x: torch.addmm(y, x, x.t() @ x),
    "mask": lambda y, x: F.scaled_dot_product_attention(*[x.t()[None, None]] * 3, y[None, None, :1].detach()),
    "indices": lambda y, x: x.index_put(((x > 0).long(), (y > 0).long()), x.new_ones(()), accumulate=True),
    "values": lambda y, x: x.index_put(((x[:, 0] > 0).long(),), y, accumulate=True),
    "scatter": lambda y, x: x.scatter_add(0, (x > 0).long(), y),
    "gather": lambda y, x: y.detach().gather(0, (x > 0).long()) * x,
    "slice": lambda y, x: x.slice_scatter(y),
    "select": lambda y, x: x.select_scatter(y[0], 0, 1),
    "squeeze": lambda y, x: x * y.squeeze(1).dim(),
}


def observe(function, width):
    torch.manual_seed(width)
    z, x = torch.randn(7, width), torch.randn(7, 4, requires_grad=True)
    z[0] = 51
    try:
        result = function(z.requires_grad_(), x)
    except (IndexError, RuntimeError) as error:
        assert "firesteel" not in str(error)
        return None
    result.sum().backward()
    return result, z.grad, x.grad


@pytest.mark.filterwarnings("error:firesteel")
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("derived", DERIVED)
def test_a_size_that_broadcasts_fits_or_does_not(derived, use):
    def program(z, x):
        return USES[use](DERIVED[derived](z), x)

    compiled, results = firesteel.compile(program, dynamic=True), []
    for width in (3, 8, 6, 2):
        results.append(observe(program, width))
        torch.testing.assert_close(observe(compiled, width), results[-1], atol=1e-4, rtol=1e-4)
    stats = firesteel.stats(compiled)
    assert stats.compilations or not any(results)
    assert {each.id for each in stats.graph_breaks} <= {
        "data-dependent-branch" if use == "mask" else "",
        "operator-error",
    }


def test_squeezing_the_one_position_that_was_found():
    compiled = firesteel.compile(lambda x: x.nonzero().squeeze(), fullgraph=True)
    for x in map(torch.tensor, ([0, 3, 4], [0, 3, 0], [0, 0, 0])):
        torch.testing.assert_close(compiled(x), x.nonzero().squeeze())
    assert firesteel.stats(compiled).compilations == 1
