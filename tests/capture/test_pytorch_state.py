"""Every bit of a tensor and every global setting is guarded, breaks the graph, or does not matter."""

import contextlib
import re
import types

import pytest
import torch
import torch.nn.functional as F
from torch import _C

import firesteel
from firesteel.core.emitter import define
from firesteel.core.expressions import Binding, Operation, call
from firesteel.core.guards import Guard, GuardedFunction
from firesteel.devices.cpu import checks
from firesteel.runtime.machine_code import builtin
from firesteel.torch_private import global_state, tensor_state
from firesteel.torch_private.tensor_state import FACTS

# Functions of torch._C that are named like the getter of a setting, and are none.
NO_SETTINGS = re.compile(
    r"_get_(model|mobile|module|upgrader|operat|caught_jit|max_operator|custom_class|DTensor).*|_is_.*_available|"
    r"_get_(accelerator|all_dtypes|blas_default_backend|constant_bool_symnode|cpp_backtrace|cpu_capability|schema)|"
    r"_get_(cudnn_batch_norm_reserve_space_size|file_format|nested_int|obj_in_tls|privateuse1_backend_name)|"
    r"_get_(tensor_metadata|thread_name|value_trace)|"
    r"_is_(alias_of|cached_tensor|cow_tensor|key_in_tls|opaque_type_registered|xnnpack_enabled)"
)


def test_every_attribute_and_question_of_a_tensor_is_classified():
    members = vars(_C.TensorBase).items()
    names = {name for name, member in members if type(member) is types.GetSetDescriptorType}
    names |= {name for name, _ in members if re.match(r"_?(is|has)_", name)}
    assert names - FACTS.keys() - {"_is_all_true", "_is_any_true"} == set()


def test_every_global_setting_is_classified():
    tables = global_state.GUARDED, global_state.READ_WHEN_RUN, global_state.WITHOUT_EFFECT
    getters = {name for name in dir(_C) if re.match(r"_?(get|is)_", name) and not NO_SETTINGS.fullmatch(name)}
    assert {name for name in getters if sum(name in table for table in tables) != 1} == set()


def test_only_the_keys_of_dense_tensors_count_as_plain():
    special = re.compile("Sparse|Quantized|Nested|Mkldnn|FuncTorch|Functionalize|ZeroTensor|Batched|Lazy|XLA")
    keys = [name for name in _C.DispatchKey.__members__ if special.search(name)]
    assert len(keys) > 20 and tensor_state.PLAIN_KEYS.isdisjoint(keys)
    assert tensor_state.unusual_keys(torch.ones(2, dtype=torch.complex64).conj()) == set()


def test_an_unclassified_read_breaks_the_graph(monkeypatch):
    for name, fn in [("is_signed", lambda x: x + x.is_signed()), ("itemsize", lambda x: x + x.itemsize)]:
        firesteel.compile(fn, fullgraph=True)(torch.ones(2))
        monkeypatch.delitem(FACTS, name)
        with pytest.raises(firesteel.GraphBreakError, match=name):
            firesteel.compile(lambda x, fn=fn: fn(x), fullgraph=True)(torch.ones(2))


def variants():
    """Tensors of one size and dtype that differ in everything else."""
    with torch.inference_mode():
        frozen = torch.ones(4)
    hooked, retaining, wide = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True) * 1, torch.ones(4)
    hooked.register_hook(lambda grad: grad)
    retaining.retain_grad()
    wide.requires_grad_().grad_dtype = torch.float64
    leaf = torch.ones(2, 4, requires_grad=True)
    views = torch.ones(8)[:4], torch.ones(8)[4:], *leaf.unbind(), torch.ones(4)._neg_view()
    ordinary = torch.ones(4), torch.ones(4, requires_grad=True), leaf.sum(0)
    return [*ordinary, frozen, hooked, retaining, wide, *views, torch._efficientzerotensor(4), torch.ones(4)]


READS = {
    "keys": lambda x: (x.is_inference(), torch.is_inference(x), x[1:].is_inference(), x.is_neg(), x.is_pinned()),
    "zero": lambda x: (x._is_zerotensor(), x._python_dispatch),
    "view": lambda x: (x._is_view(), x._base is None, x[1:]._is_view(), x[1:]._base is x, x.storage_offset()),
    "autograd": lambda x: (x.is_leaf, x.retains_grad, x.output_nr, x._grad_fn is None, x.is_leaf and x.grad_dtype),
}


@pytest.mark.filterwarnings("ignore:.*recompil")
@pytest.mark.parametrize("name", READS)
def test_a_read_answers_for_the_tensor_of_this_call(name):
    def fn(x):
        return READS[name](x), x + 1

    tensors = variants()
    for some in (tensors[:7], tensors[:1] + tensors[7:]):
        f = firesteel.compile(lambda x: fn(x), backend="eager")
        for x in some:
            (answers, y), (expected, z) = f(x), fn(x)
            assert answers == expected and torch.equal(y, z)
        assert firesteel.stats(f).compilations >= 2


def test_autograd_state_that_the_graph_has_changed():
    def fn(x, w):
        x.add_(w)
        y = x * 2
        history = x.grad_fn is not None
        y.retain_grad()
        return history, y.retains_grad

    f = firesteel.compile(fn)
    assert f(torch.ones(2), torch.ones(2, requires_grad=True)) == (True, True)
    assert firesteel.stats(f).compilations >= 1


def test_grad_dtype_of_a_leaf():
    f = firesteel.compile(lambda w: torch.autograd.grad((w * w).sum(), w)[0], fullgraph=True)
    for dtype in (torch.float32, torch.float64):
        w = torch.ones(3, requires_grad=True)
        w.grad_dtype = dtype
        torch.testing.assert_close(f(w), torch.full((3,), 2, dtype=dtype))


def shrunk(size, offset, elements):
    tensor = torch.ones(64).as_strided(size, (8, 1), offset)
    tensor.untyped_storage().resize_(4 * elements)
    return tensor


def test_native_and_python_guards_agree_on_keys_and_storage():
    usual, given = shrunk((2, 4), 0, 64), Binding("x")
    tests = [
        call(tensor_state.key_bits, given).equals(tensor_state.key_bits(usual)),
        Operation("and", given.attribute("shape").equals((2, 4)), given.method("stride").equals((8, 1))),
        call(tensor_state.has_memory, given),
    ]
    function = GuardedFunction(["x"], [*map(Guard, tests)], len(tests), [], ["return True"], {})
    python = define(function.python())
    native = checks.accelerate(python, function, builtin)
    with torch.inference_mode():
        frozen = shrunk((2, 4), 0, 64)
    good = [shrunk((2, 4), 0, 12), shrunk((2, 4), 3, 15)]
    bad = [shrunk((2, 4), 0, 11), shrunk((2, 4), 3, 14), shrunk((2, 4), 0, 0), frozen, usual._neg_view()]
    for run in (python, native):
        assert [run(x) is True for each in good + bad for x in (usual, each)] == [True] * 4 + [True, False] * 5


def test_no_kernel_reads_a_tensor_without_memory():
    f = firesteel.compile(lambda x: x * 2 + 1, fullgraph=True)
    f(torch.ones(64))
    freed = torch.ones(64)
    freed.untyped_storage().resize_(0)
    for x, reason in [(freed, "freed"), (torch._efficientzerotensor(64), "ZeroTensor")]:
        with pytest.raises(firesteel.GraphBreakError, match=reason):
            f(x)


def test_a_write_to_a_lazy_clone_leaves_the_original():
    f, x = firesteel.compile(lambda x: x.mul_(2).add_(1), fullgraph=True), torch.ones(64)
    f(torch.ones(64))
    assert f(torch._lazy_clone(x)).eq(3).all() and x.eq(1).all()


_results = []


@torch.library.custom_op("state::whatever", mutates_args=())
def whatever(x: torch.Tensor) -> torch.Tensor:
    return _results[-1]()


whatever.register_fake(torch.empty_like)


def agrees_on_result(make):
    def fn(x):
        return (whatever(x) + x).sin()

    _results.append(make)
    f, x = firesteel.compile(fn), torch.randn(64)
    torch.testing.assert_close(f(x), fn(x))
    assert firesteel.stats(f).compilations >= 1


@pytest.mark.parametrize("make", [lambda: torch._efficientzerotensor(64), lambda: torch.ones(64)._neg_view()])
def test_an_operator_returns_a_lazy_tensor(make):
    agrees_on_result(make)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_an_operator_returns_another_dtype_than_its_fake(dtype, fallback):
    with pytest.warns(RuntimeWarning, match="not the dense tensor of torch.float32"):
        agrees_on_result(lambda: torch.ones(64, dtype=dtype))


@contextlib.contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@pytest.mark.parametrize(
    "change, operator",
    [
        (lambda: setting(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"), "aten.mm.default"),
        (lambda: setting(torch.backends.mkldnn.conv, "fp32_precision", "bf16"), "aten.convolution.default"),
    ],
)
def test_reduced_float32_precision_is_pytorchs(change, operator):
    def fn(a, image, weight):
        return a @ a, F.conv2d(image, weight)

    f, args = (
        firesteel.compile(fn, fullgraph=True),
        [*map(torch.randn, [(64, 64), (1, 8, 8, 8), (16, 8, 3, 3)])],
    )
    f(*args)
    assert operator not in firesteel.stats(f).library_ops
    with change():
        torch.testing.assert_close(f(*args), fn(*args), rtol=1e-4, atol=1e-4)
    assert operator in firesteel.stats(f).library_ops


def test_deterministic_mode_fills_empty_tensors():
    def fn(x):
        return torch.empty_like(x) + 1, x.new_empty(2, dtype=torch.int32), torch.empty(2, dtype=torch.bool)

    f = firesteel.compile(fn, fullgraph=True)
    torch.use_deterministic_algorithms(True)
    try:
        with setting(torch.utils.deterministic, "fill_uninitialized_memory", False):
            f(torch.ones(3))
        torch.testing.assert_close(f(torch.ones(3)), fn(torch.ones(3)), equal_nan=True)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_call_below_autograd_gains_no_history():
    f, w = firesteel.compile(lambda w: w * 2, fullgraph=True), torch.ones(2, requires_grad=True)
    assert f(w).requires_grad
    with _C._AutoDispatchBelowAutograd():
        assert not f(w).requires_grad


def test_a_backward_follows_the_precision_of_its_own_time():
    f, a = firesteel.compile(lambda a: (a @ a).sum(), fullgraph=True), torch.randn(64, 64, requires_grad=True)
    f(a).backward()
    loss = f(a)
    assert "aten.mm.default" not in firesteel.stats(f).library_ops
    with setting(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"):
        loss.backward()
    assert "aten.mm.default" in firesteel.stats(f).library_ops


def hidden_nan(x):
    """At a negative x the root's gradient is NaN, which the gradient of relu then discards."""
    return (x.relu().sqrt() * torch.tensor([0.0, 1.0])).sum()


@pytest.mark.filterwarnings("ignore:.*(Anomaly|Error detected)")
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("around", ["both", "backward", "graph"])
def test_anomaly_mode_finds_a_nan_inside_the_backward(around, fullgraph):
    fn = (lambda x: torch.autograd.grad(hidden_nan(x), x)[0] + x) if around == "graph" else hidden_nan
    f = firesteel.compile(fn, fullgraph=fullgraph)

    def step(first, **mode):
        x = torch.tensor([first, 4.0], requires_grad=True)
        with torch.autograd.set_detect_anomaly(bool(mode) and around != "backward", **mode):
            loss = f(x).sum()
        with torch.autograd.set_detect_anomaly(bool(mode), **mode):
            loss.backward()

    step(-1.0)
    step(-1.0, check_nan=False)
    step(1.0, check_nan=True)
    with pytest.raises(RuntimeError, match="'SqrtBackward0' returned nan"):
        step(-1.0, check_nan=True)
    step(-1.0)
    assert firesteel.stats(f).compilations >= 1
