"""Syntax whose bytecode differs between the supported versions of Python. None of this needs torch."""

import argparse
import contextlib
import dataclasses
import inspect
import pathlib
import sys
import types
import typing

import pytest

from firesteel.interpreter import SUPPORTED, Host, Machine
from firesteel.interpreter.decoding import program_of


def interpret(function, *args):
    return Machine.calling(Host(), function, args, {}).run()


def functions_in(code):
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from (constant, *functions_in(constant))


@pytest.mark.parametrize("module", [argparse, contextlib, dataclasses], ids=lambda module: module.__name__)
def test_every_synchronous_function_of_a_standard_module_is_decoded(module):
    assert SUPPORTED
    codes = [*functions_in(compile(pathlib.Path(module.__file__).read_bytes(), module.__file__, "exec"))]
    refused = [code for code in codes if not program_of(code).runnable]
    assert codes and all(code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR) for code in refused)


def annotated():
    unit = float

    def scale(value: unit, times: int = 2, *, offset: "unit" = 1) -> list[unit]:
        return value * times * unit(offset)

    @dataclasses.dataclass
    class Point:
        x: unit = 0.5

    return scale(3), scale.__annotations__, typing.get_type_hints(Point), Point().x


def shortcuts():
    rows = [[1, 2, 3], [4, 5, 6]]
    found = any(row[1:] == [5, 6] for row in rows), all(row[::-1][0] > 3 for row in rows)
    return found, tuple(row[-1] for row in rows), list(n for n in rows[0]), set(n % 2 for n in rows[1]), max(*rows[0])


def delegation():
    def inner():
        try:
            yield 1
        except KeyError:
            yield 2
        return 3

    def outer():
        with contextlib.suppress(ValueError):
            yield (yield from inner())
            raise ValueError

    generator = outer()
    first, delegate = next(generator), generator.gi_yieldfrom.__name__
    return first, delegate, generator.throw(KeyError()), inspect.getgeneratorstate(generator), list(generator)


def complaints():
    messages = []
    for value in ([1, 2, 3], iter("abc")):
        try:
            _, _ = value
        except ValueError as error:
            messages.append(str(error))
    try:
        with pathlib.PurePosixPath():
            pass
    except TypeError as error:
        messages.append(str(error))
    return messages


@pytest.mark.parametrize("program", [annotated, shortcuts, delegation, complaints])
def test_equals_python(program):
    assert program_of(program.__code__).runnable
    assert interpret(program) == program()


@pytest.mark.skipif(sys.version_info < (3, 15), reason="`lazy import` is new in Python 3.15")
def test_a_lazy_import_is_finished_where_it_is_used(tmp_path, monkeypatch):
    for name in ("lazy_one", "lazy_two"):
        (tmp_path / f"{name}.py").write_text(f"NAME = {name!r}")
    monkeypatch.syspath_prepend(tmp_path)
    module = types.ModuleType("lazy")
    exec("lazy import lazy_one\nlazy from lazy_two import NAME\nlazy import no_such_module", vars(module))
    exec("def use(): return lazy_one.NAME\ndef fail(): return no_such_module", vars(module))
    assert type(vars(module)["lazy_one"]) is type(vars(module)["NAME"]) is types.LazyImportType
    assert interpret(module.use) == "lazy_one" and interpret(lambda: module.NAME) == "lazy_two"
    with pytest.raises(ModuleNotFoundError):
        interpret(module.fail)
