"""Each kind of outside state is changed between calls, and no stale result may follow."""

import collections
import logging
import types

import pytest
import torch
from capture.capture_support import agrees, compare
from torch import nn

import firesteel
from firesteel.runtime import tiering

SCALE = 2


@pytest.fixture(autouse=True, params=["python", "native", "watched"])
def _guards(request, monkeypatch):
    if request.param != "python":
        monkeypatch.setattr(tiering, "HOT_CALLS", 1)
        monkeypatch.setattr(tiering, "MANY_STEPS", 0 if request.param == "watched" else 10**9)


@agrees(compilations=2)
def test_a_changing_global_becomes_an_input(compile):
    global SCALE
    f, seen = compile(lambda x: x * SCALE), []
    for SCALE in (2, 3, 4, 5, 6):  # noqa: B007
        seen.append(f(torch.ones(2)))
    return seen


@agrees()
def test_equal_values_of_other_types_are_told_apart(compile):
    f = compile(lambda x, k: (x * k, type(k).__name__, torch.signbit(x * k)))
    return [f(torch.ones(2, dtype=torch.int64), k) for k in (1, 1.0, True, 0.0, -0.0)]


@agrees()
def test_class_attributes_and_methods(compile):
    class Base:
        gain = 2

        def apply(self, x):
            return x * self.gain

    class Derived(Base):
        pass

    item, x = Derived(), torch.ones(2)
    f = compile(lambda x: item.apply(x))
    seen = [f(x)]
    Base.gain = 3
    seen.append(f(x))
    Derived.apply = lambda self, x: x - self.gain
    seen.append(f(x))
    item.gain = 7
    seen.append(f(x))
    item.apply = torch.neg
    return [*seen, f(x)]


@pytest.mark.parametrize("action", ["write", "delete", "derive"])
def test_a_class_that_comes_to_shadow_its_base(action):
    def run(compile):
        class Root:
            gain = 1

        class Base(Root):
            gain = 2

        class Derived(Base):
            pass

        def fn(x):
            if action == "derive":
                return x * type("Local", (Derived,), {}).gain
            if action == "write":
                Base.gain = 3
            else:
                del Base.gain
            return x * Derived.gain

        f, seen = compile(fn), []
        for change in (None, 5, None, 7):
            Base.gain = 2
            if change:
                Derived.gain = change
            seen.append(f(torch.tensor([1])).item())
            if change:
                del Derived.gain
        Derived.__bases__ = (Root,)
        Base.gain = 2
        return [*seen, f(torch.tensor([1])).item()]

    compare(run, backend="native")


def test_deleting_an_inherited_attribute_raises_on_its_line():
    class Base:
        gain = 2

    class Derived(Base):
        gain = 2

    @firesteel.compile
    def fn(x):
        try:
            del Derived.gain
        except AttributeError:
            return x - Derived.gain
        return x * Derived.gain

    assert [fn(torch.ones(1)).item() for _ in range(2)] == [2, -1]
    assert firesteel.stats(fn).compilations


@agrees()
def test_order_of_a_dict(compile):
    steps = collections.OrderedDict(a=torch.sin, b=torch.exp)

    def fn(x):
        for step in steps.values():
            x = step(x)
        steps.move_to_end(next(iter(steps)))
        return x

    f = compile(fn)
    return [[f(torch.ones(2)) for _ in range(3)], list(steps)]


@agrees(compilations=2)
def test_two_names_for_one_list(compile):
    def fn(x, first, second):
        first.append(1)
        return x + len(second)

    f, shared = compile(fn), []
    return [f(torch.ones(1), [], []), f(torch.ones(1), shared, shared), shared]


@agrees(compilations=2)
def test_two_names_for_one_tensor(compile):
    f, x = compile(lambda a, b: (a + b, a is b)), torch.ones(2)
    return [f(x, torch.ones(2)), f(x, x), f(x, x + 1)]


@agrees(compilations=1)
def test_appending_does_not_depend_on_length(compile):
    history = []
    f = compile(lambda x: history.append(x.sum()))
    return [[f(torch.randn(3)) for _ in range(12)], history]


@agrees(compilations=1)
def test_a_counter_and_its_text(compile):
    state, records, logger = types.SimpleNamespace(step=0), [], logging.Logger("counter")
    handler = logging.Handler()
    handler.emit = lambda record: records.append((record.getMessage(), record.funcName))
    logger.addHandler(handler)

    def fn(x):
        state.step += 1
        logger.info(f"step {state.step:03d}: {x.sum().item():.2f}")
        return x / state.step

    f = compile(fn)
    return [[f(torch.randn(3)) for _ in range(12)], records]


@agrees(compilations=2)
def test_a_changing_string_that_is_only_passed_on(compile):
    names = []
    f = compile(lambda x, name: names.append(f"file {name}") or x + 1)
    return [[f(torch.ones(1), f"{index}.txt") for index in range(12)], names]


@agrees()
def test_a_changing_string_that_is_looked_into(compile):
    def fn(x, name, index):
        holder = types.SimpleNamespace(**{name: 1, f"item{index}": 2})
        setattr(holder, name + "s", name.upper())
        kinds = {"sum": 1, "mean": 2}
        return (
            getattr(x, name)(),
            vars(holder),
            kinds.get(name),
            name in ("sum",),
            name[1:],
            len(name),
            f"{x.dim():{index}}",
        )

    f = compile(fn)
    return [f(torch.ones(2), name, index) for index, name in enumerate(("sum", "mean", "max", "sum"))]


@agrees(compilations=2)
def test_a_changing_key(compile):
    layers, gains, results = nn.ModuleList(nn.Linear(2, 2) for _ in range(12)), [*torch.randn(12)], {}

    def fn(x, index):
        results[f"step {index}"] = gains[index] = (layers[index](x) * gains[index - 1]).sum().detach()

    f = compile(fn)
    return [[f(torch.ones(2), index) for index in range(12)], gains, results]


@agrees()
def test_a_changing_key_meets_a_fixed_one(compile):
    table = {1: "one"}

    def fn(key):
        before = table[1], table.get(key), key in table
        table[key] = f"set {key}"
        return before, table[1]

    f = compile(fn)
    return [[f(key) for key in (2, 3, 1, 3)], table]


@agrees(compilations=1)
def test_fresh_closures_share_a_segment(compile):
    def scaler(weight):
        return lambda x: x * weight

    f = compile(lambda x, scale: scale(x))
    return [f(torch.ones(2), scaler(torch.randn(2))) for _ in range(10)]


@agrees()
def test_slots_and_cells_are_written(compile):
    class Box:
        __slots__ = ("value",)

    box, total = Box(), torch.zeros(2)

    def fn(x):
        nonlocal total
        total = total + getattr(box, "value", 0)
        box.value = x
        return total

    f = compile(fn)
    return [[f(torch.randn(2)) for _ in range(3)], box.value, total]


@agrees()
def test_modes_of_the_thread(compile):
    layer = nn.Linear(4, 4)
    f, x = compile(layer), torch.randn(2, 4)
    seen = [f(x)]
    for mode in (torch.no_grad(), torch.autocast("cpu"), torch.autocast("cpu", torch.float16), torch.inference_mode()):
        with mode:
            seen.append(f(x))
    return [*seen, f(x)]


@agrees()
def test_a_default_device_is_followed(compile):
    f = compile(lambda: torch.ones(2).device)
    seen = [f()]
    with torch.device("cpu"):
        seen.append(f())
    return seen


def test_the_first_lookup_of_an_operator_compiles_once(monkeypatch):
    graphs = []
    monkeypatch.setattr(torch.ops.aten, "sinc", torch.ops.aten.sinc)  # so that it is put back afterwards
    del torch.ops.aten.sinc
    f = firesteel.compile(lambda x: torch.ops.aten.sinc(x), backend=lambda graph, _: graphs.append(graph) or graph)
    assert f(torch.zeros(())) == 1 and len(graphs) == 1


def test_a_recompilation_is_logged_with_both_values(caplog):
    config = types.SimpleNamespace(kind="sum")
    f = firesteel.compile(lambda x: getattr(x, config.kind)(), backend="eager")
    with caplog.at_level(logging.DEBUG, "firesteel.recompiles"):
        f(torch.ones(2))
        config.kind = "mean"
        assert f(torch.ones(2)) == 1
    assert "config.kind was 'sum', and is now 'mean'" in caplog.text


def test_a_print_shows_values_as_they_were(capsys):
    def fn(x):
        seen = [1]
        print(x, seen)
        x.add_(1)
        seen.append(2)
        print(x, seen)

    firesteel.compile(fn, fullgraph=True, backend="eager")(torch.zeros(1))
    assert capsys.readouterr().out == "tensor([0.]) [1]\ntensor([1.]) [1, 2]\n"


def test_hostile_names_stay_text():
    text = '\'); raise SystemExit #\n"""'
    holder = type(text, (), {text: 2})()
    vars(holder)[text * 2] = 3

    def fn(x, **named):
        setattr(holder, text * 3, x)
        return {text: x * getattr(holder, text) * getattr(holder, text * 2) * named[text]}

    assert firesteel.compile(fn, fullgraph=True)(torch.ones(()), **{text: 5}) == {text: 30}
    assert getattr(holder, text * 3) == 1
