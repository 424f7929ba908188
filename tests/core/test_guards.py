"""Guards are data, from which their Python is written."""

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
