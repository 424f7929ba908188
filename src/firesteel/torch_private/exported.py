"""The parts of an `ExportedProgram` that PyTorch has no public way to make."""

import copy
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export.dynamic_shapes import _DerivedDim, _DimHint, _StaticDim
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

__all__ = ["Restater", "ValueRanges", "int_oo", "pytree"]

DerivedDim, DimHint, StaticDim = _DerivedDim, _DimHint, _StaticDim
MODULE_CALL = torch.nn.Module._call_impl.__code__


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
        self._mode = FakeTensorMode(shape_env=self.environment, allow_non_fake_inputs=True, export=True)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self, value))
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return type(value)(SymNode(value.node.expr, self.environment, value.node.pytype, value.node.hint))
        if not isinstance(value, torch.Tensor):
            return value
        size, stride = self(tuple(value.shape)), self(value.stride())
        with self._mode, self.environment.suppress_guards():
            return torch.empty_strided(size, stride, dtype=value.dtype, device=value.device)
