"""Where `torch.compiler` and `Module.compile` keep their state. Nothing here imports Dynamo."""

import functools
import sys
import types
from collections.abc import Callable, Container
from typing import Protocol

from torch import nn

DYNAMO_WRAPPER = "_TorchDynamoContext.__call__.<locals>.compile_wrapper"  # the code of what `torch.compile` returns
COMPILED_CALL = "_compiled_call_impl"  # If a module has this attribute, calling the module calls it.
CONSTANT_MARK = "_dynamo_marked_constant"  # what `assume_constant_result` sets on a function
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")  # in the order in which `Module.__getattr__` searches them
_loaded = sys.modules.get


class Stance(Protocol):
    stance: str
    backend: str | Callable[..., object] | None


def stance() -> Stance | None:
    """What `set_stance` has set, unless that is the default."""
    found = getattr(_loaded("torch._dynamo.eval_frame"), "_stance", None)
    return None if found is None or (found.stance == "default" and found.backend is None) else found


def recompile_limit() -> int | None:
    return getattr(_loaded("torch._dynamo.config"), "recompile_limit", None)


def allowed_in_graph() -> Container[int]:
    """The ids of the callables that `allow_in_graph` was given."""
    allowed = getattr(_loaded("torch._dynamo.trace_rules"), "_allowed_callable_ids", None)
    return allowed and allowed.function_ids or ()


def call_module(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Runs a module's hooks and `forward`, whether or not it has a `COMPILED_CALL`."""
    return module._call_impl(*args, **kwargs)


@functools.cache
def searches_member_tables(code: types.CodeType) -> bool:
    """Whether the code of `Module.__getattr__` names nothing else, as a later version of PyTorch might."""
    words = [constant for constant in code.co_consts if type(constant) is str and constant.isidentifier()]
    return words == [*MEMBER_TABLES] and code.co_names == ("__dict__", "AttributeError", "type", "__name__")


def calling_module() -> nn.Module | None:
    """From within a `COMPILED_CALL`, the module that called it; None if our interpreter is running that call."""
    frame = sys._getframe(2)
    return frame.f_locals["self"] if frame.f_code is nn.Module._wrapped_call_impl.__code__ else None


def module_tree(root: nn.Module) -> dict[int, nn.Module]:
    """`root.modules()` by id, in a fraction of its time."""
    found: dict[int, nn.Module] = {}
    pending: list[nn.Module | None] = [root]
    while pending:
        if (module := pending.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            pending += vars(module)["_modules"].values()
    return found
