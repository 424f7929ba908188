"""The parts of an `ExportedProgram` that PyTorch has no public way to make."""

import collections
import copy
import dataclasses
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._export.verifier import TrainingIRVerifier
from torch._guards import Source
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export.dynamic_shapes import _DerivedDim, _DimHint, _StaticDim
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from firesteel.torch_private.controls import call_module

__all__ = ["Restater", "TrainingIRVerifier", "ValueRanges", "int_oo", "pytree"]

DerivedDim, DimHint, StaticDim = _DerivedDim, _DimHint, _StaticDim
MODULE_CALL = call_module.__code__  # what a trace runs for `Module.__call__`
MODULE_CALL_BODY = torch.nn.Module._call_impl.__code__
below_autograd = torch._C._AutoDispatchBelowAutograd

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_BUILTIN_NODES = (None, tuple, list, dict, collections.OrderedDict, collections.namedtuple)
_SYMBOLIC_FUNCTIONS = (torch.sym_int, torch.sym_float, torch.sym_ite, torch.sym_max, torch.sym_min, torch.sym_not)


def differentiates() -> bool:
    """Whether autograd, in either mode, or a transform of `torch.func` is at work."""
    in_transform = torch._C._functorch.peek_interpreter_stack() is not None
    return torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0 or in_transform


def tags_new_modules(function: types.FunctionType) -> bool:
    """Once Dynamo has run in a process, `Module.__init__` calls this function, which only Dynamo depends on."""
    return (function.__module__, function.__qualname__) == ("torch._dynamo.mutation_guard", "GenerationTracker.tag")


def may_be_exported(target: object) -> bool:
    """Whether a program that calls `target` passes PyTorch's verifier, and can be saved."""
    from torch._export.serde.serialize import _SYM_OPS

    allowed = (*TrainingIRVerifier().allowed_builtin_ops(), *_SYMBOLIC_FUNCTIONS)
    is_number_function = target in allowed and target in _SYM_OPS
    return isinstance(target, torch._ops.OperatorBase) or target is operator.getitem or is_number_function


def has_only_builtins(spec: Any) -> bool:
    """Whether a pytree has none of the classes that a library registers."""
    return spec.type in _BUILTIN_NODES and all(map(has_only_builtins, spec.children()))


def outline(spec: Any, leaves: Iterator[Any]) -> Any:
    """A pytree in the form that `dynamic_shapes` describes it: a library's class is a list or dict of its children."""
    if spec.is_leaf():
        return next(leaves)
    children = [outline(child, leaves) for child in spec.children()]
    if spec.type in _BUILTIN_NODES:
        return pytree.SUPPORTED_NODES[spec.type].unflatten_fn(children, spec.context)
    return dict(zip(spec.context, children)) if issubclass(spec.type, dict) and type(spec.context) is list else children


@dataclasses.dataclass(frozen=True)
class _InputSource(Source):
    text: str

    @property
    def name(self) -> str:
        return self.text


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


class Restater:
    """Makes the trace's fakes and symbols again under PyTorch's own fake mode, which later tools will run them in."""

    def __init__(self, environment: Any) -> None:
        self.environment = ShapeEnv()
        if environment is not None:
            known = vars(environment)
            vars(self.environment).update({name: copy.copy(known[name]) for name in vars(self.environment)})
            self.environment.guards = []  # the graph asserts them
            self.environment.var_to_sources = {}
        self._mode = FakeTensorMode(shape_env=self.environment, allow_non_fake_inputs=True, export=True)

    def name_symbols(self, position: int, value: Any) -> None:
        """Says where the symbols of an input are found, for the guards that PyTorch's tools go on to add."""
        place = f"L['flat_args'][{position}]"
        numbers = {place: value}
        if isinstance(value, torch.Tensor):
            parts = {"size": value.shape, "stride": value.stride()}
            numbers = {f"{place}.{part}()[{dim}]": n for part in parts for dim, n in enumerate(parts[part])}
        for text, number in numbers.items():
            if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol:
                self.environment.var_to_sources.setdefault(number.node.expr, [_InputSource(text)])

    def result_of(self, function: Any, *args: Any) -> Any:
        """A new symbol for a function of numbers. Saved programs cannot hold every expression."""
        given = [arg.node.hint if isinstance(arg, _NUMBERS) else arg for arg in args]
        kinds = [arg.node.pytype if isinstance(arg, _NUMBERS) else type(arg) for arg in args]
        example = function(*[kind(1) if known is None else known for kind, known in zip(kinds, given)])
        if type(example) is bool:  # The loader of a saved program takes no new symbol in a condition.
            return function(*args)
        environment, kind = self.environment, float if type(example) is float else int
        if None in given:
            with environment.ignore_fresh_unbacked_symbols():
                return environment.create_unbacked_symint() if kind is int else environment.create_unbacked_symfloat()
        source = _InputSource(f"computed{len(environment.backed_var_to_val)}")
        symbol = environment.create_unspecified_symbol(example, source, DimDynamic.DYNAMIC)
        return (torch.SymInt if kind is int else torch.SymFloat)(SymNode(symbol, environment, kind, example))

    def __call__(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self, value))
        if isinstance(value, _NUMBERS):
            return type(value)(SymNode(value.node.expr, self.environment, value.node.pytype, value.node.hint))
        if not isinstance(value, torch.Tensor):
            return value
        size, stride = self(tuple(value.shape)), self(value.stride())
        with self._mode, self.environment.suppress_guards():
            return torch.empty_strided(size, stride, dtype=value.dtype, device=value.device)
