"""Parts of Python whose implementation differs between versions compile whole on each."""

import dataclasses
import enum
import functools
import itertools
import math
import operator
import sys
import threading
import typing
import warnings

import pytest
import torch

import firesteel


def since(*version):
    return lambda program: pytest.param(program, marks=pytest.mark.skipif(sys.version_info < version, reason="too new"))


@dataclasses.dataclass
class Settings:
    scale: float = 2.0
    bias: float | None = None


class Kind(enum.Flag):
    A, B = 1, 2


LOCK = threading.RLock()


def unions(x):
    options = typing.get_args(typing.Optional[int]), typing.get_origin(typing.Union[int, str])  # noqa: UP007, UP045
    return x * isinstance(1, int | None), options, int | str


def warning_filters(x):
    with warnings.catch_warnings(), LOCK:
        warnings.simplefilter("ignore")
        return x + 1


def annotations(x):
    def escapes(value: later) -> "int":  # noqa: F821
        return value

    return x * dataclasses.replace(Settings(), bias=1.0).scale, escapes(1)


def annotated_classes(x):
    return x + (Kind.A | Kind.B).value, [*Settings.__annotations__], dataclasses.asdict(Settings())


def numbers_and_slices(x):
    return x[1:3] * math.gcd(4, 6), x[None, ::2][0, :1], any(size > 2 for size in x.shape), math.isqrt(17)


def placeholders(x):
    subtract_one = functools.partial(operator.sub, functools.Placeholder, 1)
    try:
        subtract_one()
    except TypeError as error:
        return subtract_one(x), str(error)


def partial_as_method(x):
    class Scaler:
        apply = functools.partial(lambda factor, self, value: value * factor, 3)

    return Scaler().apply(x)


def strict_iterators(x):
    messages = []
    for iterator in (map(operator.mul, [x, x], [2], strict=True), itertools.batched([x, x, x], 2, strict=True)):
        try:
            list(iterator)
        except ValueError as error:
            messages.append(str(error))
    return functools.reduce(operator.add, map(operator.mul, [x], [2], strict=True), initial=x), messages


NEW = map(since(3, 14), (annotations, placeholders, partial_as_method, strict_iterators))


@pytest.mark.parametrize("program", [unions, warning_filters, annotated_classes, numbers_and_slices, *NEW])
def test_compiles_whole_and_equals_eager(program):
    x, compiled = torch.arange(4.0), firesteel.compile(program, fullgraph=True, backend="eager")
    for _ in range(2):
        assert repr(compiled(x)) == repr(program(x))
    assert firesteel.stats(compiled).compilations and not firesteel.stats(compiled).uncompiled_calls


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_a_function_that_escapes_keeps_its_annotations_lazy():
    def make(x):
        def inner(value: undefined):  # noqa: F821
            return value

        return x + 1, inner

    _, inner = firesteel.compile(make, fullgraph=True, backend="eager")(torch.ones(1))
    with pytest.raises(NameError, match="undefined"):
        _ = inner.__annotations__
