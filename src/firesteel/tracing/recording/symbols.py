"""Symbolic numbers: where each comes from, how the graph computes it, and what has been assumed about it.

Integer arithmetic is sympy's, so that sizes can be compared. Anything else is a node with a symbol of its own, because
algebra would change the rounding of floats. An integer whose expression grows large gets a symbol of its own too.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from firesteel.core.expressions import INFIX, Binding, Expression, Operation, call, expression_of
from firesteel.core.guards import Condition, attempt
from firesteel.core.layout import Spec
from firesteel.core.size import SYMBOLIC
from firesteel.core.trees import leaves
from firesteel.torch_private import symbolic
from firesteel.torch_private.sizes import expression_of as sympy_of
from firesteel.torch_private.sizes import hint_of, python_type_of
from firesteel.tracing.recording.errors import GUESS, Unsupported
from firesteel.tracing.recording.tape import Node, Tape

aten = torch.ops.aten

_EXACT_ON_INTEGERS: dict[object, Callable[..., object]] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.neg, operator.pos, operator.index)},
    **{op: op for op in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)},
    **{op: lambda n: n for op in (torch.sym_int, math.floor, math.ceil, math.trunc, operator.index)},
    torch.sym_min: torch.sym_min,
    torch.sym_max: torch.sym_max,
}
_IN_GRAPH: dict[Any, Any] = {
    min: torch.sym_min,
    max: torch.sym_max,
    int: torch.sym_int,
    float: torch.sym_float,
    abs: operator.abs,
    pow: operator.pow,
    operator.not_: torch.sym_not,
    **{
        getattr(operator, f"i{name}"): getattr(operator, f"__{name}__")
        for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()
    },
}
_INFIX = {function: symbol for symbol, function in INFIX.items()}
_ERRORS = (ArithmeticError, ValueError, TypeError)  # Conditions must not raise, so NaN stands for these.
_COMPLAINTS = ("with symbolic sizes", "only concrete integers", "but got SymInt", "Expected Int but got", "isIntList")


class Symbols:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.env = symbolic.Environment(self._assume, self._guess)
        self.bindings: dict[Any, Node] = {}
        self._sources: dict[Any, Expression] = {}  # for the symbols that the inputs alone determine
        self._nodes: dict[Any, Node] = {}
        self._derived: dict[Any, tuple[Node, Any]] = {}
        self._abbreviations: dict[Any, Any] = {}
        self._branch_facts: list[Any] = []
        self._pinned: list[tuple[Expression, float]] = []
        self._symbols_seen = 0
        self._message: str | None = None
        self._deciding = False
        self.decided: set[Any] = set()  # what the program's Python has asked, even if the answer needed no guard

    def add_input(self, value: int | float, read: Expression, path: str, *, is_size: bool) -> tuple[Any, Node]:
        """A symbol, and its placeholder, for the number that conditions find by `read` and generated code at `path`."""
        number = self._backed(value, read, is_size)
        node = self.tape.placeholder(number, path)
        if isinstance(number, SYMBOLIC):
            self.bindings[sympy_of(number)] = node
        return number, node

    def _backed(self, value: int | float, source: Expression, is_size: bool = False) -> Any:
        if not -(2**63) < value < 2**63 and (type(value) is int or not math.isfinite(value)):
            self._pinned.append((source, value))
            return value
        number = self.env.backed(value, is_size)
        self._sources[sympy_of(number)] = source
        return number

    def node(self, number: Any) -> Any:
        """The node that computes a symbolic number, or its value if it has only one."""
        known = self._node(sympy_of(number))
        return known if type(known) is Node else python_type_of(number)(known)

    def _node(self, expr: Any) -> Any:
        if (constant := symbolic.constant_of(expr)) is not None:
            return constant
        known = self.bindings.get(expr) or self._nodes.get(expr)
        if known is not None and (known.block.open or expr.is_Symbol):
            return known
        function, parts = symbolic.operands_of(expr)
        if function is None:
            raise Unsupported("unsupported-operator", f"the size {expr} cannot be computed in the graph")
        kind = symbolic.kind_of(expr)
        if len(parts) > 2 and function is not torch.sym_ite:
            parts = (expr.func(*parts[:-1]), parts[-1])
        node = self.tape.append(function, tuple(map(self._node, parts)), {}, self.env.wrap(expr, kind))
        self._nodes[expr] = node
        return node

    def bind_results(self, node: Node, *, always: bool = False) -> None:
        """Notes where the graph finds each symbol that first appears in the results of `node`."""
        if len(self.env.var_to_range) == self._symbols_seen and not always:
            return
        self._symbols_seen = len(self.env.var_to_range)
        if not self.unbound(node.result):
            return
        for part in leaves(self.tape.unpack(node)):
            result = part and part.result
            if isinstance(result, SYMBOLIC):
                self.bind(result, part)
            elif type(result) is Spec:
                for op, numbers in ((aten.sym_size.int, result.sizes), (aten.sym_stride.int, result.strides)):
                    for dim, number in enumerate(numbers):
                        if not isinstance(number, int) and sympy_of(number) in self.unbound(number):
                            self.bind(number, self.tape.append(op, (part, dim), {}, number))

    def bind(self, number: Any, node: Node) -> None:
        expr = sympy_of(number)
        if isinstance(number, torch.SymBool) and expr.free_symbols:
            (symbol,) = expr.free_symbols
            self._nodes[expr] = node
            self.bindings[symbol] = self.tape.append(torch.sym_ite, (node, 1, 0), {}, self.env.wrap(symbol, int))
        elif expr.is_Symbol:
            self.bindings.setdefault(expr, node)

    def unbound(self, result: Any) -> set[Any]:
        return symbols_in(result) - self.bindings.keys()

    def is_backed(self, number: Any) -> bool:
        return not isinstance(number, SYMBOLIC) or all(map(self.env.is_backed, sympy_of(number).free_symbols))

    def known(self, condition: Any) -> bool:
        """Whether a condition certainly holds. It adds no guard."""
        return condition if type(condition) is bool else symbolic.known_true(condition)

    def arithmetic(self, op: Any, *given: Any) -> Any:
        args = tuple(map(_plain_if_known, given))
        if not any(isinstance(a, SYMBOLIC) for a in args):
            return op(*args)
        if op is divmod:
            return self.arithmetic(operator.floordiv, *args), self.arithmetic(operator.mod, *args)
        if op in (min, max) and len(args) > 2:
            return functools.reduce(functools.partial(self.arithmetic, op), args)
        kinds = {_kind(a) for a in args}
        if op in (bool, operator.truth):
            return args[0] if kinds == {bool} else self.arithmetic(operator.ne, args[0], 0)
        if op is operator.not_ and kinds != {bool}:
            return self.arithmetic(operator.eq, args[0], 0)
        if op in (min, max) and len(kinds) > 1 and all(map(self.is_backed, args)):
            beats = self.arithmetic(operator.lt if op is min else operator.gt, args[1], args[0])
            return args[1] if self.decide(beats) else args[0]
        op = _IN_GRAPH.get(op, op)
        if kinds == {int}:
            if op in _EXACT_ON_INTEGERS:
                return self.bounded(_EXACT_ON_INTEGERS[op](*args))
            if op in (operator.floordiv, operator.mod) and self.known(args[0] >= 0) and self.known(args[1] > 0):
                return self.bounded(op(*args))
            if op is operator.pow and self.is_backed(args[1]):
                self.decide(args[1] >= 0)  # which decides between an int and a float
                if type(args[1]) is int and 0 <= args[1] <= 4:
                    return self.bounded(math.prod([args[0]] * args[1]))
        if kinds == {bool} and op in (operator.and_, operator.or_, torch.sym_not):
            return op(*args)
        if op is torch.sym_float and kinds == {float}:
            return args[0]
        return self.derive(op, *args)

    def bounded(self, number: Any, *, is_size: bool = False) -> Any:
        """The same number, under a symbol of its own if its expression is large.

        A step such as `n + -n % 8` mentions `n` twice, so a chain of them would double the expression each time.
        """
        if type(number) is not torch.SymInt or not symbolic.is_large(expr := sympy_of(number)):
            return number
        known = self._abbreviations.get(expr)
        if known is None or not self.bindings[sympy_of(known)].block.open:
            if self.tape.block.branch:  # The sizes of a branch's results must mean something outside it.
                return number
            operand = self._node(expr)
            known = self._abbreviations[expr] = self.env.abbreviate(expr)
            if self.is_backed(known):
                self._sources[sympy_of(known)] = Binding(f"number_{sympy_of(known)}", self._expression(expr))
            self.bind(known, self.tape.append(operator.add, (operand, 0), {}, known))
        if is_size:
            self.env.raise_lower_bound(sympy_of(known), 0)
        return known

    def derive(self, op: Any, *args: Any, least: int | None = None) -> Any:
        """A new symbol for `op` on numbers, which the graph computes as Python would."""
        operands = tuple(map(self.tape.operand, args))
        key = op, tuple((type(a), a if type(a) is Node else repr(a)) for a in operands)
        if (known := self._derived.get(key)) and known[0].block.open:
            return known[1]
        backed = all(map(self.is_backed, args))
        if backed:
            value = op(*[hint_of(a) if isinstance(a, SYMBOLIC) else a for a in args])
        else:
            samples = ([_kind(a)(sample) if isinstance(a, SYMBOLIC) else a for a in args] for sample in (1, 2.5, 0.5))
            value = next(
                (v for sample in samples if (v := attempt(op, _ERRORS, math.nan, *sample)) is not math.nan), math.nan
            )
        kind = type(value)
        if kind not in (bool, int, float):
            raise Unsupported("unsupported-operator", f"{op.__name__} of a varying number gives a {kind.__name__}")
        if backed:
            source = call(attempt, op, _ERRORS, math.nan, *map(self.expression, args))
            number = self._backed(int(value) if kind is bool else value, source)
            if not isinstance(number, SYMBOLIC):
                return number
            self.env.computed.add(sympy_of(number))
            self._sources[sympy_of(number)] = Binding(f"number_{sympy_of(number)}", source)
            number = number == 1 if kind is bool else number
        else:
            number = self.env.unbacked(kind, least)
        node = self.tape.append(op, operands, {}, number)
        self.bind(number, node)
        self._derived[key] = node, number
        return number

    def decide(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        if isinstance(number, torch.SymBool):
            for fact in self._branch_facts:
                if sympy_of(number) in (fact, ~fact):
                    return sympy_of(number) == fact
        self._deciding = True
        self.decided.add(sympy_of(number))
        try:
            return python_type_of(number)(number)
        except symbolic.GuardOnData:
            raise self.depends_on_data(sympy_of(number)) from None
        finally:
            self._deciding = False

    def _guess(self, expr: Any) -> bool | None:
        """PyTorch has shortcuts for sizes 0 and 1. The graph takes the general way, and asserts that it may.

        The assert goes in the forward if it can, since a forward that fails is run again uncompiled.
        """
        tape, symbols = self.tape, expr.free_symbols
        if self._deciding or not symbols <= self.bindings.keys():
            return None
        if (answer := self.env.for_all_larger_sizes(expr)) is None:
            return None
        block = tape.block
        if not tape.sealed and not block.branch and all(self.bindings[s].block is tape.top for s in symbols):
            tape.block, known, self._nodes = tape.top, self._nodes, {}
        else:
            known = self._nodes
        try:
            self._state(expr if answer else ~expr, GUESS)
        finally:
            tape.block, self._nodes = block, known
        return answer

    def explain(self, error: Exception) -> None:
        """Raises Unsupported in place of PyTorch's complaint that it needs a symbol's value."""
        if isinstance(error, symbolic.GuardOnData):
            raise self.depends_on_data(error.cond) from None
        if any(complaint in str(error) for complaint in _COMPLAINTS):
            reason = f"an operator cannot take sizes or numbers that vary: {str(error).splitlines()[0]}"
            raise Unsupported("needs-static-sizes" if self._sources else "unsupported-operator", reason) from None

    def depends_on_data(self, expr: Any) -> Unsupported:
        unbacked = [s for s in getattr(expr, "free_symbols", ()) if not self.env.is_backed(s) and s in self.bindings]
        origins = sorted({_origin(self.bindings[s]) for s in unbacked})
        return Unsupported(
            "data-dependent-branch",
            f"this needs a value that depends on the data in a tensor{''.join(f', from {o}' for o in origins)}",
        )

    def check(self, condition: Any, message: str) -> None:
        if self.is_backed(condition) and not self.tape.block.branch:
            if not self.decide(condition):
                raise RuntimeError(message)
        else:
            self._state(sympy_of(condition), message)

    def _state(self, expr: Any, message: str) -> None:
        self._message = message
        try:
            if not self.env.guard_or_defer_runtime_assert(expr, message):
                self.tape.append(aten._assert_scalar.default, (False, message), {}, None, effect=True)
        finally:
            self._message = None

    def _assume(self, expr: Any) -> bool:
        block, symbols = self.tape.block, expr.free_symbols
        if not symbols <= self.bindings.keys() or (all(map(self.env.is_backed, symbols)) and not block.branch):
            return True
        message = self._message or f"expected {expr}, for sizes that depend on data: {GUESS}"
        self.tape.append(aten._assert_scalar.default, (self._node(expr), message), {}, None, effect=True)
        self.tape.inference.facts += 1
        if block.branch and any(self.bindings[s].block is not block or self.env.is_backed(s) for s in symbols):
            self._branch_facts.append(expr)
            block.undo.append(self._branch_facts.pop)
            return False
        return True

    def conditions(self) -> Iterator[Condition]:
        """Everything assumed so far about the numbers that come from inputs."""
        for source, value in self._pinned:
            yield Condition(call(repr, source).equals(repr(value)), f"a number is {value}")
        for symbol, source in self._sources.items():
            if symbol.is_integer:
                for bound, relation in zip(self.env.bounds(symbol), (">=", "<=")):
                    if bound is not None:
                        yield Condition(Operation(relation, source, bound), f"a size or number {relation} {bound}")
        for guard in self.env.guards:
            if guard.expr.free_symbols:
                yield Condition(self._expression(guard.expr), f"sizes and numbers satisfy {guard.expr}")

    def expression(self, number: object) -> Expression:
        """How conditions compute a number that the inputs determine."""
        return self._expression(sympy_of(number)) if isinstance(number, SYMBOLIC) else expression_of(number)

    def _expression(self, expr: Any) -> Expression:
        if (constant := symbolic.constant_of(expr)) is not None:
            return expression_of(constant)
        if expr.is_Symbol:
            return self._sources[expr]
        function, parts = symbolic.operands_of(expr)
        if function is None:
            raise Unsupported("unsupported-operator", f"no guard can be written for {expr}")
        operands = list(map(self._expression, parts))
        if function in _INFIX:
            return functools.reduce(functools.partial(Operation, _INFIX[function]), operands)
        return call({torch.sym_max: max, torch.sym_min: min}.get(function, function), *operands)


def symbols_in(result: Any) -> set[Any]:
    found: set[Any] = set()
    for part in leaves(result):
        numbers = part.numbers() if type(part) is Spec else [part] if isinstance(part, SYMBOLIC) else ()
        for number in numbers:
            found |= sympy_of(number).free_symbols
    return found


def _kind(number: Any) -> type:
    return python_type_of(number) if isinstance(number, SYMBOLIC) else type(number)


def _plain_if_known(number: Any) -> Any:
    if isinstance(number, SYMBOLIC) and (constant := symbolic.constant_of(sympy_of(number))) is not None:
        return python_type_of(number)(constant)
    return number


def _origin(node: Node) -> str:
    """The operator that a data-dependent number comes from, and the user's line."""
    while not hasattr(node.op, "overloadpacket") or node.op in (aten.sym_size.int, aten.sym_stride.int):
        sources = [n for n in node.inputs if not isinstance(n.result, SYMBOLIC) or hint_of(n.result) is None]
        if not sources:
            break
        node = sources[0]
    name = "item" if node.op is aten._local_scalar_dense.default else getattr(node.op, "__name__", str(node.op))
    where = f" at {node.source[0]}:{node.source[1]}" if node.source else ""
    return f"`{name.split('.')[0]}`{where}"
