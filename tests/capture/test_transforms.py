"""`torch.func` and forward-mode autodiff inside compiled code."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from capture.capture_support import agrees, compare
from torch import func, nn

import firesteel


def curve(x):
    return (x.sin() * x.flip(0)).cumsum(0)


def bowl(x):
    return (x.tanh() * x.roll(1)).sum()


class Cube(torch.autograd.Function):
    """Its rules are not the true ones, so that the tests can tell that they ran."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, gain=2.0):
        return x**3 * gain

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])
        ctx.gain = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].square() * ctx.gain, None

    @staticmethod
    def jvp(ctx, tangent, _):
        return tangent * ctx.saved_tensors[0] * 7


class OwnRule(Cube):
    generate_vmap_rule = False

    @staticmethod
    def vmap(info, in_dims, x, gain):
        return OwnRule.apply(x.movedim(in_dims[0], 0), gain) + info.batch_size, 0


def with_dual(x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x * 2, x.cos())
        dual[0].mul_(dual[1].clone())
        return forward_ad.unpack_dual(curve(dual)).tangent


def written_in_place(row):
    out = row.new_zeros(2, 4)
    out[0] = row
    out[1, 1:] += row[:3].exp()
    return out


def batched_gradients(x):
    y = x.exp()
    return func.vmap(lambda seed: torch.autograd.grad(y, x, seed, create_graph=True)[0])(torch.ones(2, *x.shape))


PROGRAMS = {
    "vmap of vmap": lambda x: torch.vmap(torch.vmap(torch.mul, (0, None)), (1, 1), -1)(x, x.cos()),
    "vmap in chunks": lambda x: func.vmap(curve, chunk_size=2)(x),
    "vmap of a tree": lambda x: func.vmap(lambda d: {"y": d["a"] * d["b"]}, ({"a": 0, "b": None},))(dict(a=x, b=x[0]))[
        "y"
    ],
    "vmap with an index": lambda x: func.vmap(lambda row: row[row.argmax()] + F.one_hot(row.argmin(), 4))(x),
    "vmap with writes": lambda x: func.vmap(func.jacfwd(written_in_place))(x),
    "different draws": lambda x: func.vmap(lambda row: F.dropout(row) + torch.randn(4), randomness="different")(x),
    "the same draws": lambda x: func.vmap(lambda row: row * torch.rand(4), randomness="same")(x),
    "grad of grad": lambda x: func.grad(lambda y: func.grad(bowl)(y).square().sum())(x),
    "grad of vmap": lambda x: func.grad(lambda y: func.vmap(bowl)(y).logsumexp(0))(x),
    "grad with no_grad": lambda x: func.grad(lambda y: (torch.no_grad()(curve)(y) * y * y).sum())(x),
    "an unused argument": lambda x: sum(func.grad(lambda a, b: bowl(a), (0, 1))(x, x)),
    "jvp of grad": lambda x: func.jvp(func.grad(bowl), (x,), (x.cos(),))[1],
    "jvp of jvp": lambda x: func.jvp(lambda y: func.jvp(curve, (y,), (y,))[1], (x.t(),), (x.t().contiguous(),))[1],
    "vmap of vjp": lambda x: func.vmap(func.vjp(curve, x[0])[1])(x)[0],
    "jacrev of jacfwd": lambda x: func.jacrev(func.jacfwd(curve), chunk_size=9)(x[0]),
    "hessian": lambda x: func.vmap(func.hessian(lambda y: F.layer_norm(y, (4,)).log_softmax(0)[0]))(x),
    "duals": with_dual,
    "a generated rule": lambda x: func.vmap(Cube.apply)(x),
    "a Function under hessian": lambda x: func.vmap(func.hessian(lambda y: Cube.apply(y, 3.0).sum()))(x),
    "a Function under jvp": lambda x: func.jvp(Cube.apply, (x,), (x.cos(),))[1],
    "a Function's own rule": lambda x: func.vmap(func.grad_and_value(lambda y: OwnRule.apply(y).sum()), 1)(x)[1],
    "autograd.grad under vmap": batched_gradients,
}


def trained(program, compile, *lengths):
    compiled, seen = compile(program), []
    for length in lengths:
        x = torch.randn(length, 4, requires_grad=True)
        out = compiled(x)
        seen += [out, out.stride(), torch.autograd.grad(out.square().sum(), x)]
    return seen


@pytest.mark.parametrize("name", PROGRAMS)
def test_transforms_nest_and_train(name):
    compare(lambda compile: trained(PROGRAMS[name], compile, 3), backend="eager", compilations=1)


@pytest.mark.parametrize("name", ["vmap of vmap", "grad of vmap", "jvp of grad", "a Function under hessian"])
def test_one_graph_serves_every_batch_size(name):
    program = PROGRAMS[name]
    compare(lambda compile: trained(program, compile, 3, 5, 7), backend="eager", dynamic=True, compilations=1)


@agrees(backend="native")
def test_per_sample_gradients_leave_the_module_as_it_was(compile):
    net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    before = list(net.parameters())

    def loss(weights, x, label):
        return F.cross_entropy(func.functional_call(net, weights, (x[None],)), label[None])

    step = compile(func.vmap(func.grad(loss), (None, 0, 0)))
    weights = {name: weight.detach() * 2 for name, weight in net.named_parameters()}
    seen = [step(weights, torch.randn(n, 4), torch.randint(3, (n,))) for n in (5, 5)]
    return seen, [a is b and a.grad is None for a, b in zip(before, net.parameters())]


def test_cond_chooses_for_each_sample():
    x = torch.randn(6, 4)
    chosen = func.vmap(lambda row: torch.cond(row.sum() > 0, torch.sin, torch.cos, (row,)))
    got = firesteel.compile(chosen, fullgraph=True, backend="eager")(x)
    torch.testing.assert_close(got, torch.where(x.sum(1, keepdim=True) > 0, x.sin(), x.cos()))


@agrees()
def test_a_missing_tangent_makes_no_nan_of_an_infinity(compile):
    def f(x, w):
        scaled, product = (func.jvp(g, (x,), (torch.ones_like(x),))[1] for g in (lambda y: y * w, lambda y: y @ w))
        return scaled, product

    return compile(f)(torch.tensor([[1.0, torch.inf], [2.0, 3.0]]), torch.randn(2, 2))


@agrees(breaks=["explicit-break"], backend="eager")
def test_a_break_inside_runs_the_transform_uncompiled_and_the_rest_compiled(compile):
    def inner(row):
        firesteel.graph_break()
        return bowl(row)

    compiled = compile(lambda x: func.vmap(func.hessian(inner))(x + 1) * 2)
    return [compiled(torch.randn(3, 4)) for _ in range(2)], torch._C._are_functorch_transforms_active()


@agrees(breaks=["escaping-object"], backend="eager")
def test_the_function_that_vjp_returns_may_leave(compile):
    value, pull = compile(lambda x: func.vjp(curve, x + 1))(torch.randn(4))
    return value, pull(torch.randn(4))


@pytest.mark.parametrize(
    "program",
    [
        func.vmap(lambda row: row * row.sum().item()),
        func.vmap(lambda row: row if row.sum() > 0 else -row),
        func.vmap(lambda row: row + torch.randn(4)),
        func.grad(lambda x: x.sum().backward()),
        func.grad(lambda x: torch.utils.checkpoint.checkpoint(bowl, x, use_reentrant=False)),
    ],
)
def test_errors_are_eagers_and_leave_no_transform_behind(program):
    with pytest.raises(RuntimeError) as eager:
        program(torch.ones(3, 4))
    with pytest.raises(RuntimeError) as compiled:
        firesteel.compile(lambda x: program(x + 1), backend="eager")(torch.ones(3, 4))
    assert str(compiled.value) == str(eager.value) and not torch._C._are_functorch_transforms_active()


@agrees(backend="eager")
def test_the_older_functions_of_autograd(compile):
    functional = torch.autograd.functional

    def derivatives(x, unused):
        return (
            torch.autograd.grad(curve(x), (x, unused), torch.eye(3), allow_unused=True, is_grads_batched=True),
            functional.jacobian(curve, x, vectorize=True),
            functional.hessian(bowl, x, vectorize=True, create_graph=True),
            functional.hvp(bowl, x, x),
        )

    return compile(derivatives)(torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True))
