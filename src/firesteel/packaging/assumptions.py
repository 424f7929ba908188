"""Makes a package's stored Python test what its trace assumed, before any kernel runs.

This is done when a package is loaded, so that it holds for every file, whichever release wrote it.
"""

import ast
import re

_SYMBOL = re.compile(r"    (\w+) = (?:x\d+$|.*\bx\d+\.(?:shape|stride))")
_SIZE = re.compile(r"x(\d+)\.shape\[(\d+)\]$")
_ARITHMETIC = {"operator", "math", "Fraction", "int", "float", "bool", "abs", "min", "max", "round"}


def with_least_sizes(entry: list[str]) -> list[str]:
    """A varying size is traced as 2 or more. Adds that test for each symbol that has no lower bound of its own."""
    text = "\n".join(entry)
    names = {found[1]: found[2] for found in re.finditer(r"expect_tensor\(x(\d+), (.*), torch\.\w+, \d+\)", text)}
    tests = []
    for line in entry:
        if (symbol := _SYMBOL.match(line)) and f"if {symbol[1]} < " not in text:
            origin = line.partition(" = ")[2]
            size = _SIZE.match(origin)
            title = f"dimension {size[2]} of {ast.literal_eval(names[size[1]])}" if size else f"the size {origin}"
            tests.append(f"    if {symbol[1]} < 2: too_small({title!r}, {symbol[1]})")
    # After the lines that read the arguments, and before the tests, which may divide by a symbol.
    place = next(
        n for n, line in enumerate(entry) if n and not line.startswith("    expect_") and not _SYMBOL.match(line)
    )
    return [*entry[:place], *tests, *entry[place:]]


def with_early_assertions(source: list[str]) -> list[str]:
    """Repeats at the top of a graph each assertion that needs only the sizes of its inputs.

    A graph asserts what its export assumed at its end, when kernels have already relied on it.
    """
    if not any("raise RuntimeError" in line for line in source):
        return source
    (function,) = ast.parse("\n".join(source)).body
    assert isinstance(function, ast.FunctionDef)
    body = function.body[0].body if isinstance(function.body[0], ast.With) else function.body
    needs: dict[str, set[int]] = {name: set() for name in (*_ARITHMETIC, *(arg.arg for arg in function.args.args))}
    early: set[int] = set()
    for place, statement in enumerate(body):
        match statement:
            case ast.Assign(targets=[ast.Name(name)], value=value) if (before := _needs(value, needs)) is not None:
                needs[name] = before | {place}
            case ast.If(test=test, body=[ast.Raise()]) if (before := _needs(test, needs)) is not None:
                early |= before | {place}
    lines = [f"    {line}" for place in sorted(early) for line in ast.unparse(body[place]).splitlines()]
    return [source[0], *lines, *source[1:]]


def _needs(value: ast.expr, needs: dict[str, set[int]]) -> set[int] | None:
    """The statements that the value depends on, or None if it is more than arithmetic on the inputs' sizes."""
    found: set[int] = set()
    for node in ast.walk(value):
        match node:
            case (
                ast.Attribute(ast.Name("operator" | "math")) | ast.Attribute(attr="size" | "stride") | ast.Name("torch")
            ):
                pass
            case ast.Attribute(ast.Name("torch"), name) if name.startswith("sym_"):
                pass
            case ast.Name(name) if name in needs:
                found |= needs[name]
            case ast.Name() | ast.Attribute():
                return None
    return found
