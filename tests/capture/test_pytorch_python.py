"""The Python side of PyTorch compiles whole."""

import functools
import math
import warnings

import pytest
import torch
import torch.utils._pytree as pytree
from capture.capture_support import agrees, compare
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils import checkpoint

import firesteel


def trained(f, model, *shape):
    seen = []
    for _ in range(2):
        out = pytree.tree_leaves(f(torch.randn(*shape)))[0]
        out.square().sum().backward()
        seen += [out, [p.grad.clone() for p in model.parameters()], [b.clone() for b in model.buffers()]]
    return seen


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(4, 3, num_layers=2, bidirectional=True),
        lambda: nn.GRU(4, 3, batch_first=True),
        lambda: nn.RNN(4, 3),
        lambda: nn.Sequential(nn.Flatten(0, 1), nn.LSTMCell(4, 3)),
        lambda: parametrizations.weight_norm(nn.Linear(4, 3)),
        lambda: parametrizations.spectral_norm(nn.Linear(4, 3)),
        lambda: nn.Sequential(nn.BatchNorm1d(2), nn.Linear(4, 3)),
    ],
)
def test_modules(build):
    def scenario(compile):
        model = build()
        return trained(compile(model), model, 3, 2, 4)

    compare(scenario)


@agrees()
def test_module_hooks_of_every_kind(compile):
    model, events = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), []
    model[0].register_forward_pre_hook(lambda m, args, kwargs: ((args[0] * 2,), kwargs), with_kwargs=True)
    model[0].register_forward_hook(lambda m, args, out: events.append("forward"), always_call=True)
    model[2].register_full_backward_pre_hook(lambda m, grads: (grads[0] * 3,))
    model[2].register_full_backward_hook(lambda m, into, out: events.append(into[0].sum() + out[0].sum()))
    model[1].register_full_backward_hook(lambda m, into, out: (into[0] * 0.5,))
    handle = nn.modules.module.register_module_forward_hook(lambda m, args, out: out + 1)
    try:
        return [trained(compile(model), model, 3, 4), events]
    finally:
        handle.remove()


@agrees()
def test_a_hook_on_an_intermediate_runs_in_backward(compile):
    events, gain = [], [2.0]

    def fn(x):
        y = x.sin()
        y.register_hook(lambda grad: events.append(grad) or grad * gain[0])
        return y.cos()

    f, seen = compile(fn), []
    for value in (3.0, 4.0):
        x = torch.randn(3, requires_grad=True)
        out = f(x)
        gain[0] = value
        seen.append(len(events))
        out.sum().backward()
        seen.append(x.grad)
    return [seen, events]


@agrees()
def test_backward_reads_and_writes_the_state_of_its_own_call(compile):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(x, owner):
            return x * 2

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.owner = inputs[1]

        @staticmethod
        def backward(ctx, grad):
            ctx.owner["calls"] += 1
            return grad * ctx.owner["gain"], None

    f = compile(lambda x, owner: Scale.apply(x, owner))
    owners = [{"calls": 0, "gain": torch.randn(3)} for _ in range(3)]
    inputs = [torch.randn(3, requires_grad=True) for _ in owners]
    outs = [f(x, owner) for x, owner in zip(inputs, owners)]
    owners[1]["gain"] = 5
    for out in reversed(outs):
        out.sum().backward()
    return [[x.grad for x in inputs], owners]


@agrees(breaks=["data-dependent-branch"])
def test_a_backward_that_branches_on_data_runs_for_real(compile):
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad if grad.sum() > 0 else -grad

    f, seen = compile(lambda x: Clip.apply(x.sin()) * 2), []
    for sign in (1, -1):
        x = torch.randn(3, requires_grad=True)
        (f(x).sum() * sign).backward()
        seen.append(x.grad)
    return seen


@agrees(compilations=1)
def test_a_function_that_is_defined_in_the_call(compile):
    def fn(x, gain):
        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.round()

            @staticmethod
            def backward(ctx, grad):
                return grad * gain

        return Scaled.apply(x)

    f, x = compile(fn), torch.randn(3, requires_grad=True)
    return [torch.autograd.grad(f(x, torch.randn(3)).sum(), x) for _ in range(3)]


@agrees()
def test_dirty_and_non_differentiable_outputs(compile):
    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x.add_(1)
            mask = (x > 0).float()
            ctx.mark_dirty(x)
            ctx.mark_non_differentiable(mask)
            return x, mask

        @staticmethod
        def backward(ctx, grad, _):
            return grad * 3

    x = torch.randn(4, requires_grad=True)
    out, mask = compile(lambda x: Shift.apply(x * 2))(x)
    out.sum().backward()
    return [out, mask, x.grad]


@agrees()
def test_writes_to_requires_grad_and_data(compile):
    frozen, moved = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))

    def fn(x):
        frozen.requires_grad = False
        moved.data = moved.data * 2
        moved.data.add_(1)
        x.requires_grad_()
        return x * frozen * moved

    f, x = compile(fn), torch.randn(3)
    f(x).sum().backward()
    return [f(x), x.grad, frozen.requires_grad, frozen.grad, moved.detach(), moved.grad]


@agrees()
def test_hooks_and_retained_gradients_that_outlive_the_graph(compile):
    def fn(x):
        x.register_hook(lambda grad: grad * 2)
        weight, hidden = nn.Parameter(x.detach() * 2), x.sin()
        hidden.retain_grad()
        return weight, hidden, (hidden * weight).sum()

    x = torch.randn(3, requires_grad=True)
    weight, hidden, loss = compile(fn)(x)
    loss.backward()
    return [type(weight) is nn.Parameter, weight.grad, hidden.grad, x.grad]


@agrees()
def test_tests_that_raise_become_runtime_asserts(compile):
    def fn(x):
        assert x.isfinite().all(), f"bad: {x}"
        if x.max().item() > 10:
            raise KeyError("large")
        return torch.distributions.Normal(0.0, x).log_prob(x)

    def outcome(value):
        try:
            return f(torch.tensor([value]))
        except (AssertionError, KeyError, ValueError) as error:
            return type(error).__name__

    f = compile(fn)
    return [outcome(value) for value in (1.0, float("nan"), 11.0, -1.0, 2.0)]


@agrees()
def test_lazy_modules_legacy_constructors_and_attention_kernels(compile):
    model = nn.LazyLinear(4)

    def fn(x):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            y = nn.functional.scaled_dot_product_attention(*[model(x)] * 3)
        return y + torch.FloatTensor([1, 2, 3, 4]) + torch.autograd.Variable(y), isinstance(y, torch.LongTensor)

    f = compile(fn)
    return [f(torch.randn(1, 2, 3)) for _ in range(2)]


@agrees()
def test_a_wrapper_that_corrects_its_aliasing(compile):
    from torch.testing._internal.two_tensor import TwoTensor

    pair = TwoTensor(torch.randn(3), torch.randn(3)).requires_grad_()
    out = compile(lambda pair: pair.sin().mul_(2).view(1, 3))(pair)
    out.sum().backward()
    return [out.a.detach(), out.b.detach(), pair.grad.b]


@agrees(breaks=["native-call", "unsupported-mode"])
def test_the_users_saved_tensor_hooks_see_what_eager_saves(compile):
    def fn(x):
        x = x * 2
        with torch.autograd.graph.saved_tensors_hooks(torch.round, lambda saved: saved):
            y = x.exp().sin()
        return y * 2

    x = torch.randn(3, requires_grad=True)
    return torch.autograd.grad(compile(fn)(x).sum(), x)


class Counted(torch.Tensor):
    calls = []

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.sin:
            cls.calls.append("sin")
            func = torch.cos
        return super().__torch_function__(func, types, args, kwargs)


@agrees()
def test_a_subclass_with_torch_function(compile):
    Counted.calls.clear()
    f = compile(lambda x, y: (torch.sin(x) + y, torch.sin(y), nn.functional.relu(x).shape))
    return [[f(torch.randn(3).as_subclass(Counted), torch.randn(3)) for _ in range(2)], list(Counted.calls)]


@agrees()
def test_a_function_mode(compile):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return result * 2 if func is torch.exp else result

    def inside(x):
        with Doubling():
            x = torch.exp(x)
        return torch.exp(x)

    x, outside = torch.randn(3), compile(lambda x: torch.exp(x) + 1)
    with Doubling():
        seen = [outside(x)]
    return [*seen, outside(x), compile(inside)(x)]


@agrees()
def test_attributes_of_tensors(compile):
    def fn(x):
        y = x * x.gain
        y.label = x.label = "seen"
        return y

    x = torch.ones(2)
    x.gain = 3
    y = compile(fn)(x)
    return [y, y.label, x.label]


@agrees()
def test_autocast_and_grad_modes_inside(compile):
    layer = nn.Linear(4, 4)

    def fn(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            low = layer(x)
            with torch.autocast("cpu", enabled=False), torch.no_grad():
                high = layer(x)
        with torch.inference_mode():
            frozen = layer(x)
        torch.set_grad_enabled(False)
        return low, high, frozen

    try:
        return [compile(fn)(torch.randn(2, 4)), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")]
    finally:
        torch.set_grad_enabled(True)


def _save_products(ctx, op, *args, **kwargs):
    policy = checkpoint.CheckpointPolicy
    return policy.MUST_SAVE if op is torch.ops.aten.addmm.default else policy.PREFER_RECOMPUTE


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": False},
        {"use_reentrant": True},
        {
            "use_reentrant": False,
            "context_fn": functools.partial(checkpoint.create_selective_checkpoint_contexts, _save_products),
        },
    ],
)
def test_checkpointing(options):
    def scenario(compile):
        model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 2)))
        return trained(compile(lambda x: checkpoint.checkpoint(model[1], model[0](x), **options)), model, 3, 4)

    compare(scenario, backend="aot_eager")


@torch.library.custom_op("firesteel_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() * 3)


triple.register_fake(torch.empty_like)
triple.register_autograd(lambda ctx, grad: grad * 3)


@agrees()
def test_library_operators(compile):
    x = torch.randn(3, requires_grad=True)
    out = compile(lambda x: torch.ops.aten.sin.default(triple(x)) + torch.ops.firesteel_tests.triple(x))(x)
    out.sum().backward()
    return [out, x.grad]


@pytest.mark.parametrize("mode", ["pointwise", "generic"])
def test_an_associative_scan(mode):
    from torch._higher_order_ops.associative_scan import associative_scan

    x = torch.randn(3, 7)
    f = firesteel.compile(lambda x: associative_scan(torch.add, x, 1, True, mode), fullgraph=True, backend="eager")
    torch.testing.assert_close(f(x), x.flip(1).cumsum(1).flip(1))


class Pair:
    def __init__(self, left, right):
        self.left, self.right = left, right


pytree.register_pytree_node(Pair, lambda p: ([p.left, p.right], None), lambda items, _: Pair(*items))


@agrees()
def test_pytrees(compile):
    def fn(tree):
        mapped = pytree.tree_map(torch.neg, tree)
        return mapped, pytree.tree_structure(mapped) == pytree.tree_structure(tree)

    mapped, same = compile(fn)({"a": Pair(torch.ones(1), [torch.ones(2)]), "b": (torch.ones(3),)})
    return [type(mapped["a"]) is Pair, pytree.tree_leaves(mapped), same]


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.AdamW(p, lr=0.01),
        lambda p: torch.optim.Adam(p, lr=0.01, amsgrad=True, foreach=True),
        lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, nesterov=True),
        lambda p: torch.optim.RMSprop(p, lr=0.01),
    ],
)
def test_a_whole_step_under_a_schedule(make):
    def scenario(compile):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
        model[0].weight.register_hook(lambda grad: grad * 2)
        optimizer = make(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def step(x):
            for part in x:
                model(part).square().mean().backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            return norm

        f, seen = compile(step), []
        for _ in range(5):
            seen.append(f(torch.randn(2, 3, 4)))
            schedule.step()
        return [seen, [p.detach() for p in model.parameters()]]

    compare(scenario, options={"recompile_limit": 3})


@agrees()
def test_a_warning_names_the_users_line(compile):
    def fn(x):
        warnings.warn("careful", stacklevel=1)
        return x + 1

    f = compile(fn)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen = [f(torch.ones(1)), f(torch.ones(1))]
    return [seen, [(str(w.message), w.filename, w.lineno) for w in caught]]


@agrees()
def test_a_cached_log_call_is_made_once(compile):
    records = []

    class Sink:
        write = staticmethod(records.append)

    sink = Sink()
    once = functools.lru_cache(lambda text: print(text, file=sink, end=""))
    f = compile(lambda x: once("hello") or x + 1)
    return [f(torch.ones(1)), f(torch.ones(1)), records]


@agrees()
def test_a_tensor_leaves_an_operator_to_a_plain_object_on_its_right(compile):
    class Gain:
        def __radd__(self, tensor):
            return tensor * 3

        __rmatmul__ = __rpow__ = __rfloordiv__ = __rand__ = __gt__ = __radd__

    def fn(x, gain):
        total = x
        total += gain
        try:
            x - gain
        except TypeError:
            return total, x @ gain, x**gain, x // gain, x & Gain(), x < gain, x == gain

    return compile(fn)(torch.randn(3), Gain())


@agrees()
def test_math_prod_multiplies_the_rows_of_a_tensor(compile):
    return compile(lambda x: (math.prod(x), math.prod(x[0, :1])))(torch.randn(3, 2))


@agrees()
def test_a_cached_property_in_backward(compile):
    class Settings:
        @functools.cached_property
        def gain(self):
            return 3

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * settings.gain * Settings().gain

    settings, x, f = Settings(), torch.ones(2, requires_grad=True), compile(lambda x: Scaled.apply(x).sum())
    return [torch.autograd.grad(f(x), x) for _ in range(2)], vars(settings)


def test_a_break_in_an_operators_backward_names_its_line():
    @torch.library.custom_op("firesteel_tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def backward(ctx, gradient):
        return gradient * 2 if gradient.sum() > 0 else gradient

    doubled.register_fake(torch.empty_like)
    doubled.register_autograd(backward)
    with pytest.raises(firesteel.GraphBreakError, match=f"{__file__}:{backward.__code__.co_firstlineno + 1}: in back"):
        firesteel.compile(lambda x: doubled(x), fullgraph=True)(torch.ones(2, requires_grad=True))
