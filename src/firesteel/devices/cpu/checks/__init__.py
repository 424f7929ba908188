"""Makes a guarded function faster by taking its leading steps in native code."""

from collections.abc import Callable
from typing import Any

from firesteel.core.emitter import Emitter, define
from firesteel.core.guards import GuardedFunction
from firesteel.devices.cpu.checks.program import CheckProgram


def accelerate(run: Callable[..., Any], function: GuardedFunction, builtin: Callable[..., Any]) -> Callable[..., Any]:
    """An equivalent of `run`, which was defined from `function`.

    Steps have no effects, so whenever the native check does not pass, `run` starts from the top and finds out why.
    """
    program = CheckProgram(function.parameters, function.steps[: function.leading])
    emitter = Emitter("k", **function.constants, _check=program.finish(function.results, builtin), _original=run)
    listed = ", ".join(function.parameters)
    entry = [
        f"if (_found := _check({listed})) is None: return _original({listed})",
        f"[{', '.join(function.results)}] = _found",
        "del _found",
    ]
    return define(emitter.function("segment", function.parameters, [*entry, *function.body]))
