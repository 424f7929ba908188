"""Compiled code draws eager's values, bit for bit, and leaves the generator in eager's state."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.core.trees import leaves

BACKENDS = ["native", "aot_eager", "eager"]

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "permuted": lambda x: x.permute(2, 0, 3, 1),
    "with gaps": lambda x: x[:, :, 1:, ::2],
    "permuted with gaps": lambda x: x.transpose(0, 3)[::2],
    "one strided row": lambda x: x.flatten()[::7],
}


def outcome(function, make_inputs, calls=2):
    """Results, gradients and the generator's state after each call, from a fixed seed."""
    seen = []
    torch.manual_seed(5)
    for _ in range(calls):
        inputs = make_inputs()
        results = function(*inputs)
        results = leaves(results)
        seen += [*results, torch.get_rng_state()]
        if roots := [result.sum() for result in results if result.requires_grad]:
            sum(roots).backward()
            seen += [x.grad for x in inputs if x.requires_grad and x.is_leaf] + [torch.get_rng_state()]
    return seen


def check(function, make_inputs, exact=True, fullgraph=True, **options):
    compiled = firesteel.compile(function, fullgraph=fullgraph, **options)
    tolerances = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(outcome(compiled, make_inputs), outcome(function, make_inputs), **tolerances)
    assert firesteel.stats(compiled).compilations >= 1
    return compiled


def ones(*sizes, **options):
    return lambda: [torch.ones(sizes, **options)]


def draws_like(x):
    return (
        F.dropout(x, 0.3),
        F.dropout(x, 0.0),
        F.dropout(x, 1.0),
        F.dropout(x.clone(), 0.4, inplace=True),
        *torch.native_dropout(x, 0.2, True),
        torch.bernoulli(x, 0.3),
        torch.bernoulli(x / 4),
        torch.rand_like(x),
        torch.randn_like(x),
        torch.randint_like(x, 50),
        torch.normal(x, x),
        torch.poisson(x),
        F.rrelu(-x, training=True),
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_draws_in_the_layout_of_a_tensor(backend):
    def function(x):
        return [each for view in LAYOUTS.values() for each in draws_like(view(x))]

    check(function, ones(2, 3, 5, 6), backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_draws_in_place_on_views(backend):
    fills = [
        lambda x: x.bernoulli_(0.4),
        lambda x: x.bernoulli_(torch.full(x.shape, 0.3)),
        lambda x: x.normal_(1, 2),
        lambda x: x.uniform_(-1, 3),
        lambda x: x.random_(3, 90),
        lambda x: x.random_(3, None),
        lambda x: x.exponential_(),
        lambda x: x.log_normal_(),
        lambda x: x.cauchy_(),
        lambda x: x.geometric_(0.2),
        lambda x: F.rrelu(x.neg_(), training=True, inplace=True),
        lambda x: F.dropout(x, 0.5, inplace=True),
    ]

    def function(x):
        return [fill(view(x.clone())) for view in LAYOUTS.values() for fill in fills]

    check(function, ones(2, 3, 5, 6), backend=backend)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_dtypes(dtype):
    def function(x):
        return F.dropout(x, 0.3), torch.randn_like(x), torch.rand_like(x), x.detach().long().bernoulli_(0.6)

    check(function, ones(7, 11, dtype=dtype, requires_grad=True))


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_dropout_with_gradients(dynamic):
    def function(x):
        y = x.contiguous(memory_format=torch.channels_last)
        kinds = F.dropout, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout
        return [kind(each, 0.3, training=True) for kind in kinds for each in (x, y, x[:, :, ::2].mT)]

    check(function, ones(3, 4, 5, 6, requires_grad=True), exact=False, dynamic=dynamic)


@pytest.mark.parametrize("backend", BACKENDS)
def test_unused_draws_move_the_generator(backend):
    def function(x):
        F.dropout(x), torch.randn(3), torch.randperm(5), x.multinomial(2), torch.empty(20).normal_()
        F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5)
        return torch.rand(4) - torch.rand(4), F.dropout(x) - F.dropout(x)

    check(function, ones(4, 6, requires_grad=True), backend=backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_of_dynamic_size(dtype):
    def function(x):
        assert F.dropout(x, 0.0) is x and F.dropout(x, training=False) is x
        return F.dropout(x, 1.0), F.dropout(x, 0.3), F.dropout(x.t()[::2], 0.7), F.dropout(x[x > 0], 0.1)

    check(function, lambda: [torch.randn(7, 9, dtype=dtype)], dynamic=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True),
        lambda: nn.LSTM(8, 8, 3, dropout=0.4, batch_first=True),
        lambda: nn.GRU(8, 8, 2, dropout=0.4, bidirectional=True),
    ],
)
def test_dropout_inside_layers(make, dynamic):
    layer, x = make(), torch.randn(2, 3, 8)
    check(layer, lambda: [x.clone().requires_grad_()], exact=False, dynamic=dynamic)


def test_out_and_generator_arguments():
    generator = torch.Generator()

    def function(x):
        torch.randn(6, 4, out=x.t())
        y = x + torch.rand(4, 6, out=torch.empty(6, 4).t())
        generator.manual_seed(3)
        return y + torch.randn(4, 6, generator=generator), F.dropout(y).bernoulli_(0.5, generator=generator)

    check(function, ones(4, 6), fullgraph=False)


def test_seeding_inside_a_function():
    def function(x):
        before = F.dropout(x)
        with torch.random.fork_rng():
            torch.manual_seed(1)
            inside = F.dropout(x)
        return before, inside, torch.get_rng_state(), F.dropout(x)

    check(function, ones(40), fullgraph=False)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("preserve", [False, True])
def test_checkpointed_regions(reentrant, preserve):
    def function(x):
        y = checkpoint(
            lambda x: F.dropout(x * 2) * torch.rand_like(x), x, use_reentrant=reentrant, preserve_rng_state=preserve
        )
        return F.dropout(y)

    check(function, ones(50, requires_grad=True), exact=False, fullgraph=preserve)


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        torch.rand(3)
        return F.dropout(grad) + torch.randn(grad.shape)


@pytest.mark.parametrize("backend", BACKENDS)
def test_draws_in_backward(backend):
    def function(x):
        return Noisy.apply(F.dropout(Noisy.apply(x))), Noisy.apply(x * 4)

    check(function, ones(30, requires_grad=True), exact=False, backend=backend)


@pytest.mark.parametrize("dynamic", [False, True])
def test_higher_derivatives_reuse_what_the_backward_drew(dynamic):
    def function(x):
        y = Noisy.apply(F.dropout(x) ** 4)
        y.register_hook(lambda grad: torch.native_dropout(grad, 0.5, True)[0])
        return y.sin()

    def derivatives(function):
        def run(x):
            found = [function(x)]
            for _ in range(3):
                found += torch.autograd.grad(found[-1].sum(), x, create_graph=True)
            return [each.detach() for each in found]

        return outcome(run, ones(30, dtype=torch.float64, requires_grad=True))

    compiled = firesteel.compile(function, fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(derivatives(compiled), derivatives(function))


@pytest.mark.parametrize("backend", BACKENDS)
def test_draws_in_control_flow(backend):
    def step(i, x):
        torch.rand(2)
        return i + 1, F.dropout(x, 0.25)

    def function(x):
        y = torch.cond(x.sum() > 0, lambda x: F.dropout(x), lambda x: x + torch.rand_like(x), (x,))
        torch.cond(x.sum() < 0, lambda x: x * 2, lambda x: x + torch.rand_like(x), (x,))
        return torch.while_loop(lambda i, x: i < 3, step, (torch.tensor(0), y))[1]

    def unrolled(x):
        y = F.dropout(x)
        torch.rand_like(x)
        for i in range(3):
            y = step(i, y)[1]
        return y

    compiled = firesteel.compile(function, fullgraph=True, backend=backend)
    torch.testing.assert_close(outcome(compiled, ones(40)), outcome(unrolled, ones(40)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_graph_that_raises_draws_once(backend):
    def function(x, index):
        y = F.dropout(x) + torch.rand(8)
        try:
            return y.index_select(0, index) + torch.rand(1)
        except (IndexError, RuntimeError):
            return y

    indices = iter([1, 99] * 2)
    check(function, lambda: [torch.ones(8), torch.tensor([next(indices)])], backend=backend)


def test_fused_random_draws_inside_kernels():
    def function(x):
        return F.dropout(x, 0.25)

    compiled, x = firesteel.compile(function, options={"fused_random": True}), torch.ones(4000)
    first, again, eager = (outcome(each, lambda: [x], calls=1)[0] for each in (compiled, compiled, function))
    assert torch.equal(first, again) and not torch.equal(first, eager)
    assert 0.22 < (first == 0).float().mean() < 0.28


def test_a_module_pickled_without_the_option_draws_eagers_stream():
    from firesteel.api.options import Options

    options = Options.checked(False, None, "native", None, None)
    del vars(options)["fused_random"]
    assert pickle.loads(pickle.dumps(options)).fused_random is False
