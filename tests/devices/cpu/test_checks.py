import ast
import builtins
import math
import sys
import types

import pytest
import torch

from firesteel.core.emitter import define
from firesteel.core.expressions import Binding, Operation, Reference, call, expression_of, tuple_of
from firesteel.core.guards import Guard, GuardedFunction, Miss
from firesteel.devices.cpu.checks import accelerate
from firesteel.runtime.machine_code import builtin

SYMBOLS = {ast.Is: "is", ast.IsNot: "is not", ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.GtE: ">="}
SYMBOLS |= {ast.And: "and", ast.Or: "or", ast.Not: "not", ast.Add: "+", ast.Sub: "-", ast.Mod: "%"}


def parsed(text, names):
    """The expression that a piece of Python spells."""

    def tree(node):
        match node:
            case ast.Constant(value):
                return expression_of(value)
            case ast.Name(name):
                return Binding(name) if name in "xyv" else Reference((vars(builtins) | names)[name])
            case ast.Tuple(items):
                return tuple_of(map(tree, items))
            case ast.Attribute(owner, name):
                return tree(owner).attribute(name)
            case ast.Subscript(owner, key):
                return tree(owner).item(tree(key))
            case ast.Call(function, arguments):
                return call(tree(function), *map(tree, arguments))
            case ast.Compare(left, [op], [right]) | ast.BinOp(left, op, right):
                return Operation(SYMBOLS[type(op)], tree(left), tree(right))
        return Operation(SYMBOLS[type(node.op)], *map(tree, getattr(node, "values", None) or [node.operand]))

    return tree(ast.parse(text, mode="eval").body)


def both(conditions, **names):
    """A guarded function in Python and accelerated, and the list of times that the latter fell back on the former."""
    results = ["v"] * conditions[0].startswith("v = ")
    steps = [Binding("v", parsed(conditions[0][4:], names))] if results else []
    steps += [Guard(parsed(line, names)) for line in conditions[len(results) :]]
    function = GuardedFunction(["x", "y"], steps, len(steps), results, [f"return 'hit', x, {''.join(results)}"], {})
    original, fallbacks = define(function.python()), []
    return original, accelerate(lambda *args: fallbacks.append(args) or original(*args), function, builtin), fallbacks


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error)


class Defaulting(dict):
    def get(self, key, default):
        return 5


VALUES = [
    0,
    1,
    5,
    True,
    1.0,
    math.nan,
    None,
    "a",
    (1, 2),
    [1, 2],
    {},
    {"a": 5},
    Defaulting(),
    types.SimpleNamespace(a=5),
]
GUARDS = [
    ["type(x) is int and x == (1)"],
    ["x is None or y is not None and not x"],
    ["x == x", "x != y"],
    ["x < y or x >= 5"],
    ["0 < x and x <= y"],
    ["v = x.get('a', y)", "v is five"],
    ["v = x.a", "v == y"],
    ["v = x[y]", "not (v is None or v == 2)"],
    ["v = x[slice(1)]", "len(v) == 1", "tuple(x) == (1, 2)"],
    ["(y, 5).count(x)"],
    ["(x - (y + 1)) % 3 == 0", "(x, y) != (1, 0)"],
    ["max(x) == 2", "x.count(y)"],
]


@pytest.mark.parametrize("conditions", GUARDS, ids="; ".join)
def test_native_guards_pass_exactly_when_python_does(conditions):
    original, fast, fallbacks = both(conditions, five=5)
    hits = 0
    for x in VALUES:
        for y in VALUES:
            fallbacks.clear()
            expected = outcome(original, x, y)
            hit = isinstance(expected, tuple) and expected[0] == "hit"
            assert outcome(fast, x, y) == expected
            assert len(fallbacks) == isinstance(expected, Miss)  # an error is raised at once
            hits += hit
    assert 0 < hits < len(VALUES) ** 2


TENSOR = [
    "x.dtype is float32",
    "x.is_cpu and x.layout is strided",
    "not x.is_nested and not x.is_neg()",
    "x.shape == (2, 3)",
    "x.stride() == (3, 1)",
    "not x.requires_grad",
]


class Lying(torch.Tensor):
    shape = (9, 9)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.int(),
        lambda x: x.to("meta"),
        lambda x: x.to_sparse(),
        lambda x: x._neg_view(),
        lambda x: x[:1],
        lambda x: x[None],
        lambda x: x.unsqueeze_(2),
        lambda x: x.as_strided_((2, 3), (1, 2)),
        lambda x: x.requires_grad_(),
        lambda x: x.as_subclass(Lying),
        lambda x: x.view(2, 3, *[1] * 9),
        lambda x: "no tensor",
    ],
)
def test_remembered_metadata_never_hides_a_change(change):
    original, fast, fallbacks = both(TENSOR, float32=torch.float32, strided=torch.strided)
    x = torch.zeros(2, 3)
    assert [fast(x, None)[0] for _ in range(3)] == ["hit"] * 3
    assert not fallbacks
    changed = change(x)
    assert outcome(fast, changed, None) == outcome(original, changed, None)
    assert len(fallbacks) == isinstance(changed, torch.Tensor)


def test_remembered_metadata_is_not_read_again():
    _, fast, _ = both(TENSOR[3:5])
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args)

    tensors = [torch.zeros(2, 3) for _ in range(3)]
    with Watching():
        assert [fast(x, None)[0] for x in tensors] == ["hit"] * 3
    assert len(seen) == 2


def test_no_reference_is_gained_or_lost():
    held, default = object(), object()
    _, fast, fallbacks = both(["v = x.get('a', y)", "v is held", "x['a'] == held", "x['b']"], held=held)
    cases = [{"a": held, "b": 1}, {"a": held, "b": 0}, {"a": held}, {}]
    before = [sys.getrefcount(each) for each in (held, default, *cases)]
    for _ in range(50):
        [outcome(fast, case, default) for case in cases]
    fallbacks.clear()
    assert [sys.getrefcount(each) for each in (held, default, *cases)] == before


def test_an_interrupt_is_not_swallowed():
    def interrupt():
        raise KeyboardInterrupt

    _, fast, fallbacks = both(["x()"])
    with pytest.raises(KeyboardInterrupt):
        fast(interrupt, None)
    assert not fallbacks
