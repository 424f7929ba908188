"""Translates straight-line Python, made of assignments and conditions, into instructions for the native checker."""

import array
import ast
import builtins
import ctypes
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.devices.cpu.checks import machine
from firesteel.devices.cpu.checks.machine import Op
from firesteel.torch_private import tensor_state

_COMPARISONS: dict[type, int] = {ast.Lt: 0, ast.LtE: 1, ast.Eq: 2, ast.NotEq: 3, ast.Gt: 4, ast.GtE: 5}
# What a tensor's dispatch keys, dtype, device, sizes and strides settle.
_METADATA = frozenset("dtype device layout is_cpu is_cuda is_nested is_neg is_conj shape size stride dim ndim".split())
# A memo holds the keys, and matches only a tensor whose storage is large enough.
_METADATA_FUNCTIONS = (tensor_state.key_bits, tensor_state.has_memory)
_PLAIN_SYNTAX = (ast.Constant, ast.Tuple, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Subscript)


@dataclass(eq=False)
class _Label:
    place: int = machine.REJECT


class Program:
    """Names that are not assigned are looked up in `namespace` now, once."""

    def __init__(self, parameters: Sequence[str], namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.variables = {name: 8 * position + 1 for position, name in enumerate(parameters)}
        self._parameters = self._registers = len(parameters)
        self._words: list[int | _Label] = [0] * machine.HEADER_WORDS
        self._kept: list[object] = []
        self._widest = 0
        self._reject = _Label()

    def assign(self, name: str, expression: ast.expr) -> None:
        self.variables[name] = self._value(expression)

    def require(self, conditions: Sequence[ast.expr]) -> None:
        """Conditions on one tensor's metadata are skipped while that stays as it was when they last held."""
        for name, group in itertools.groupby(conditions, self._described_tensor):
            members, done, unknown = list(group), _Label(), _Label()
            memoised = name is not None and any(_mentions(member, "stride") for member in members)
            if memoised:
                memo = (ctypes.c_int64 * machine.MEMO_WORDS)()
                self._kept.append(memo)
                classes = map(self._constant, (torch.Tensor, torch.nn.Parameter))
                operands = [self.variables[str(name)], ctypes.addressof(memo), *classes]
                self._emit(Op.SAME_TENSOR, operands, done, unknown)
                self._mark(unknown)
            for member in members:
                passed = _Label()
                self._test(member, passed, self._reject)
                self._mark(passed)
            if memoised:
                self._emit(Op.REMEMBER_TENSOR, operands, done, done)
                self._mark(done)

    def finish(
        self, wanted: Iterable[str], builtin: Callable[..., Callable[..., Any]]
    ) -> Callable[..., tuple[Any, ...] | None]:
        """A builtin that takes the parameters, and returns the wanted variables if every condition holds."""
        self._read(Op.TUPLE, [self.variables[name] for name in wanted], _Label(machine.ACCEPT))
        self._words[: machine.HEADER_WORDS] = self._parameters, self._registers, self._widest
        table = array.array("q", [word.place if isinstance(word, _Label) else word for word in self._words])
        return builtin(machine.entry(), (table.tobytes(), self._kept))

    def _described_tensor(self, condition: ast.expr) -> str | None:
        """The variable, if the condition looks at nothing but the metadata of one."""
        subjects: set[str] = set()

        def is_plain(node: ast.AST) -> bool:
            match node:
                case ast.Attribute(ast.Name(name), attribute) if attribute in _METADATA and name in self.variables:
                    subjects.add(name)
                    return True
                case ast.Call(ast.Attribute() as method, arguments, []):
                    return is_plain(method) and all(map(is_plain, arguments))
                case ast.Call(ast.Name(function), [ast.Name(name)], []) if name in self.variables:
                    subjects.add(name)
                    known = None if function in self.variables else self.namespace.get(function)
                    return any(known is each for each in _METADATA_FUNCTIONS)
                case ast.Name(name):
                    constants = (torch.dtype, torch.layout, torch.device)
                    return name not in self.variables and isinstance(self.namespace.get(name), constants)
            parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
            return isinstance(node, _PLAIN_SYNTAX) and all(map(is_plain, parts))

        return subjects.pop() if is_plain(condition) and len(subjects) == 1 else None

    def _mark(self, label: _Label) -> None:
        label.place = len(self._words)

    def _emit(self, op: Op, operands: Sequence[int], then: _Label, otherwise: _Label, register: int = 0) -> None:
        self._words += [op, register, then, otherwise, len(operands), *operands]
        self._widest = max(self._widest, len(operands))

    def _read(self, op: Op, operands: Sequence[int], then: _Label | None = None) -> int:
        register, following = self._registers, _Label()
        self._registers += 1
        self._emit(op, operands, then or following, self._reject, register)
        self._mark(following)
        return 8 * register + 1

    def _constant(self, value: object) -> int:
        self._kept.append(sys.intern(value) if type(value) is str else value)
        return id(self._kept[-1])

    def _global(self, name: str) -> object:
        return self.namespace[name] if name in self.namespace else getattr(builtins, name)

    def _value(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(value):
                return self._constant(value)
            case ast.Name(name) if name in self.variables:
                return self.variables[name]
            case ast.Name(name):
                self._kept.append(self._global(name))
                return id(self._kept[-1])
            case ast.Tuple(items) if all(isinstance(item, ast.Constant) for item in items):
                return self._constant(ast.literal_eval(node))
            case ast.Attribute(owner, name):
                return self._read(Op.ATTRIBUTE, [self._value(owner), self._constant(name)])
            case ast.Subscript(owner, ast.Constant() | ast.Name() as key):
                return self._read(Op.ITEM, [self._value(owner), self._value(key)])
            case ast.Call(function, arguments, []) if not any(isinstance(each, ast.Starred) for each in arguments):
                if not isinstance(function, ast.Attribute):
                    return self._read(Op.CALL, [self._value(each) for each in (function, *arguments)])
                op = Op.GET if function.attr == "get" and len(arguments) == 2 else Op.METHOD
                return self._read(op, [self._constant(function.attr), *map(self._value, (function.value, *arguments))])
        names = sorted({each.id for each in ast.walk(node) if isinstance(each, ast.Name)} & self.variables.keys())
        function = eval(f"lambda {', '.join(names)}: ({ast.unparse(node)})", self.namespace)
        return self._read(Op.CALL, [self._constant(function), *(self.variables[name] for name in names)])

    def _test(self, node: ast.expr, then: _Label, otherwise: _Label) -> None:
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                self._test(operand, otherwise, then)
            case ast.BoolOp(operator, [*leading, last]):
                for part in leading:
                    undecided = _Label()
                    self._test(part, *((undecided, otherwise) if isinstance(operator, ast.And) else (then, undecided)))
                    self._mark(undecided)
                self._test(last, then, otherwise)
            case ast.Compare(left, [ast.IsNot()], [right]):
                self._test(ast.Compare(left, [ast.Is()], [right]), otherwise, then)
            case ast.Compare(ast.Call(ast.Name("type"), [subject], []), [ast.Is()], [right]) if self._is_builtin(
                "type"
            ):
                self._emit(Op.TYPE_IS, [self._value(subject), self._value(right)], then, otherwise)
            case ast.Compare(left, [ast.Is()], [right]):
                self._emit(Op.IS, [self._value(left), self._value(right)], then, otherwise)
            case ast.Compare(left, [operator], [right]) if type(operator) in _COMPARISONS:
                operands = [self._value(left), self._value(right)]
                self._emit(Op.COMPARE, operands, then, otherwise, _COMPARISONS[type(operator)])
            case _:
                self._emit(Op.TRUE, [self._value(node)], then, otherwise)

    def _is_builtin(self, name: str) -> bool:
        return name not in self.variables and name not in self.namespace


def _mentions(node: ast.expr, attribute: str) -> bool:
    return any(isinstance(each, ast.Attribute) and each.attr == attribute for each in ast.walk(node))
