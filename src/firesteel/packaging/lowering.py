"""From an exported graph to the functional form that back ends take, by recording its operators again.

An exported graph keeps operators such as `linear` and `reshape` whole, and may write in place. The recorder takes them
apart for the CPU and for the inputs' strides, exactly as it does for a compiled function.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from firesteel.core.expressions import Binding
from firesteel.core.layout import Spec
from firesteel.core.size import SYMBOLIC
from firesteel.core.trees import leaves
from firesteel.exporting.sizes import assert_guards
from firesteel.torch_private.programs import example_of, expression
from firesteel.torch_private.rewriting import Operator
from firesteel.torch_private.sizes import Expr, expression_of
from firesteel.tracing.recording import Recorder, Unsupported
from firesteel.tracing.recording.emission import emit
from firesteel.tracing.recording.memory import has_value, value_of

aten = torch.ops.aten
_OF_THE_EXAMPLE = (aten._assert_tensor_metadata.default,)  # The entry checks the arguments, which decide the rest.


@dataclass(frozen=True)
class Source:
    """An exported graph, and what a package needs of its signature."""

    module: fx.GraphModule
    values: Sequence[Any]  # for each placeholder: a fake tensor, a symbolic number or a constant
    writes: dict[int, int]  # from an output's position to that of the placeholder whose new contents it is
    ranges: dict[Expr, Any]

    @functools.cached_property
    def examples(self) -> dict[Expr, Any]:
        """The value in the export of each symbol of the inputs."""
        numbers = [number for value in self.values for number in _numbers(value) if isinstance(number, SYMBOLIC)]
        found = {symbol: example_of(n, symbol) for n in numbers for symbol in expression_of(n).free_symbols}
        return dict(sorted(found.items(), key=lambda pair: pair[0].name))

    @functools.cached_property
    def sizes(self) -> set[Expr]:
        shapes = [value.shape for value in self.values if isinstance(value, torch.Tensor)]
        return {size for shape in shapes for size in map(expression, shape) if size.is_Symbol}

    def least(self, symbol: Expr) -> int:
        """The lower bound that the program declares. A size for which it has none is 2 or more."""
        bounds = self.ranges.get(symbol)
        return int(bounds.lower) if bounds is not None and bounds.lower.is_Integer else 2


@dataclass(frozen=True)
class Lowered:
    module: fx.GraphModule  # takes `symbols`, then each value of the source that is no constant or number
    symbols: list[Expr]
    written: set[int]  # positions among the source's placeholders
    guards: Callable[[], list[Expr]]  # what later stages have assumed of `symbols`; the graph asserts the rest


def lower(source: Source, ones: set[Expr]) -> Lowered:
    """`ones` are the sizes for which later stages may assume no more than 1."""
    replay = _Replay(source)
    recorder, tape, made = replay.recorder, replay.recorder.tape, {}
    for symbol, example in source.examples.items():
        is_size = symbol in source.sizes
        read = Binding(symbol.name)
        made[symbol], node = tape.symbols.add_input(max(example, 2) if is_size else example, read, "", is_size=is_size)
        recorder.inputs.placeholders.append(node)
    originals = {expression_of(number): symbol for symbol, number in made.items()}
    for symbol, bounds in source.ranges.items():
        for compare, bound in ((operator.ge, bounds.lower), (operator.le, bounds.upper)):
            if symbol in made and bound.is_Integer:
                recorder.decide(compare(made[symbol], int(bound)))
    try:
        inputs, results = replay.run({symbol: expression_of(number) for symbol, number in made.items()})
    except Unsupported as unsupported:
        raise ValueError(f"a package cannot hold this program: {unsupported.reason}\n{replay.place}".strip()) from None
    for symbol, number in made.items():
        if expression_of(number).is_number:
            raise ValueError(f"a package cannot let {symbol} vary: an operator fixes it at {expression_of(number)}")

    with recorder.recording():
        nodes = [tape.operand(recorder.dispatcher.read(result)) for result in results]
    storages = {place: value_of(given).storage for place, given in enumerate(inputs) if has_value(given)}
    writes = {place: storage.node for place, storage in storages.items() if storage.writes}
    writes |= {place: nodes[position] for position, place in source.writes.items()}
    targets = dict(zip(storages, recorder.inputs.placeholders[len(made) :]))
    module = emit(
        tape,
        recorder.inputs.placeholders,
        [node for position, node in enumerate(nodes) if position not in source.writes],
        [*tape.top.effects, *assert_guards(tape, [])],
        [(targets[place], new) for place, new in writes.items()],
    )
    asserted = len(tape.symbols.env.guards) if made else 0
    for symbol in ones:
        tape.symbols.env.admit_one(expression_of(made[symbol]))

    def guards() -> list[Expr]:
        found = [guard.expr for guard in tape.symbols.env.guards[asserted:]] if made else []
        return [guard.xreplace(originals) for guard in found if guard.free_symbols <= originals.keys()]

    return Lowered(module, list(made), set(writes), guards)


def sizes_that_may_be_one(source: Source) -> set[Expr]:
    """A size is traced as 2 or more, so `x[:2]` has two rows. These are the sizes for which no such result changes.

    Whatever follows from lower bounds fails first where each size is at its least, so that corner is tried.
    """

    def holds(ones: set[Expr]) -> bool:
        corner = source.examples | {symbol: max(source.least(symbol), 2) for symbol in source.sizes}
        points = [
            source.examples,
            *([corner] if corner != source.examples and is_valid(frozenset(corner.items())) else []),
        ]
        return all(_Replay(source).agrees_at(point | dict.fromkeys(ones, 1)) for point in points)

    is_valid = functools.cache(lambda point: _Replay(source).agrees_at(dict(point)))
    candidates = sorted((symbol for symbol in source.sizes if source.least(symbol) <= 1), key=str)
    if not candidates or holds(set(candidates)):
        return set(candidates)
    ones: set[Expr] = set()
    for symbol in candidates if len(candidates) > 1 else ():
        ones |= {symbol} if holds(ones | {symbol}) else set()
    return ones


def _numbers(value: object) -> Iterator[Any]:
    yield from (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else (value,)


class _Replay:
    """Runs an exported graph on the fakes of a new recorder. It is that recorder's host too."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.recorder = Recorder(self)
        self.results: dict[fx.Node, Any] = {}
        self.place = ""  # the user's lines for the node that is running

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        raise Unsupported("unsupported-operator", f"an operator calls the Python function {function}")

    def begin_backward(self, context: Any, add_tensor: Any, add_number: Any) -> Any:
        raise Unsupported("unsupported-operator", "it runs a backward pass")

    def run(self, symbols: dict[Expr, Any]) -> tuple[list[Any], list[Any]]:
        """The inputs and the outputs, where each symbol of the source stands for this number or expression."""

        def number(value: Any) -> Any:
            if not isinstance(value, SYMBOLIC):
                return value
            expr = expression_of(value).subs(symbols, simultaneous=True)
            kind = float if isinstance(value, torch.SymFloat) else int
            if expr.is_number:
                return kind(expr)
            environment = self.recorder.tape.symbols.env
            return environment.wrap(expr, kind, kind(expr.xreplace(environment.backed_var_to_val)))

        def given(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return number(value)
            spec = Spec.of(value).viewed([*map(number, value.shape)], [*map(number, value.stride())], 0)
            return self.recorder.inputs.add_like(spec, requires_grad=False)

        inputs = [*map(given, self._source.values)]
        return inputs, list(self._graph(self._source.module, *inputs))

    def agrees_at(self, point: dict[Expr, Any]) -> bool:
        """Whether the graph runs with these values of its symbols, and each result has the size that it states."""
        try:
            self.run(point)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError, Unsupported):
            return False
        for node, result in self.results.items():
            for stated, found in zip(leaves(node.meta.get("val")), leaves(result)):
                if isinstance(stated, torch.Tensor) and isinstance(found, torch.Tensor):
                    sizes = [expression(size).subs(point) for size in stated.shape]
                    if len(sizes) != found.dim() or any(
                        size.is_number and size != expression(other) for size, other in zip(sizes, found.shape)
                    ):
                        return False
        return True

    def _graph(self, module: fx.GraphModule, *args: Any) -> Any:
        made = dict(zip(module.graph.find_nodes(op="placeholder", sort=True), args, strict=True))
        for node in module.graph.nodes:
            operands, options = fx.map_arg((node.args, node.kwargs), made.__getitem__)
            if node.op == "get_attr":
                made[node] = functools.partial(self._graph, operator.attrgetter(node.target)(module))
            elif node.op == "call_function":
                self.place = node.meta.get("stack_trace") or ""
                made[node] = self.results[node] = self._call(node.target, [*map(_plain, operands)], dict(options))
        return _plain(operands[0])

    def _call(self, target: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        name = target.__name__ if getattr(target, "namespace", None) == "higher_order" else None
        if name == "cond":
            return recorder.cond(*args)
        if name == "while_loop":
            test, step, carried, others = args
            return recorder.while_loop(lambda *c: test(*c, *others), lambda *c: step(*c, *others), carried)
        if name == "scan":
            step, first, sliced, others = args
            return recorder.scan(lambda *given: step(*given, *others), first, sliced)
        if name == "map_impl":
            step, sliced, others = args
            return recorder.scan(lambda *rows: step(*rows, *others), (), sliced)
        if name == "wrap_with_set_grad_enabled":  # A package computes no gradients.
            return args[1](*args[2:])
        if name == "wrap_with_autocast":
            with torch.autocast(*args[:4]):
                return args[4](*args[5:])
        if target is aten._assert_scalar.default:
            return recorder.check(*args)
        if target in _OF_THE_EXAMPLE:
            return None
        if isinstance(target, Operator):
            return recorder.call(target, args, kwargs)
        if target is operator.getitem:
            return target(*args)
        if not all(isinstance(arg, (*SYMBOLIC, int, float)) for arg in args):
            raise Unsupported("unsupported-operator", f"it calls {target}. Pass program.run_decompositions({{}})")
        return recorder.arithmetic(target, *args)


def _plain(arg: Any) -> Any:
    """A graph keeps its lists in a subclass that cannot be changed."""
    return [*map(_plain, arg)] if isinstance(arg, list) else arg
