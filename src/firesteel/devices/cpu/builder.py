"""Writes LLVM IR as text, with structured control flow.

The builder does the little optimisation that our code needs, so that LLVM's slow passes need not run: it folds
trivial integer arithmetic, merges equal pure instructions and moves them out of the loops they do not depend on.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from firesteel.devices.cpu.targets import Target
from firesteel.devices.cpu.values import (
    F64,
    I1,
    I8,
    I32,
    I64,
    PTR,
    VOID,
    Index,
    IRValue,
    Operand,
    Type,
    literal,
    wrapped,
)

_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "lshr": 0, "mul": 1, "sdiv": 1, "udiv": 1}
_TRAPPING = {"sdiv", "srem", "udiv", "urem"}
_NAME = re.compile(r"%v(\d+)")


class Module:
    """Functions that are compiled together."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.builder_class = Builder
        self.declarations: dict[str, str] = {}
        self.definitions: dict[str, str] = {}

    @contextmanager
    def function(
        self, name: str, parameters: Sequence[Type], returns: Type = VOID, *, exported: bool = True
    ) -> Iterator[Builder]:
        """Defines a function, whose arguments are `builder.arguments`. Falling off its end returns zero."""
        builder = self.builder_class(self, name, parameters)
        yield builder
        builder.emit("ret void" if returns is VOID else f"ret {builder.const(returns, 0)}")
        self.define(name, returns, ", ".join(map(repr, builder.arguments)), builder.scopes[0], exported)

    def routine(self, name: str) -> AbstractContextManager[Builder]:
        """Defines `i32 name(ptr slots, ptr table)` for the driver. `builder.slot(n, type)` reads an argument."""
        return self.function(name, [PTR, PTR], I32)

    def define(self, name: str, returns: Type, parameters: str, body: _Scope, exported: bool) -> None:
        header = f"define {'' if exported else 'internal '}{returns} @{name}({parameters}) #0 {{"
        self.definitions[name] = "\n".join([header, *body.prologue, *body.lines, "}"])

    def table(self, name: str, element: Type, numbers: Sequence[float]) -> str:
        """Defines a constant array and returns its symbol, for `Builder.symbol`."""
        items = ", ".join(f"{element} {literal(element, number)}" for number in numbers)
        self.definitions[name] = f"@{name} = private constant [{len(numbers)} x {element}] [{items}], align 64"
        return name

    @property
    def imports(self) -> list[str]:
        """The symbols that the process must supply."""
        return [name for name in self.declarations if name not in self.definitions and not name.startswith("llvm.")]

    def __str__(self) -> str:
        declared = [text for name, text in self.declarations.items() if name not in self.definitions]
        width = self.target.vector_bits
        attributes = f'nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        # The loader reserves room for its table of imported addresses only in an object that has writable data.
        head = [f'target triple = "{self.target.triple}"', "@writable = global i64 1"]
        return "\n".join([*head, *declared, *self.definitions.values(), f"attributes #0 = {{ {attributes} }}"])


@dataclass
class _Scope:
    kind: str  # "function", "loop" or "branch"
    lines: list[str] = field(default_factory=list)
    prologue: list[str] = field(default_factory=list)
    known: dict[str, IRValue] = field(default_factory=dict)


class StackVariable:
    """A mutable local, which lives in a register."""

    def __init__(self, builder: Builder, initial: IRValue) -> None:
        self.builder, self.type = builder, initial.type
        self.address = builder.allocate(initial.type, align=16)
        self.set(initial)

    def get(self) -> IRValue:
        return self.builder.effect(self.type, f"load {self.type}, {self.address}, align 1")

    def set(self, value: Operand) -> None:
        self.builder.emit(f"store {self.builder.value(value, self.type)}, {self.address}, align 1")


class Builder:
    """Writes the body of one function. A value is usable until the `with` block that it was made in ends."""

    def __init__(self, module: Module, name: str, parameters: Sequence[Type]) -> None:
        self.module, self.target, self.name = module, module.target, name
        self.scopes = [_Scope("function")]
        self._named: list[IRValue] = []
        self._labels = 0
        self.arguments = [self._fresh(type, 0) for type in parameters]

    # Instructions

    def _fresh(self, type: Type, depth: int) -> IRValue:
        self._named.append(IRValue(self, type, f"%v{len(self._named)}", depth))
        return self._named[-1]

    def emit(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    def effect(self, type: Type, text: str) -> IRValue:
        """An instruction that stays where it is written."""
        result = self._fresh(type, len(self.scopes) - 1)
        self.emit(text if type is VOID else f"{result.text} = {text}")
        return result

    def pure(self, type: Type, text: str, *operands: IRValue) -> IRValue:
        """An instruction that depends on `operands` alone and cannot trap."""
        scopes = self.scopes
        floor = max([operand.depth for operand in operands], default=0)
        depth = len(scopes) - 1
        for level in range(depth, -1, -1):
            scope = scopes[level]
            if text in scope.known:
                return scope.known[text]
            if scope.kind == "function":
                break
            if scope.kind == "loop" and level > floor:
                depth = level - 1
        result = scopes[depth].known[text] = self._fresh(type, depth)
        scopes[depth].lines.append(f"{result.text} = {text}")
        return result

    def opaque(self, value: IRValue) -> IRValue:
        """The same value, hidden from LLVM's strength reduction, which takes long over a loop with many addresses."""
        return self.effect(value.type, f"freeze {value}")

    def const(self, type: Type, number: float | Sequence[float]) -> IRValue:
        if not isinstance(number, int | float):
            return IRValue(self, type, literal(type, number), 0)
        return IRValue(self, type, literal(type, number), 0, number if type.is_float else wrapped(type, number))

    def value(self, operand: Operand, type: Type | None = None) -> IRValue:
        """`operand` as a value of `type`; without one, Python numbers are 64 bits wide."""
        if not isinstance(operand, IRValue):
            return self.const(type or (F64 if isinstance(operand, float) else I64), operand)
        if type is None or operand.type is type:
            return operand
        if operand.type.element is not type.element:
            raise TypeError(f"expected {type}, got {operand}")
        return operand.splat(type.lanes)

    def unify(self, *operands: Operand, lanes: int = 1) -> list[IRValue]:
        """The operands in one type, with at least `lanes` lanes."""
        type = None
        for operand in operands:
            if isinstance(operand, IRValue) and (type is None or operand.type.lanes > type.lanes):
                type = operand.type
        type = type or self.value(operands[0]).type
        return [self.value(operand, type if type.lanes >= lanes else type[lanes]) for operand in operands]

    def binary(self, opcode: str, left: Operand, right: Operand) -> IRValue:
        """Any two-operand LLVM instruction; "add", "sub" and "mul" serve floats too."""
        left, right = self.unify(left, right)
        if left.type.is_float:
            opcode = "f" + opcode if opcode in _FOLDS else opcode
        elif opcode in _FOLDS and left.constant is not None and right.constant is not None:
            return self.const(left.type, _FOLDS[opcode](left.constant, right.constant))
        elif opcode in _TRAPPING and (left.constant or -1) > 0 and (right.constant or -1) > 0:
            return self.const(left.type, divmod(left.constant or 0, right.constant or 1)[opcode.endswith("rem")])
        elif right.constant is not None and right.constant == _RIGHT_IDENTITY.get(opcode):
            return left
        elif opcode in ("add", "mul") and left.constant is not None:
            return self.binary(opcode, right, left)
        elif opcode == "mul" and right.constant == 0:
            return right
        text = f"{opcode} {left}, {right.text}"
        if opcode in _TRAPPING and (right.constant is None or right.constant <= 0):
            return self.effect(left.type, text)
        return self.pure(left.type, text, left, right)

    def compare(self, predicate: str, left: Operand, right: Operand) -> IRValue:
        left, right = self.unify(left, right)
        opcode = "fcmp" if left.type.is_float else "icmp"
        return self.pure(I1[left.type.lanes], f"{opcode} {predicate} {left}, {right.text}", left, right)

    def select(self, condition: IRValue, then: Operand, otherwise: Operand) -> IRValue:
        then, otherwise = self.unify(then, otherwise, lanes=condition.type.lanes)
        return self.pure(then.type, f"select {condition}, {then}, {otherwise}", condition, then, otherwise)

    def min(self, left: Operand, right: Operand) -> IRValue:
        """`left if left < right else right`, so `right` when either is NaN. One instruction on x86."""
        left, right = self.unify(left, right)
        if left.constant is not None and right.constant is not None:
            return left if left.constant < right.constant else right
        return self.select(left < right, left, right)

    def max(self, left: Operand, right: Operand) -> IRValue:
        """`left if left > right else right`, so `right` when either is NaN. One instruction on x86."""
        left, right = self.unify(left, right)
        if left.constant is not None and right.constant is not None:
            return left if left.constant > right.constant else right
        return self.select(left > right, left, right)

    def call(self, name: str, returns: Type, *operands: Operand, pure: bool = False) -> IRValue:
        """Calls an intrinsic, a function of this module, or one of libc, libm, libtorch or CPython."""
        values = [self.value(operand) for operand in operands]
        if name not in self.module.declarations:
            parameters = ", ".join(value.type.text for value in values)
            self.module.declarations[name] = f"declare {returns} @{name}({parameters}) nonlazybind"
        text = f"call {returns} @{name}({', '.join(map(repr, values))})"
        return self.pure(returns, text, *values) if pure else self.effect(returns, text)

    def call_address(self, address: IRValue, returns: Type, *operands: IRValue) -> IRValue:
        return self.effect(returns, f"call {returns} {address.text}({', '.join(map(repr, operands))})")

    def intrinsic(self, name: str, *operands: Operand) -> IRValue:
        """`llvm.<name>` on operands and a result of one type: "sqrt", "floor", "copysign", "smin" and so on."""
        values = self.unify(*operands)
        return self.call(f"llvm.{name}.{values[0].type.suffix}", values[0].type, *values, pure=True)

    def fma(self, left: Operand, right: Operand, addend: Operand) -> IRValue:
        """`left * right + addend`, rounded once. A library call on x86 before AVX2."""
        return self.intrinsic("fma", left, right, addend)

    def muladd(self, left: Operand, right: Operand, addend: Operand) -> IRValue:
        """`left * right + addend`, rounded once or twice, whichever is faster."""
        return self.intrinsic("fmuladd", left, right, addend)

    def symbol(self, name: str) -> IRValue:
        """The address of a function or table of this module, or of data in the process."""
        self.module.declarations.setdefault(name, f"@{name} = external global i8")
        return IRValue(self, PTR, f"@{name}", 0)

    # Memory. An index counts elements of the type accessed.

    def slot(self, position: int, type: Type = I64) -> IRValue:
        """An argument of a routine: `PTR`, `I64` or `F64`."""
        return self.load(type, self.arguments[0], position)

    def allocate(self, type: Type, count: int = 1, align: int = 64) -> IRValue:
        """Stack memory of the running function, so each thread of a parallel region has its own."""
        depth = max(level for level, scope in enumerate(self.scopes) if scope.kind == "function")
        result = self._fresh(PTR, depth)
        self.scopes[depth].prologue.append(f"{result.text} = alloca {type}, i32 {count}, align {align}")
        return result

    def variable(self, initial: Operand, type: Type | None = None) -> StackVariable:
        return StackVariable(self, self.value(initial, type))

    def offset(self, pointer: IRValue, element: Type, index: Index) -> IRValue:
        index = self.value(index)
        if index.constant == 0 and index.type.lanes == 1:
            return pointer
        lanes = max(pointer.type.lanes, index.type.lanes)
        return self.pure(PTR[lanes], f"getelementptr {element.element}, {pointer}, {index}", pointer, index)

    def load(self, type: Type, pointer: IRValue, index: Index = 0) -> IRValue:
        return self.effect(type, f"load {type}, {self.offset(pointer, type, index)}, align {type.bits // 8}")

    def store(self, value: IRValue, pointer: IRValue, index: Index = 0) -> None:
        self.emit(f"store {value}, {self.offset(pointer, value.type, index)}, align {value.type.bits // 8}")

    def stream(self, value: IRValue, pointer: IRValue) -> None:
        """A store past the caches, to an address aligned to a register. Other threads see it after a `fence`."""
        self.module.definitions["!0"] = "!0 = !{i32 1}"
        self.emit(f"store {value}, {pointer}, align {self.target.vector_bits // 8}, !nontemporal !0")

    def fence(self) -> None:
        self.emit("fence seq_cst")

    def prefetch(self, pointer: IRValue, locality: int = 3) -> None:
        """Asks for a cache line: into the first level at locality 3, the second at 2. Any address is safe."""
        self.call("llvm.prefetch.p0", VOID, pointer, *(self.const(I32, flag) for flag in (0, locality, 1)))

    def copy(self, destination: IRValue, source: IRValue, size: Index) -> None:
        self.call("llvm.memcpy.p0.p0.i64", VOID, destination, source, size, self.const(I1, 0))

    def clear(self, destination: IRValue, size: Index) -> None:
        self.call("llvm.memset.p0.i64", VOID, destination, self.const(I8, 0), size, self.const(I1, 0))

    def atomic(self, operation: str, pointer: IRValue, value: IRValue) -> IRValue:
        """A relaxed "add", "max", "umax", "xchg" and so on; returns what was there."""
        return self.effect(value.type, f"atomicrmw {operation} {pointer}, {value} monotonic")

    # Control flow

    def _label(self) -> str:
        self._labels += 1
        return f"b{self._labels}"

    @contextmanager
    def _nested(self, kind: str) -> Iterator[None]:
        """Holds a region's lines back until it ends, so that code can still be added in front of it."""
        self.scopes.append(_Scope(kind))
        yield
        lines = self.scopes.pop().lines
        self.scopes[-1].lines += lines

    @contextmanager
    def when(self, condition: IRValue | bool) -> Iterator[None]:
        then, after = self._label(), self._label()
        with self._nested("branch"):
            self.emit(f"br {self.value(condition, I1)}, label %{then}, label %{after}\n{then}:")
            yield
            self.emit(f"br label %{after}\n{after}:")

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[IRValue]:
        """`for index in range(start, stop, step)`, with a positive step."""
        start, stop, step = self.unify(start, stop, step)
        first, last, stride = start.constant, stop.constant, step.constant
        static = first is not None and last is not None and first < last
        if first is not None and last is not None and stride is not None and first < last <= first + stride:
            yield start
            return
        before, body, latch, after = (self._label() for _ in range(4))
        entered = self.const(I1, 1) if static else start < stop
        with self._nested("loop"):
            index, following = (self._fresh(start.type, len(self.scopes) - 1) for _ in range(2))
            self.emit(f"br {entered}, label %{before}, label %{after}\n{before}:\nbr label %{body}\n{body}:")
            self.emit(f"{index.text} = phi {start.type} [{start.text}, %{before}], [{following.text}, %{latch}]")
            yield index
            self.emit(f"br label %{latch}\n{latch}:\n{following.text} = add nsw {index}, {step.text}")
            self.emit(f"br {following < stop}, label %{body}, label %{after}\n{after}:")

    @contextmanager
    def repeat_while(self, condition: Callable[[], IRValue]) -> Iterator[None]:
        test, body, after = (self._label() for _ in range(3))
        with self._nested("loop"):
            self.emit(f"br label %{test}\n{test}:")
            self.emit(f"br {condition()}, label %{body}, label %{after}\n{body}:")
            yield
            self.emit(f"br label %{test}\n{after}:")

    def switch(self, subject: IRValue, cases: Sequence[int]) -> Iterator[int]:
        """Used in a `for` statement, whose body writes the code of each case."""
        labels, after = {case: self._label() for case in cases}, self._label()
        table = " ".join(f"{self.const(subject.type, case)}, label %{label}" for case, label in labels.items())
        self.emit(f"switch {subject}, label %{after} [{table}]")
        for case, label in labels.items():
            with self._nested("branch"):
                self.emit(f"{label}:")
                yield case
                self.emit(f"br label %{after}")
        self.emit(f"{after}:")

    def ret(self, value: IRValue | None = None) -> None:
        self.emit(f"ret {'void' if value is None else value}\n{self._label()}:")

    @contextmanager
    def parallel(self, count: Index, grain: Index = 1) -> Iterator[tuple[IRValue, IRValue]]:
        """Runs the block on `(begin, end)` pieces of `range(count)`, which threads take as they come free.

        One thread may run them all, so none may wait for another. No more than `ceil(count / grain)` threads take part.
        Values made outside the block can be used inside it.
        """
        count, grain = self.unify(count, grain)
        name, outside = f"{self.name}.{self._label()}", len(self._named)
        self.scopes.append(_Scope("function"))
        begin, end = (self._fresh(I64, len(self.scopes) - 1) for _ in range(2))
        yield begin, end
        self.emit("ret void")
        body = self.scopes.pop()
        used = sorted({int(number) for number in _NAME.findall("\n".join(body.lines))})
        captured = [self._named[number] for number in used if number < outside]
        layout = "{" + ", ".join(value.type.text for value in captured) + "}"
        closure = self.allocate(Type(layout, 0, False))
        for position, value in enumerate(captured):
            member = f"getelementptr {layout}, ptr %closure, i32 0, i32 {position}"
            body.prologue.append(f"%c{position} = {member}\n{value.text} = load {value.type}, ptr %c{position}")
            self.emit(f"store {value}, {self.effect(PTR, member.replace('%closure', closure.text))}")
        self.module.define(name, VOID, f"{begin}, {end}, ptr %closure", body, exported=False)
        self.call("firesteel_parallel_for", I32, 0, count, grain, self.symbol(name), closure)

    def thread_count(self) -> IRValue:
        """An upper bound on the threads of a parallel region started here: `torch.get_num_threads()`."""
        answer = self.allocate(I32, align=4)
        self.call("torch_get_num_threads", I32, answer)
        return self.load(I32, answer).to(I64)
