import contextlib
import pathlib
import random
import re
import traceback

import pytest
import torch
from capture.capture_support import agrees

import firesteel
from firesteel.core.breaks import REMEDIES

BRANCH = ["data-dependent-branch"]


def signed(x):
    return x + 1 if x.sum() > 0 else x - 1


def both_ways(f):
    return [f(torch.ones(3)), f(-torch.ones(3)), f(torch.ones(3))]


@agrees(breaks=BRANCH)
def test_inside_a_generator_under_map(compile):
    def stages(x):
        for _ in range(3):
            x = signed(x)
            yield x

    return both_ways(compile(lambda x: sum(map(torch.sin, stages(x)))))


@agrees(breaks=BRANCH)
def test_inside_a_property_and_a_constructor(compile):
    class Holder:
        def __init__(self, x):
            self.x = signed(x)

        @property
        def value(self):
            return signed(self.x * 2)

    return both_ways(compile(lambda x: Holder(x).value + Holder(-x).value))


@agrees(breaks=BRANCH)
def test_under_a_generator_based_context_manager(compile):
    events = []

    @contextlib.contextmanager
    def scope(name):
        events.append(f"enter {name}")
        try:
            with torch.no_grad():
                yield
        finally:
            events.append(f"exit {name}")

    def fn(x):
        with scope("outer"), contextlib.ExitStack() as stack:
            stack.enter_context(scope("inner"))
            x = signed(x)
            events.append(torch.is_grad_enabled())
        return x * 2

    return [both_ways(compile(fn)), events, torch.is_grad_enabled()]


@agrees(breaks=BRANCH)
def test_under_a_profiler_label_and_inference_mode(compile):
    def fn(x):
        with torch.profiler.record_function("label"), torch.inference_mode():
            x = signed(x * 2)
        return x, torch.is_inference_mode_enabled()

    return [(x, x.is_inference(), on) for x, on in both_ways(compile(fn))]


@agrees(breaks=BRANCH)
def test_while_an_exception_is_being_handled(compile):
    def fn(x):
        try:
            try:
                raise KeyError("inner")
            except KeyError:
                x = signed(x)
                raise
        except KeyError as error:
            return x * 2, error.args

    return both_ways(compile(fn))


@agrees(breaks=BRANCH)
def test_in_a_comprehension_over_a_dict(compile):
    return both_ways(compile(lambda x: {name: signed(x * k) for name, k in {"a": 1, "b": -2, "c": 3}.items()}))


@agrees(breaks=["native-call"])
def test_unknown_native_code_runs_for_real(compile):
    generator = random.Random(0)
    f = compile(lambda x: x.sin() * generator.uniform(0, 1) + generator.random())
    return [f(torch.ones(2)) for _ in range(12)]


@agrees(breaks=["native-call"])
def test_seeding_reaches_the_real_generator(compile):
    def fn(x):
        torch.manual_seed(3)
        return x + torch.randperm(4)

    f = compile(fn)
    return [f(torch.ones(4)), f(torch.ones(4))]


@agrees(breaks=["explicit-break", "disabled-function"])
def test_markers(compile):
    seen = []

    @firesteel.disable
    def ours(x):
        seen.append(torch.compiler.is_compiling())
        return x * 2

    def fn(x):
        x = ours(x.sin())
        firesteel.graph_break()
        return x.cos()

    return [compile(fn)(torch.ones(2)), seen]


@agrees(breaks=["explicit-break", "disabled-function"])
def test_markers_of_torch(compile):
    theirs = torch.compiler.disable(lambda x: x + 1)

    def fn(x):
        torch._dynamo.graph_break()
        return theirs(x.sin()).cos()

    return compile(fn)(torch.ones(2))


def test_a_break_names_the_users_line_and_a_remedy():
    with pytest.raises(firesteel.GraphBreakError) as raised:
        firesteel.compile(lambda x: signed(x), fullgraph=True)(torch.ones(2))
    message = str(raised.value)
    assert message.startswith(f"{__file__}:{signed.__code__.co_firstlineno + 1}: ")
    assert "torch.where" in message and "[data-dependent-branch]" in message
    assert "in <lambda>" in message and "in signed" in message


def test_every_id_is_documented():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "graph-breaks.md").read_text()
    assert re.findall(r"^### `(.+)`$", page, re.MULTILINE) == sorted(REMEDIES)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("after_break", [False, True])
@pytest.mark.parametrize("mistake", [lambda x: x.missing, lambda x: len(x, x), lambda x: x @ torch.ones(5)])
def test_errors_are_pythons_own(mistake, after_break, fullgraph):
    def fn(x):
        return mistake(signed(x) if after_break and not fullgraph else x)

    with pytest.raises(Exception) as want:  # noqa: B017
        fn(torch.ones(2))
    with pytest.raises(want.type) as got:
        firesteel.compile(fn, fullgraph=fullgraph, backend="eager")(torch.ones(2))
    assert str(got.value) == str(want.value)
    frames = traceback.extract_tb(got.tb)
    assert (frames[-1].filename, frames[-1].lineno) == (__file__, mistake.__code__.co_firstlineno)
    assert not any(
        "interpreter" in frame.filename or "capture/" in frame.filename.removeprefix(__file__) for frame in frames
    )


def test_a_failing_graph_has_only_the_effects_that_eager_has():
    events = []

    def fn(x, index):
        events.append("before")
        x.add_(1)
        picked = x[index]
        events.append("after")
        return picked

    f, x = firesteel.compile(fn, fullgraph=True), torch.zeros(3)
    with pytest.raises(IndexError):
        f(x, torch.tensor([7]))
    assert events == ["before"] and x.tolist() == [1, 1, 1]
    assert f(x, torch.tensor([1])) == 2 and firesteel.stats(f).compilations == 1


def test_the_recompile_limit_warns_once_and_names_the_guard():
    f = firesteel.compile(lambda x, name: x + len(list(name)), backend="eager", options={"recompile_limit": 2})
    with pytest.warns(RuntimeWarning, match="name was 'bb', and is now 'ccc'") as warned:
        results = [f(torch.zeros(()), name).item() for name in ("a", "bb", "ccc", "dddd", "a")]
    assert results == [1, 2, 3, 4, 1] and len(warned) == 1
    assert firesteel.stats(f).compilations == 2


@pytest.mark.parametrize("branch", [False, True])
def test_a_long_loop_reuses_its_segments(branch):
    def fn(x):
        for step in range(10_000):
            x = x * 0.5 + step % 3
            if branch and x.sum() > 5:
                x = x - 1
        return x

    f = firesteel.compile(fn, fullgraph=not branch, backend="eager")
    torch.testing.assert_close(f(torch.ones(2)), fn(torch.ones(2)))
    assert 0 < firesteel.stats(f).compilations <= 10


def test_a_break_in_a_loop_over_many_kinds_of_sequence():
    def fn(x):
        columns = ("aaa", (2.0,) * 3, [None] * 3, [int] * 3, [()] * 3, [b""] * 3, [1j] * 3, [[]] * 3, [{}] * 3)
        for index, row in enumerate(zip(*columns)):
            x = x * row[1] + index
            firesteel.graph_break()
        return x

    f = firesteel.compile(fn, backend="eager")
    torch.testing.assert_close(f(torch.ones(2)), fn(torch.ones(2)))
    assert 0 < firesteel.stats(f).compilations <= 5 and not firesteel.stats(f).uncompiled_calls


def test_a_long_loop_of_plain_python_runs_natively():
    def count(limit):
        total = 0
        while total < limit:
            total += 1
        return total

    f = firesteel.compile(lambda x: x + count(1_000_000), backend="eager")
    assert f(torch.zeros(())) == 1_000_000
    assert [record.id for record in firesteel.stats(f).graph_breaks] == ["too-large"]


def test_endless_recursion_is_a_recursion_error():
    def fn(x):
        return fn(x)

    with pytest.raises(RecursionError):
        firesteel.compile(fn)(torch.ones(1))


@torch.library.custom_op("firesteel_tests::rigid", mutates_args=())
def rigid(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@rigid.register_fake
def _only_for_static_sizes(x):
    if isinstance(x.shape[0], torch.SymInt):
        raise NotImplementedError
    return torch.empty_like(x)


@agrees(dynamic=True, compilations=2)
def test_an_operator_that_needs_static_sizes_gets_them(compile):
    f = compile(lambda x: rigid(x.sin()))
    return [f(torch.ones(size)) for size in (3, 4)]
