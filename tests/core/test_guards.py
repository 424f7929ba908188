"""Guards are data, from which their Python is written."""

from types import SimpleNamespace

import pytest
import torch

from firesteel.capture.history import History
from firesteel.capture.segment import segment_function
from firesteel.capture.trace import capture
from firesteel.core.emitter import define
from firesteel.core.expressions import Binding, Reference, dependencies, expression_of
from firesteel.core.guards import Guard, GuardedFunction, Miss
from firesteel.core.starts import Entry


def traced(function, *args, dynamic=None):
    return segment_function(capture(Entry(function, args, {}), History(dynamic), set(), pytest.fail))


def helper(x):
    return x.sin()


def caller(x):
    return helper(x)


def test_an_object_held_by_identity_comes_with_the_read_that_reached_it():
    pinned = {id(origin.value): origin for origin in traced(caller, torch.ones(2)).pinned}
    lookup, name, _ = pinned[id(helper)].reached.operands
    assert name.value == "helper" and lookup == Reference(globals()).attribute("get")
    assert pinned[id(globals())].reached == Reference(caller).attribute("__globals__")


def test_guards_on_computed_sizes_come_before_the_body():
    function = traced(lambda x: x * 2 if x.shape[0] ** 0.5 > 2 else x, torch.ones(9), dynamic=True)
    needed = [each.name for guard in function.guards for each in dependencies(guard.test, set())]
    assert any(name.startswith("number_") for name in needed) and function.leading == len(function.steps)


def test_constants_that_python_takes_for_equal_are_different_expressions():
    assert len({expression_of(value) for value in (0, 0.0, -0.0, False, (0,), (False,), "0")}) == 7


@pytest.mark.parametrize("key", ["{i0}", "): return Miss(0, ", "'\"\n", "x" * 500])
def test_the_users_text_stays_text(key):
    found = Binding("table").item(key)
    function = GuardedFunction(["table"], [Guard(found.equals(key), found=found)], 1, [], ["return 'hit'"], {})
    run = define(function.python())
    assert (run({key: key}), run({key: 1})) == ("hit", Miss(0, 1))


def test_repeated_steps_are_written_once_and_each_miss_keeps_its_index():
    def total(x, items):
        for item in items:
            x = x + item.a * item.b + item.c
        return x

    items = [SimpleNamespace(a=1, b=2, c=3) for _ in range(60)]
    function = traced(total, torch.ones(2), items)
    assert str(function).count(".get('b'") <= 3  # once, and for the first and the last item
    run = define(function.python(), program=lambda *inputs: inputs[1:])
    assert type(run((torch.ones(2), items), {})) is not Miss
    for place, name in [(0, "a"), (31, "b"), (59, "c")]:
        changed = [SimpleNamespace(**vars(item)) for item in items]
        setattr(changed[place], name, 7)
        miss = run((torch.ones(2), changed), {})
        assert (function.guard(miss.index).subject, miss.found) == (f"items[{place}].{name}", 7)
