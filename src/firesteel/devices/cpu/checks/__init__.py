"""Makes a generated function faster by running the guards that it starts with as native code."""

import ast
import types
from collections.abc import Callable
from typing import Any

from firesteel.devices.cpu.checks.program import Program


def accelerate(function: types.FunctionType, text: str, builtin: Callable[..., Any]) -> Callable[..., Any]:
    """An equivalent of the function whose source is `text`, and whose globals never change.

    Its guards are the statements `if not condition: return ...` at its start, with the assignments between them. They
    must have no effects: whenever the native check does not pass, the original function runs from the top.
    """
    (definition,) = ast.parse(text).body
    assert isinstance(definition, ast.FunctionDef)
    parameters = [parameter.arg for parameter in definition.args.args]
    count = _leading_guards(definition.body)
    if not count:
        return function
    program = Program(parameters, function.__globals__)
    conditions: list[ast.expr] = []
    for statement in definition.body[:count]:
        match statement:
            case ast.If(ast.UnaryOp(_, condition)):
                conditions.append(condition)
            case ast.Assign([ast.Name(name)], value):
                program.require(conditions)
                conditions = []
                program.assign(name, value)
    program.require(conditions)

    rest = definition.body[count:]
    used = {node.id for statement in rest for node in ast.walk(statement) if isinstance(node, ast.Name)}
    wanted = [name for name in program.variables if name in used]
    listed = ", ".join(parameters)
    entry = (
        f"if (_found := _check({listed})) is None: return _original({listed})\n[{', '.join(wanted)}] = _found\n"
        "del _found"
    )
    definition.body = [*ast.parse(entry).body, *rest]
    scope = {**function.__globals__, "_check": program.finish(wanted, builtin), "_original": function}
    exec(compile(ast.Module([definition], []), function.__code__.co_filename, "exec"), scope)
    return scope.pop(definition.name)


def _leading_guards(body: list[ast.stmt]) -> int:
    """How many statements there are up to the last guard that only guards and assignments precede."""
    count = 0
    for position, statement in enumerate(body, 1):
        if any(isinstance(node, ast.NamedExpr) for node in ast.walk(statement)):
            break
        match statement:
            case ast.If(ast.UnaryOp(ast.Not()), [ast.Return()], []):
                count = position
            case ast.Assign([ast.Name()]):
                pass
            case _:
                break
    return count
