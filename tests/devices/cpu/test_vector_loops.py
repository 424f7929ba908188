"""Loops that are cut at edges, strided accesses and unrolled loops, each against eager on ragged and symbolic sizes."""

import pytest
import torch
import torch.nn.functional as F
from loops.loop_support import check, compare, kernels_of, trace

from firesteel.api.native import NativeBackend
from firesteel.devices.cpu import kernels, targets
from firesteel.devices.cpu.kernels import unrolling

AVX2 = targets.NAMED["avx2"]


def gathers(function, *inputs):
    return any("masked.gather" in str(kernels.kernel_module(each, AVX2)) for each in kernels_of(function, *inputs))


def plan_of(function, *inputs):
    return kernels.cheapest_form(kernels_of(function, *inputs)[-1], AVX2)


EDGES = {
    "roll": lambda x: x.roll(1, 0) + x.roll(-3, 1) * x.roll((2, 500), (0, -1)),
    "flat roll": lambda x: x.roll(7) + 1,
    "roll by a size": lambda x: x.roll(x.shape[0], 1) - x.roll(-x.shape[1] // 2, 1),
    "pad": lambda x: F.pad(x, (3, 2, 1, 0), value=0.5) * 2,
    "pad of a roll": lambda x: F.pad(x.roll(5, 1), (20, -2)) * 2,
    "flip of a roll": lambda x: x.roll(5, 1).flip(1) * 2,
    "shift": lambda x: torch.cat([x[:, :1] * 0, x[:, :-1]], 1) - x,
    "border": lambda x: torch.cat([x[:, -2:], x, x[:, :1]], 1) * 3,
    "reflection": lambda x: F.pad(x[None], (2, 3, 1, 1), mode="reflect") * 2,
    "replication": lambda x: F.pad(x[None], (2, 3, 4, 0), mode="replicate") * 2,
    "maximum of a roll": lambda x: (x.roll(9, 1) - x).amax(1),
    "scan of a roll": lambda x: (x * 9).long().roll(9, 1).cumsum(1),
    "diagonal": lambda x: torch.where(
        torch.arange(x.shape[1]) == 3 * torch.arange(x.shape[0])[:, None], 0, x.roll(1, 1)
    ),
}


@pytest.mark.parametrize("name", EDGES)
def test_edges(name):
    x = torch.randn(5, 203)
    check(EDGES[name], x, exact=True)
    check(EDGES[name], x, exact=True, also=[(torch.randn(7, 64),), (torch.randn(6, 37),)])


@pytest.mark.parametrize("name", ["roll", "pad", "shift", "border", "maximum of a roll"])
def test_the_interior_is_plain_vector_code(name):
    x = torch.randn(64, 1000)
    assert plan_of(EDGES[name], x)[1].slopes.edges and not gathers(EDGES[name], x)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64])
def test_edges_in_other_types(dtype):
    check(lambda x: F.pad(x.roll(3, 1), (1, 2)), (torch.randn(3, 301) + 1).relu().to(dtype), exact=True)


def test_edges_that_are_data_may_lie_anywhere():
    limits = torch.tensor([0, 1, 77, 999, 1000, -5, 2**63 - 1, -(2**63), 2**62, 2**63 - 500])[:, None]

    def masked(x, limits):
        at, x = torch.arange(1000), x.roll(1, 1)
        return torch.where((at < limits) ^ (at + limits < 0) ^ (limits - 3 * at <= 40) ^ (at != limits), x, 0)

    assert len(plan_of(masked, torch.randn(10, 1000), limits)[1].slopes.edges) == 5
    check(masked, torch.randn(10, 1000), limits, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int16, torch.uint8])
@pytest.mark.parametrize("width", [2, 3, 4, 7])
def test_neighbours_share_their_moves(dtype, width):
    def program(x):
        return x[:, 0] * x[:, -1] + x[:, width // 2], x.flip(0)[:, 1] + 1, x * x[:, :1]

    check(program, torch.randint(9, (1003, width)).to(dtype), exact=True)


@pytest.mark.parametrize("shape", [(301, 3, 3), (259, 4, 4), (256, 2, 5)])
def test_short_loops_are_unrolled_and_the_batch_is_vectorised(shape):
    def gram(x):
        return (x[:, :, None] * x[:, None]).sum(-1)

    x = torch.randn(shape)
    kernel, plan = plan_of(gram, x)
    assert (kernel.outer + kernel.inner)[plan.vector] == shape[0] and not gathers(gram, x)
    check(gram, x)


@pytest.mark.parametrize("width", [5, 10])
def test_short_rows_with_several_passes(width):
    def program(x):
        raised = (x - x.amax(1, keepdim=True)).exp()
        return raised / raised.sum(1, keepdim=True), x.argmin(1), (x > 1).any(1)

    x = torch.randn(1001, width)
    x[3, 2] = float("nan")
    assert not plan_of(program, x)[0].inner
    check(program, x)


def test_a_short_outer_loop_shares_the_passes_over_a_row():
    def blend(weights, colours):
        return (weights[..., None] * colours).sum(1)

    inputs = torch.randn(40, 131), torch.randn(40, 131, 3)
    assert plan_of(blend, *inputs)[0].outer == (40,)
    check(blend, *inputs)


def test_an_unrolled_kernel_still_checks_its_indices():
    x, index = torch.randn(2000, 3), torch.randint(2000, (2000,))
    (kernel,) = kernels_of(lambda x, index: x[index] * x, x, index)
    assert sum(each.op == "check" for each in unrolling.unrolled(kernel, [1]).instructions) == 1
    compiled = check(lambda x, index: x[index] * x, x, index, exact=True)
    index[1234] = 2000
    with pytest.raises(IndexError):
        compiled.run(x, index)


PERMUTED = {
    "rows": lambda a, b: (a * b.mT).sum(2),
    "everything": lambda a, b: (a * b.mT).amax(),
    "two dimensions": lambda a, b: (a * b.mT).sum((1, 2)),
    "rows and the batch": lambda a, b: (a * b.mT).sum((0, 2)),
    "several passes": lambda a, b: (b.mT.exp() / b.mT.exp().sum(2, keepdim=True)).contiguous(),
    "scan": lambda a, b: (a + b.mT).cumsum(2) + 1,
}


@pytest.mark.parametrize("name", PERMUTED)
def test_a_reduction_over_permuted_operands_goes_through_tiles(name):
    def inputs(batch, rows, columns):
        return torch.randn(batch, rows, columns).double(), torch.randn(batch, columns, rows).double()

    assert not gathers(PERMUTED[name], *inputs(2, 139, 75))
    check(PERMUTED[name], *inputs(2, 139, 75))
    check(PERMUTED[name], *inputs(2, 139, 75), also=[inputs(3, 5, 200), inputs(4, 64, 128)])


@pytest.mark.parametrize("width", [64, 83])
def test_rows_that_indices_pick_are_fetched_ahead_without_reading_past_the_indices(width):
    def propagate(x, source, target):
        return torch.zeros_like(x).index_add(0, target, x[source])

    inputs = torch.randint(9, (50, width)).float(), *torch.randint(50, (2, 1501))
    assert len(plan_of(propagate, *inputs)[1].looked_up) == 2
    compare(NativeBackend(check_bounds=True)(trace(propagate, *inputs)), propagate, inputs, exact=True)
