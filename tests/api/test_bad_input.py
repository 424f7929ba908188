import threading
import time
import warnings

import pytest
import torch
from api.api_support import assert_native
from torch import nn
from torch.testing import assert_close

import firesteel
from firesteel.capture import loops


@pytest.mark.parametrize(
    ("arguments", "accepted"),
    [
        ({"backend": "tvm"}, "'native'.*'eager'.*callable"),
        ({"backend": ["native"]}, "'native'"),
        ({"mode": "fastest"}, "'default'.*'max-autotune'"),
        ({"options": {"limit": 1}}, "'recompile_limit'"),
        ({"options": ["recompile_limit"]}, "a dict"),
        ({"options": {"recompile_limit": 0}}, "at least 1"),
        ({"dynamic": "yes"}, "None, True or False"),
        ({"fn_or_module": "model.pt"}, "a function, a module or another callable"),
    ],
)
def test_errors_list_what_is_accepted(arguments, accepted):
    with pytest.raises((TypeError, ValueError), match=accepted):
        firesteel.compile(**{"fn_or_module": abs, **arguments})


@pytest.mark.parametrize("fullgraph", [False, True])
def test_infinite_recursion_raises(fullgraph):
    @firesteel.compile(fullgraph=fullgraph, backend="eager")
    def endless(x):
        return endless(x)

    with pytest.raises(RecursionError):
        endless(torch.ones(1))


@pytest.fixture
def low_limits(monkeypatch):
    for name, limit in {"UNROLLED_ITERATIONS": 20, "INTERPRETED_ITERATIONS": 200, "NODES": 60}.items():
        monkeypatch.setattr(loops, name, limit)


def test_a_loop_that_only_the_real_run_can_end(low_limits):
    """A trace reads a flag once, so it never sees another thread change it."""

    class Flag:
        polls = 0

    def wait(x):
        while Flag.polls == 0:
            pass
        return x + 1

    def release():
        while not firesteel.stats(compiled).graph_breaks:
            time.sleep(0.01)
        Flag.polls = 1

    compiled = firesteel.compile(wait, backend="eager")
    threading.Thread(target=release, daemon=True).start()
    assert_close(compiled(torch.ones(1)), torch.full((1,), 2.0))
    assert [found.id for found in firesteel.stats(compiled).graph_breaks] == ["too-large"]


def test_an_endless_loop_is_an_error_under_fullgraph(low_limits):
    def spin(x):
        while True:
            pass

    with pytest.raises(firesteel.GraphBreakError, match="too-large"):
        firesteel.compile(spin, fullgraph=True)(torch.ones(1))


@pytest.mark.parametrize("shape", ["loop", "recursion"])
def test_a_graph_past_the_node_limit_is_right_and_bounded(shape, low_limits):
    def loop(x):
        for _ in range(15):
            x = x.sin().cos().tanh().neg().exp().log()
        return x

    def recursion(x, depth=7):
        return x.sin() if depth == 0 else recursion(recursion(x, depth - 1), depth - 1)

    sizes = []

    def backend(graph, examples):
        sizes.append(len(graph.graph.nodes))
        return graph

    function, x = {"loop": loop, "recursion": recursion}[shape], torch.ones(2)
    compiled = firesteel.compile(function, backend=backend)
    assert_close(compiled(x), function(x))
    assert max(sizes, default=0) < 100
    assert sizes or {found.id for found in firesteel.stats(compiled).graph_breaks} == {"too-large"}


def test_endless_work_without_a_loop_is_cut_short(monkeypatch):
    def branching(depth):
        return 1 if depth == 0 else branching(depth - 1) + branching(depth - 1)

    monkeypatch.setattr(loops, "STEPS", 5_000)
    with pytest.raises(firesteel.GraphBreakError, match="too-large"):
        firesteel.compile(branching, fullgraph=True)(200)
    assert firesteel.compile(branching)(14) == 2**14


UNUSUAL = {
    "sparse": (lambda: torch.eye(3).to_sparse(), lambda x: x * 2, torch.Tensor.to_dense),
    "compressed": (lambda: torch.eye(3).to_sparse_csr(), lambda x: x @ torch.ones(3, 2), torch.clone),
    "made sparse": (lambda: torch.eye(3), lambda x: (x + 1).to_sparse() * 2, torch.Tensor.to_dense),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), lambda x: x * 2, torch.unbind),
    "jagged": (
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
        lambda x: x * 2,
        torch.unbind,
    ),
    "meta": (lambda: torch.empty(2, 3, device="meta"), lambda x: x.t() + 1, lambda x: (*x.stride(), x.is_meta)),
    "quantised": (lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8), torch.relu, torch.dequantize),
    "made quantised": (
        lambda: torch.ones(3),
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        torch.dequantize,
    ),
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_tensors_run_in_pytorch(kind):
    make, function, read = UNUSUAL[kind]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "firesteel")
        compiled = firesteel.compile(lambda x: function(x))
        for _ in range(2):
            assert_close(read(compiled(make())), read(function(make())))


HOSTILE = [
    "'); raise SystemExit #",
    '"""\nraise SystemExit\n"""',
    "\\",
    "{0} %s",
    "\r\0",
    "class",
    "a b",
    "é\u2028",
    "\ud800",
]


def test_names_and_strings_stay_text():
    modules = nn.ModuleDict()
    for text in HOSTILE:
        layer = type("Layer", (nn.Module,), {})()
        layer.register_buffer(text, torch.ones(2))
        type(layer).__qualname__ = text
        type(layer).__name__ = text.replace("\0", "").replace("\ud800", "")
        modules[text] = layer

    def run(x, **named):
        for text, layer in modules.items():
            x = x * getattr(layer, text) + named[text]
            torch._check(x.shape[0] == 2, lambda: text)  # noqa: B023
            torch._assert_async(x.sum() > 0, text.replace("\0", "").replace("\ud800", ""))
            setattr(layer, text + "!", text)
        return {text: x for text in HOSTILE}

    for text in HOSTILE[:3]:
        run.__code__ = run.__code__.replace(co_filename=text, co_name=text, co_qualname=text)
        run.__name__ = run.__qualname__ = text
        compiled, named = firesteel.compile(run, fullgraph=True), {text: torch.rand(2) for text in HOSTILE}
        x = torch.ones(2, requires_grad=True)
        got, want = compiled(x, **named), run(x, **named)
        assert_close(got, want)
        assert_close(torch.autograd.grad(got[text].sum(), x), torch.autograd.grad(want[text].sum(), x))
        assert_native(compiled)
