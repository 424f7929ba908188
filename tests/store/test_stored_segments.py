"""What is stored, and that an edit is always seen. `edits.py` tries many more edits."""

import gc
import itertools
import json
import logging
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import time
import weakref

import pytest
import torch
from store import edits
from store.store_support import assert_follows, assert_stored, program, run, store  # noqa: F401

import firesteel
from firesteel.cli import main
from firesteel.core import cache
from firesteel.store import shelf

TRAINING = """
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.calls, self.seen = torch.nn.Linear(4, 4), 0, []
        def forward(self, x):
            self.calls += 1
            self.seen.append(len(self.seen))
            hidden = self.linear(x * (self.calls + len(self.seen)) + torch.tensor([1.0, 2, 3, 4])).tanh()
            return hidden, hidden.square().sum()
    f = Net()
    def step(call):
        hidden, loss = call(torch.randn(3, 4))
        f.eval()
        loss.backward()
        return hidden, f.calls, f.seen, f.linear.weight.grad
"""

EDITS = {
    "closure": ("f = (lambda k: lambda x: x * k)(2)", "(2)", "(3)"),
    "local class": (
        """
        def make():
            class Local:
                def __call__(self, x): return x + 1
            return Local()
        f = make()
        """,
        "x + 1",
        "x + 2",
    ),
    "same code, other globals": (
        """
        import types
        K = 1
        def g(x): return x + K
        g = types.FunctionType(g.__code__, globals())
        def f(x): return g(x) * K
        """,
        "globals())",
        "{'K': 5})",
    ),
    "two functions become one": (
        """
        def make(): return lambda: 0
        class A: one = staticmethod(make()); other = staticmethod(make())
        def f(x): return x + (A.one is A.other)
        """,
        "other = staticmethod(make())",
        "other = one",
    ),
    "bases": ("class A: pass\nclass B(A): pass\nb = B()\ndef f(x): return x + isinstance(b, A)", "B(A)", "B()"),
    "named tuple": (
        "import collections\nP = collections.namedtuple('P', 'a b')\nf = lambda x: P(x, -x).a",
        "a b",
        "b a",
    ),
    "enum": ("import enum\nclass E(enum.IntEnum): A = 1\nf = lambda x: x * (E.A + 0)", "A = 1", "A = 2"),
    "text of an enum": ("import enum\nclass E(enum.Enum): A = 1\nf = lambda x: x * len('%r' % E.A)", "A = 1", "A = 10"),
    "field of a format": ("class A: k = 1\nf = lambda x: x * len('{0.k}'.format(A))", "k = 1", "k = 10"),
    "zero's sign": ("Z = 0.0\nf = lambda x: 1 / (x.abs() * Z)", "= 0.0", "= -0.0"),
    "numpy": ("import numpy\nK = numpy.float32(4)\nf = lambda x: x * float(numpy.sqrt(K))", "(4)", "(9)"),
    "id as a key": (
        """
        class A: pass
        one, other, seen = A(), A(), {}
        def f(x):
            seen[id(one)] = 2
            return x * {id(one): 3, id(other): 4}[id(one)]
        step = lambda f: (f(torch.ones(2)), seen[id(one)])
        """,
        "[id(one)]\n",
        "[id(other)]\n",
    ),
    "version": ("__version__ = '1'\nf = lambda x: x + 1", "'1'", "'2'"),
    "warning": (
        """
        import warnings
        def f(x):
            warnings.warn("old")
            return x + 1
        def step(f):
            with warnings.catch_warnings(record=True) as seen:
                warnings.simplefilter("always")
                return f(torch.ones(2)), [(each.lineno, ord(str(each.message)[0])) for each in seen]
        """,
        "old",
        "new",
    ),
    "fake of a custom operator": (
        """
        LENGTH = 2
        @torch.library.custom_op("stored::head", mutates_args=())
        def head(x: torch.Tensor) -> torch.Tensor: return x[:LENGTH].clone()
        head.register_fake(lambda x: x.new_empty(LENGTH))
        def f(x): return head(x).mean()
        """,
        "LENGTH = 2",
        "LENGTH = 3",
    ),
    "backward of a custom operator": (
        """
        K = 2
        @torch.library.custom_op("stored::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor: return x * 2
        twice.register_fake(lambda x: torch.empty_like(x))
        twice.register_autograd(lambda ctx, grad: grad * K)
        def f(x): return twice(x).sum()
        def step(f): return torch.autograd.grad(f(x := torch.randn(4, requires_grad=True)), x)
        """,
        "K = 2",
        "K = 3",
    ),
    "helper of a backward": (
        """
        def slope(x): return x.new_ones(())
        class Bend(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x.exp())
                return x.sin()
            @staticmethod
            def backward(ctx, grad): return grad * slope(*ctx.saved_tensors)
        def f(x): return Bend.apply(x).sum()
        def step(f): return torch.autograd.grad(f(x := torch.randn(4, requires_grad=True)), x)
        """,
        "x.new_ones(())",
        "x.cos()",
    ),
}


@pytest.mark.parametrize("case", EDITS)
def test_an_edit_is_seen_and_both_forms_stay(case):
    assert_follows(*EDITS[case])


def test_a_module_that_can_now_be_imported_is_seen(monkeypatch, tmp_path):
    text = "def f(x):\n try: import optional_extra\n except ImportError: return x + 1\n return x + optional_extra.K"
    assert_stored(text)
    (tmp_path / "optional_extra.py").write_text("K = 5")
    monkeypatch.syspath_prepend(tmp_path)
    assert run(text).traces
    del sys.modules["optional_extra"]


@pytest.mark.parametrize(
    "model", ["torch.nn.LSTM(16, 4)", "float8.convert_to_float8_training(torch.nn.Sequential(torch.nn.Linear(16, 16)))"]
)
def test_operators_that_are_not_pytorchs_own(model):
    step = "lambda call: torch.autograd.grad(call(torch.randn(16, 16))[0].sum(), [*f.parameters()])"
    assert_stored(f"from firesteel import float8\nf = {model}\nstep = {step}")


def test_effects_and_the_backward_are_stored():
    assert_stored(TRAINING)


@pytest.mark.parametrize("edit", ["hidden.sum().backward()", "loss.backward(create_graph=True)"])
@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_backward_that_was_not_stored_is_traced_from_the_state_that_the_forward_had(edit):
    run(TRAINING)
    text = TRAINING.replace("loss.backward()", edit)
    assert run(text).traces == 1
    assert run(text).traces == ("create_graph" in edit)


def test_a_loaded_segment_keeps_no_input_alive():
    run(text := TRAINING.replace("tanh", "sin"))
    compiled, x = firesteel.compile(program(text).f), torch.randn(3, 4)
    compiled(x)
    watched = weakref.ref(x)
    del x
    gc.collect()
    assert watched() is None and firesteel.stats(compiled).traces == 0


def test_loading_leaves_the_programs_frozen_objects_frozen():
    run(text := "f = lambda x: x.exp() + 29")
    gc.freeze()
    try:
        assert run(text).traces == 0 and gc.get_freeze_count()
    finally:
        gc.unfreeze()


def test_breaks_are_stored_and_reported_where_the_program_now_is():
    text = "def f(x):\n y = x + 1\n if y.sum() > 0: y = y * 2\n return y - 1"
    first, second = run(text, "/old/breaking.py"), run(text, "/new/breaking.py")
    assert (second.traces, second.compilations) == (0, first.compilations)
    assert [(found.id, found.file, found.line) for found in second.graph_breaks] == [
        ("data-dependent-branch", "/new/breaking.py", 3)
    ]


def test_sizes_go_on_varying_from_where_the_last_process_left_off():
    text = "f = lambda x: x.softmax(0)\nstep = lambda f: [f(torch.randn(n)) for n in (3,)]"
    run(text)
    stats = run(text.replace("(3,)", "(3, 4, 5, 6)"))
    assert (stats.compilations, stats.traces) == (2, 1)
    assert run(text.replace("(3,)", "(9, 7)")).traces == 0


def test_processes_that_store_at_once_or_are_killed_leave_a_sound_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    stored, children = shelf.Shelf(cache.key("busy")), []
    for number in range(4):
        if not (child := os.fork()):
            try:
                for count in itertools.count():
                    stored.put("f", "", bytes([number]) * (20_000 + count % 50))
            finally:
                os._exit(1)
        children.append(child)
    for _ in range(3000):
        if len(stored.labels("")) >= shelf.SLOTS // 2:
            break
        time.sleep(0.01)
    for child in children:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    assert stored.labels("")
    for label in stored.labels(""):
        assert len(form := shelf.read_form(label.form)) == label.size and len(set(form)) == 1


def test_options_are_part_of_the_key():
    run(text := "f = lambda x: x.cos() + 17")
    assert run(text, dynamic=True).traces and run(text, options={"check_bounds": True}).traces


REFUSED = {
    "the order of a set": "def f(x):\n for name in {'a', 'bc'}: x = x * 2 + len(name)\n return x",
    "computes with an id": "f = lambda x: x + id(torch) // 16 % 7",
    "a hash": "f = lambda x: x + hash('a') % 7",
    "may run E.__index__": """
        import enum
        class E(enum.Enum):
            A = 1
            def __index__(self): return self.value
        def f(x): return x.narrow(0, 0, E.A) + 1
        """,
    "may run Text.__repr__": """
        class Text(str):
            def __repr__(self): return "a"
        text = Text()
        def f(x): return x + len("%r" % text)
        """,
    "assumed to be constant": """
        def k(): return 3
        k._dynamo_marked_constant = True
        def f(x): return x + k()
        """,
    "the kernels of the operator stored.composite": """
        if not hasattr(torch.ops.stored, "composite"):
            torch.library.define("stored::composite", "(Tensor x) -> Tensor")
            torch.library.impl("stored::composite", "CompositeImplicitAutograd", lambda x: x + 1)
        def f(x): return torch.ops.stored.composite(x)
        """,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_stored_compiles_and_the_log_says_why(reason, caplog):
    with caplog.at_level(logging.DEBUG, "firesteel.cache"):
        assert run(REFUSED[reason]).traces and run(REFUSED[reason]).traces
    assert "not stored, because" in caplog.text and reason in caplog.text


def test_a_few_random_edits():
    failures, counts = edits.sweep([*edits.PROGRAMS][::12], 4, 0, edits.in_this_process)
    assert not failures, "\n".join(failures)
    assert counts["traced nothing"] and counts["changed the result"]


def test_a_form_is_found_although_the_guards_of_another_fill_a_cache_that_it_reads():
    text = "import functools\nk = functools.cache(lambda: K)\nK = 1\nf = lambda x: x - k()"
    run(text)
    assert_stored(text.replace("K = 1", "K = 2"))


def test_a_version_of_pytorchs_is_a_constant():
    assert_stored("f = lambda x: x + len(torch.__version__)")


def test_a_report_says_what_is_not_stored(tmp_path):
    with firesteel.report(tmp_path / "report.html"):
        run(REFUSED["a hash"])
    assert "again, because it holds an address or a hash" in (tmp_path / "report.html").read_text()


def test_explain_shows_the_graph_of_a_stored_segment():
    run(text := "f = lambda x: x.sin() + 19")
    assert "sin" in firesteel.explain(program(text).f)(torch.linspace(-1, 1, 4)).graphs[0].code


def test_damage_is_compiled_again_and_the_listing_names_the_function(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path))
    run(text := "def f(x): return x + 23")
    (label,) = shelf.all_labels()
    entry = tmp_path / f"{label.form}.entry"
    entry.write_bytes(entry.read_bytes().replace(b"args", b"argz"))
    assert [run(text).traces, run(text).traces] == [1, 0]
    assert main(["cache"]) == 0 and "program.f" in capsys.readouterr().out


def test_blocks_that_are_compiled_one_by_one_share_their_traces():
    blocks = [torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Softsign()) for _ in range(5)]
    compiled, x = [*map(firesteel.compile, blocks)], torch.randn(2, 5, requires_grad=True)
    results = [torch.nn.Sequential(*each)(x) for each in (compiled, blocks)]
    torch.testing.assert_close(*[torch.autograd.grad(result.sum(), x) for result in results])
    # The first block's input is a leaf, unlike the others'. The last needs a backward before any is stored.
    assert [firesteel.stats(each).traces for each in compiled] == [1, 1, 0, 0, 1]


def test_a_full_shelf_drops_its_oldest_form():
    stored = shelf.Shelf(cache.key("full"))
    forms = [stored.put("f", "", b"%d" % number) for number in range(shelf.SLOTS + 2)]
    assert [label.form for label in stored.labels("")] == forms[:1:-1]


SECOND_PROCESS = """
import json, logging, sys, torch, firesteel
torch.manual_seed(0)
model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)), torch.randn(3, 4)
model.register_forward_pre_hook(lambda *_: logging.getLogger("program").debug("called"))
compiled = firesteel.compile(model)
got = torch.autograd.grad(compiled(x)[0].sum(), model[0].weight)[0]
compiler = "firesteel.tracing", "firesteel.loops", "firesteel.interpreter.machine"
heavy = [name for name in ("sympy", "torch._dynamo", *compiler) if name in sys.modules]
assert torch.allclose(got, torch.autograd.grad(model(x)[0].sum(), model[0].weight)[0], atol=1e-4)
print(json.dumps([firesteel.stats(compiled).traces, heavy]))
"""


def test_another_process_uses_a_read_only_copy_of_the_folder_and_imports_no_compiler(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "built"))
    exec(SECOND_PROCESS, {"__name__": "__main__"})
    assert json.loads(capsys.readouterr().out)[0] == 1
    copy = pathlib.Path(shutil.copytree(tmp_path / "built", tmp_path / "shipped"))
    for path in (*copy.iterdir(), copy):
        path.chmod(0o555)
    environment = {**os.environ, "FIRESTEEL_CACHE_DIR": str(copy), "PYTHONHASHSEED": "7"}
    done = subprocess.run([sys.executable, "-c", SECOND_PROCESS], env=environment, capture_output=True, text=True)
    copy.chmod(0o700)
    assert done.returncode == 0 and json.loads(done.stdout) == [0, []], done.stderr
    assert not [path for path in copy.iterdir() if path.suffix != ".entry"]
