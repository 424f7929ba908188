"""Translates the steps of a guarded function into instructions for the native checker."""

import array
import ctypes
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from firesteel.core.emitter import Emitter
from firesteel.core.expressions import INFIX, Binding, Expression, Literal, Operation, Reference, to_python
from firesteel.core.guards import Guard
from firesteel.devices.cpu.checks import machine
from firesteel.devices.cpu.checks.machine import Op
from firesteel.torch_private import tensor_state

_COMPARISONS = ("<", "<=", "==", "!=", ">", ">=")  # in the order of CPython's numbers for them
_READS = {"attribute": Op.ATTRIBUTE, "item": Op.ITEM, "call": Op.CALL, "tuple": Op.TUPLE}
# What a tensor's dispatch keys, dtype, device, sizes and strides settle.
_METADATA = frozenset("dtype device layout is_cpu is_cuda is_nested is_neg is_conj shape size stride dim ndim".split())
# A memo holds the keys, and matches only a tensor whose storage is large enough.
_METADATA_FUNCTIONS = (tensor_state.key_bits, tensor_state.has_memory)


@dataclass(eq=False)
class _JumpTarget:
    place: int = machine.REJECT


class CheckProgram:
    """The table of instructions that takes `steps`. Each variable stands for the operand that holds its value."""

    def __init__(self, parameters: Sequence[str], steps: Iterable[Binding | Guard]) -> None:
        self.variables = {name: 8 * position + 1 for position, name in enumerate(parameters)}
        self._parameters = self._registers = len(parameters)
        self._words: list[int | _JumpTarget] = [0] * machine.HEADER_WORDS
        self._memos: dict[tuple[str, ...], ctypes.Array[ctypes.c_int64]] = {}
        self._names = Emitter()
        self._kept: list[object] = [self._memos]
        self._widest = 0
        self._reject = _JumpTarget()
        tests: list[Expression] = []
        for step in steps:
            if isinstance(step, Guard):
                tests.append(step.test)
            elif step.definition is not None:
                self._require(tests)
                tests.clear()
                self.variables[step.name] = self._value(step.definition)
        self._require(tests)

    def _require(self, conditions: Sequence[Expression]) -> None:
        """Conditions on one tensor's metadata are skipped while that stays as it was when they last held.

        Tensors with the same conditions share a memo, so of a cache that has just grown only the first is tested.
        """
        for name, group in itertools.groupby(conditions, _described_tensor):
            members, done, unknown = list(group), _JumpTarget(), _JumpTarget()
            memoised = name is not None and any(_mentions(member, "stride") for member in members)
            if memoised:
                form = tuple(to_python(member, self._names, {str(name): "_"}) for member in members)
                memo = self._memos.setdefault(form, (ctypes.c_int64 * machine.MEMO_WORDS)())
                classes = map(self._constant, (torch.Tensor, torch.nn.Parameter))
                operands = [self.variables[str(name)], ctypes.addressof(memo), *classes]
                self._emit(Op.SAME_TENSOR, operands, done, unknown)
                self._mark(unknown)
            for member in members:
                passed = _JumpTarget()
                self._test(member, passed, self._reject)
                self._mark(passed)
            if memoised:
                self._emit(Op.REMEMBER_TENSOR, operands, done, done)
                self._mark(done)

    def finish(
        self, wanted: Iterable[str], builtin: Callable[..., Callable[..., Any]]
    ) -> Callable[..., tuple[Any, ...] | None]:
        """A builtin that takes the parameters, and returns the wanted variables if every condition holds."""
        self._read(Op.TUPLE, [self.variables[name] for name in wanted], _JumpTarget(machine.ACCEPT))
        self._words[: machine.HEADER_WORDS] = self._parameters, self._registers, self._widest
        table = array.array("q", [word.place if isinstance(word, _JumpTarget) else word for word in self._words])
        return builtin(machine.entry(), (table.tobytes(), self._kept))

    def _mark(self, label: _JumpTarget) -> None:
        label.place = len(self._words)

    def _emit(
        self, op: Op, operands: Sequence[int], then: _JumpTarget, otherwise: _JumpTarget, register: int = 0
    ) -> None:
        self._words += [op, register, then, otherwise, len(operands), *operands]
        self._widest = max(self._widest, len(operands))

    def _read(self, op: Op, operands: Sequence[int], then: _JumpTarget | None = None) -> int:
        register, following = self._registers, _JumpTarget()
        self._registers += 1
        self._emit(op, operands, then or following, self._reject, register)
        self._mark(following)
        return 8 * register + 1

    def _constant(self, value: object) -> int:
        self._kept.append(value)
        return id(value)

    def _value(self, node: Expression) -> int:
        match node:
            case Literal(value):
                return self._constant(sys.intern(value) if type(value) is str else value)
            case Reference(value):
                return self._constant(value)
            case Binding(name):
                return self.variables[name]
            case Operation("call", (Operation("attribute", (owner, Literal(name) as method)), *arguments)):
                op = Op.GET if name == "get" and len(arguments) == 2 else Op.METHOD
                return self._read(op, [*map(self._value, (method, owner, *arguments))])
            case Operation(kind, operands) if kind in _READS:
                return self._read(_READS[kind], [*map(self._value, operands)])
            case Operation(kind, operands) if kind in INFIX:
                return self._read(Op.CALL, [self._constant(INFIX[kind]), *map(self._value, operands)])
        raise ValueError(f"{node} can be tested, but not used as a value")

    def _test(self, node: Expression, then: _JumpTarget, otherwise: _JumpTarget) -> None:
        match node:
            case Operation("not", (operand,)):
                self._test(operand, otherwise, then)
            case Operation("and" | "or" as kind, (*leading, last)):
                for part in leading:
                    undecided = _JumpTarget()
                    self._test(part, *((undecided, otherwise) if kind == "and" else (then, undecided)))
                    self._mark(undecided)
                self._test(last, then, otherwise)
            case Operation("is not", operands):
                self._test(Operation("is", *operands), otherwise, then)
            case Operation("is", (Operation("call", (Reference(function), subject)), right)) if function is type:
                self._emit(Op.TYPE_IS, [self._value(subject), self._value(right)], then, otherwise)
            case Operation("is", operands):
                self._emit(Op.IS, [*map(self._value, operands)], then, otherwise)
            case Operation(kind, operands) if kind in _COMPARISONS:
                self._emit(Op.COMPARE, [*map(self._value, operands)], then, otherwise, _COMPARISONS.index(kind))
            case _:
                self._emit(Op.TRUE, [self._value(node)], then, otherwise)


def _described_tensor(condition: Expression) -> str | None:
    """The variable, if the condition looks at nothing but the metadata of one."""
    subjects: set[str] = set()

    def is_plain(node: Expression) -> bool:
        match node:
            case Operation("attribute", (Binding(name), Literal(attribute))):
                subjects.add(name)
                return attribute in _METADATA
            case Operation("call", (Reference(function), Binding(name))):
                subjects.add(name)
                return any(function is each for each in _METADATA_FUNCTIONS)
            case Operation(kind, operands):
                return kind != "attribute" and all(map(is_plain, operands))
            case Reference(value):
                return type(value) in (torch.dtype, torch.layout, torch.device)
        return isinstance(node, Literal)

    return subjects.pop() if is_plain(condition) and len(subjects) == 1 else None


def _mentions(node: Expression, attribute: str) -> bool:
    if isinstance(node, Operation):
        return any(_mentions(operand, attribute) for operand in node.operands)
    return isinstance(node, Literal) and node.value == attribute
