import pytest
import torch
from loops.fusion_fuzz import check_seed
from loops.loop_support import check, kernels_of


def softmax(x, dim=-1):
    raised = (x - x.amax(dim, keepdim=True)).exp()
    return raised / raised.sum(dim, keepdim=True)


def layer_norm(x, weight):
    centred = x - x.mean(-1, keepdim=True)
    scale = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    return centred * scale * weight, scale


def layer_norm_backward(grad, x, weight):
    scaled = grad * weight
    dx = scaled - scaled.mean(-1, keepdim=True) - x * (scaled * x).mean(-1, keepdim=True)
    return dx, (grad * x).sum((0, 1)), grad.sum((0, 1))


def adam(p, g, m, v):
    new_m, new_v = m.lerp(g, 0.1), (v * 0.999).addcmul(g, g, value=0.001)
    new_p = p.addcdiv(new_m, new_v.sqrt() + 1e-8, value=-0.01)
    for old, new in ((p, new_p), (m, new_m), (v, new_v)):
        old.copy_(new)
    return ()


def count(kernel, op):
    return sum(instruction.op == op for instruction in kernel.instructions)


def test_softmax_is_one_kernel_with_one_exp():
    x = torch.randn(7, 3, 33)
    check(softmax, x, kernels=1)
    check(lambda x: softmax(x, 0), x, kernels=1)
    (kernel,) = kernels_of(softmax, x)
    assert kernel.outer == (21,) and count(kernel, "exp") == 1 and len(kernel.buffers) == 2


def test_a_norm_fuses_across_reshapes():
    def block(x, residual, weight):
        total = x.view(4, 6, 20) + residual
        out, scale = layer_norm(total, weight)
        return total, out.view(24, 20).bfloat16(), scale

    check(block, torch.randn(24, 20), torch.randn(4, 6, 20), torch.randn(20), kernels=1)


@pytest.mark.parametrize("rows, passes_over_memory", [(32, 1), (37, 2)])
def test_column_sums_join_a_row_kernel(rows, passes_over_memory):
    inputs = torch.randn(2, rows, 24), torch.randn(2, rows, 24), torch.randn(24)
    check(layer_norm_backward, *inputs)
    kernels = kernels_of(layer_norm_backward, *inputs)
    assert sum(len(kernel.buffers) > 2 for kernel in kernels) == passes_over_memory


def test_rows_that_fill_no_whole_chunk():
    def inputs(rows):
        return torch.randn(1, rows, 1024).double(), torch.randn(1, rows, 1024).double(), torch.randn(1024).double()

    check(layer_norm_backward, *inputs(257), also=[inputs(2), inputs(72), inputs(73)])
    check(layer_norm_backward, *inputs(257))
    assert [kernel.outer for kernel in kernels_of(layer_norm_backward, *inputs(257))[:2]] == [(7, 36), (5,)]


def test_a_cast_its_amax_and_a_column_sum_are_one_pass():
    def cast(x, scale):
        return (x * scale).clamp(-448, 448).to(torch.float8_e4m3fn), x.abs().max()

    x, scale = torch.randn(128, 160), torch.tensor(90.0)
    check(cast, x, scale, kernels=1)
    check(lambda x, scale: (*cast(x, scale), x.sum(0), x.amin(0)), x, scale, kernels=4)


def test_a_long_row_is_not_read_twice_by_one_kernel():
    x = torch.randn(40000)
    check(softmax, x)
    assert all(sum(block.inner for block in kernel.blocks) <= 1 for kernel in kernels_of(softmax, x))


def test_an_optimizer_step_is_one_kernel_in_place():
    inputs = [torch.rand(9, 11) for _ in range(4)]
    check(adam, *inputs, kernels=1)
    assert len(kernels_of(adam, *inputs)[0].buffers) == 4


@pytest.mark.parametrize(
    "new_values",
    [
        lambda a, b: (b.clone(), a.clone()),
        lambda a, b: (a.t() + 1, a * b),
        lambda a, b: (a - a[0], a[:, :1] * b),
        lambda a, b: (softmax(a), a / a.sum(1, keepdim=True) + b),
        lambda a, b: (a.flip(0), a @ b),
    ],
)
def test_nothing_reads_an_input_after_it_is_overwritten(new_values):
    def program(a, b):
        first, second = new_values(a, b)
        old = a * 2
        a.copy_(first)
        b.copy_(second)
        return old

    check(program, torch.randn(20, 20), torch.randn(20, 20))


def test_no_input_is_written_when_a_check_fails():
    def program(x, table, index):
        new, rows = x + 1, table[index]
        x.copy_(new)
        return rows

    x, table = torch.zeros(3), torch.randn(5)
    compiled = check(program, x, table, torch.tensor([1, 2, 3]))
    with pytest.raises(IndexError):
        compiled.run(x, table, torch.tensor([1, 9, 3]))
    assert not x.any()


def test_rotary_embedding_needs_no_division_or_mask():
    def rotary(x, cos, sin):
        heads = x.view(2, 5, 3, 16).transpose(1, 2)
        return heads * cos + torch.cat([-heads[..., 8:], heads[..., :8]], -1) * sin

    inputs = torch.randn(10, 48), torch.randn(5, 16), torch.randn(5, 16)
    check(rotary, *inputs, kernels=1)
    (kernel,) = kernels_of(rotary, *inputs)
    assert kernel.outer[-1] == 8 and not count(kernel, "div")


def test_a_costly_value_is_not_recomputed_under_a_broadcast():
    kernels = kernels_of(lambda x, v: x * (v + 1).sqrt().exp(), torch.randn(64, 8), torch.rand(8))
    assert [kernel.outer for kernel in kernels if count(kernel, "exp")] == [(8,)]


def test_a_long_chain():
    def chain(x):
        for step in range(400):
            x = x.t() * 0.5 + x if step % 100 == 0 else x * 0.999 + 0.01
        return x

    assert len(check(chain, torch.randn(6, 6)).kernels) < 12


def test_symbolic_sizes():
    def model(x, weight):
        out, _ = layer_norm(x.view(-1, x.shape[-1]), weight)
        grown = torch.cat([out.view(x.shape), x[:, -1:]], 1)
        return softmax(grown, 1).transpose(0, 1).reshape(-1) * x.shape[0], x.sum((0, 1)), x.shape[1] // 2

    def inputs(*sizes):
        return torch.randn(sizes), torch.randn(sizes[-1])

    check(model, *inputs(3, 5, 7), also=[inputs(2, 9, 33), inputs(6, 2, 4)])


def test_a_scatter_writes_straight_into_a_dead_product():
    def program(a, index, rows):
        return (a @ a).index_add(0, index, rows)

    check(program, torch.randn(96, 96) / 8, torch.tensor([5, 0, 5]), torch.randn(3, 96), kernels=2)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    check_seed(seed)


def test_work_on_each_row_shares_one_kernel():
    def program(x):
        return torch.cat([(row * 2).sin()[None] for row in x.unbind()])

    x = torch.randn(6, 10)
    check(program, x, kernels=6)
    assert len(set(kernels_of(program, x))) == 1


def test_an_input_is_not_overwritten_under_a_view_that_pytorch_made():
    def program(x):
        new = x + 1
        halves = x.view(torch.int16).flip(0)[:, ::2] + new.int()
        x.copy_(new)
        return halves

    check(program, torch.randn(8, 8), library=["aten.view.dtype"])
