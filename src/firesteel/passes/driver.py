"""The driver: applies rules to a private copy of a graph, and refuses any replacement that could be observed."""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx

from firesteel.core import faults, logs
from firesteel.core.nodes import base, has_effect, is_control_flow, item_index, node_argument, packet
from firesteel.core.size import product
from firesteel.operators import lookup
from firesteel.passes.sizes import Sizes, UnknownNumber
from firesteel.passes.templates import Slot, Template, record
from firesteel.passes.values import FLOW, SYMBOLIC, key, layout, tensors, value
from firesteel.torch_private.fx import add_node, copy_node, graph_module, set_arguments
from firesteel.torch_private.rewriting import expression, on_fake_tensors
from firesteel.torch_private.sizes import hint_of

aten = torch.ops.aten
log = logs.topic("passes")

Observer = Callable[[str, "Rewriter"], None]
Replacement: TypeAlias = fx.Node | tuple[fx.Node | None, ...] | None


class Rule(NamedTuple):
    """`apply(rewriter, node)` returns what may stand for the node: a node, one for each of its results, or None."""

    name: str
    apply: Callable[["Rewriter", fx.Node], Replacement]
    packets: frozenset[object]


def rule(*packets: object) -> Callable[[Callable[["Rewriter", fx.Node], Replacement]], Rule]:
    """Makes a function a rule for calls of these operators, or for all calls."""
    return lambda function: Rule(function.__name__, function, frozenset(packets))


def _rules_for(call: fx.Node, rules: Sequence[Rule]) -> list[Rule]:
    return [each for each in rules if not each.packets or packet(call) in each.packets]


class Rewriter:
    """One graph being rewritten. `observer(name, rewriter)` is called after each change, with the rule's name."""

    def __init__(self, graph: fx.Graph, attributes: dict[str, Any], observer: Observer | None = None) -> None:
        self.graph, self.attributes = graph, attributes
        self.output = self.graph.output_node()
        self.observer = observer
        self.memo: dict[Hashable, Any] = {}
        """For a rule's own use, during one sweep."""

        self.sizes = Sizes(self.emit)
        self._templates: dict[Hashable, Template | None] = {}
        self._current = self.output
        self._observed: set[fx.Node] = set()
        self._has_changed = False  # in the present sweep
        fakes = (tensor for node in self.graph.nodes for tensor in tensors(value(node)))
        self._mode = next((tensor.fake_mode for tensor in fakes if hasattr(tensor, "fake_mode")), None)

    @classmethod
    def of_copy(cls, gm: fx.GraphModule, observer: Observer | None = None) -> "Rewriter":
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in gm.graph.nodes:
            copies[node] = copy_node(graph, node, copies)
        names = [node.target for node in graph.find_nodes(op="get_attr")]
        return cls(graph, {name: operator.attrgetter(name)(gm) for name in names}, observer)

    def module(self) -> fx.GraphModule:
        return graph_module(self.attributes, self.graph)

    def sweep(self, rules: Sequence[Rule]) -> None:
        """Offers each call, in order, to the rules until one replaces it. Nodes that a rule adds are not offered.

        It is skipped if the graph calls no operator that the rules are for.
        """
        calls = {id(node.target): node for node in self.graph.nodes if node.op == "call_function"}  # one of each
        offers = {target: _rules_for(call, rules) for target, call in calls.items()}
        if not any(offers.values()):
            return
        self.memo, self.sizes, self._has_changed = {}, Sizes(self.emit), False
        self._observed = set(self._observed_memory(calls.values()))
        has_symbols = self.has_symbols
        for node in self.graph.nodes:
            own = offers.get(id(node.target))
            if own is None and node.op == "call_function":
                own = _rules_for(node, rules)
            if not (own and self._offer(node, own)) and has_symbols:
                self.sizes.observe(node)
        if self._has_changed:
            self.remove_dead_code()

    @property
    def has_symbols(self) -> bool:
        return self._mode is None or self._mode.shape_env is not None

    def _offer(self, node: fx.Node, rules: Sequence[Rule]) -> bool:
        for name, apply, _ in rules:
            self._current = node
            replacement = apply(self, node)
            if replacement is not None and self._replace_results(node, replacement):
                log.debug("%s: %s", name, node.name)
                if self.observer:
                    self.observer(name, self)
                return True
        return False

    def remove_dead_code(self) -> None:
        """The first node whose value is a bare symbol stays: it tells the back end what the symbol is."""
        numbers = (node for node in reversed(self.graph.nodes) if isinstance(value(node), torch.SymInt))
        first = {expression(value(node)): node for node in numbers}
        binders = {node for expr, node in first.items() if expr.is_Symbol and hint_of(value(node)) is None}
        for node in reversed(self.graph.nodes):
            if not node.users and node.op in ("call_function", "get_attr") and not has_effect(node):
                if node not in binders:
                    self.graph.erase_node(node)

    # Replacing

    def _observed_memory(self, calls: Iterable[fx.Node]) -> Iterable[fx.Node]:
        """The bases whose identity can be told, and not only their contents. `calls` has a call of each target."""
        find = self.graph.find_nodes
        yield from (*find(op="placeholder", sort=False), *find(op="get_attr", sort=False))
        yield from map(base, self.output.all_input_nodes)
        for call in calls:
            sees_all = call.target is aten.copy_.default or is_control_flow(call)
            if sees_all or lookup(call.target).reads_storage:
                for node in find(op="call_function", target=call.target, sort=False):
                    yield from map(base, node.all_input_nodes if sees_all else [node_argument(node)])

    def _replace_results(self, node: fx.Node, replacement: Replacement) -> bool:
        pairs: list[tuple[fx.Node, Any]]
        if isinstance(replacement, fx.Node):
            pairs = [(node, replacement)]
        else:
            assert replacement is not None
            if any(user.target is not operator.getitem for user in node.users):
                return False
            pairs = [(user, replacement[item_index(user)]) for user in node.users]
        if not all(self._can_replace(old, new) for old, new in pairs):
            return False
        for old, new in pairs:
            self._replace(old, new)
        if not isinstance(replacement, fx.Node):
            self.graph.erase_node(node)
            self._has_changed = True
        return True

    def replace(self, old: fx.Node, new: fx.Node) -> bool:
        """Puts `new`, which has the same contents, in the place of `old`, unless a caller could tell them apart."""
        possible = self._can_replace(old, new)
        if possible:
            self._replace(old, new)
        return possible

    def _can_replace(self, old: fx.Node, new: fx.Node | None) -> bool:
        if new is None:
            return value(old) is None
        if key(value(old)) != key(value(new)):
            return False
        if not isinstance(value(old), torch.Tensor):
            return True  # The results in a tuple are still told apart by their `getitem` nodes.
        if self.output in old.users and (self.output in new.users or new.op != "call_function"):
            return False
        old_base, new_base = base(old), base(new)
        if old_base is new_base or old_base not in self._observed:
            return True
        whole = product(layout(value(new_base)).sizes) == product(layout(value(old)).sizes)
        return old is old_base and whole and new_base not in self._observed and new_base.op == "call_function"

    def _replace(self, old: fx.Node, new: fx.Node | None) -> None:
        if new is not None and base(old) in self._observed:
            self._observed.add(base(new))
        for user in list(old.users):
            set_arguments(user, *fx.node.map_arg((user.args, user.kwargs), lambda arg: new if arg is old else arg))
        self.graph.erase_node(old)
        self._has_changed = True

    def is_observed(self, node: fx.Node) -> bool:
        return base(node) in self._observed

    # Building

    def emit(self, target: Any, args: tuple[Any, ...], val: Any, kwargs: dict[str, Any] | None = None) -> fx.Node:
        """Adds a call, or a `get_attr` if the target is a name, before the node being rewritten."""
        op = "get_attr" if isinstance(target, str) else "call_function"
        with self.graph.inserting_before(self._current):
            node = add_node(self.graph, op, target, args, kwargs or {}, None)
        node.meta.update({name: self._current.meta[name] for name in FLOW if name in self._current.meta}, val=val)
        self._has_changed = True
        self.sizes.observe(node)
        return node

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Emits a call whose tensors have fixed sizes, and so can be run on fakes without a guard."""
        fake_args, fake_kwargs = fx.node.map_arg((args, kwargs), value)
        with on_fake_tensors(self._mode, symbolic=False):
            return self.emit(target, args, target(*fake_args, **fake_kwargs), kwargs)

    def move_to(self, node: fx.Node) -> None:
        """From now on, nodes are added before this one."""
        self._current = node

    def constant(self, tensor: torch.Tensor, val: torch.Tensor) -> fx.Node:
        number = len(self.attributes)
        while (name := f"folded_{number}") in self.attributes:
            number += 1
        self.attributes[name] = tensor
        return self.emit(name, (), val)

    def expand(self, name: Hashable, function: Callable[..., Any], args: Any, kwargs: Any, wanted: Any) -> Replacement:
        """Adds primitives that compute `function(*args, **kwargs)` into fresh tensors like `wanted`; None if it cannot.

        The function runs on fake tensors once for each name and layout of its arguments.
        """
        nodes: list[fx.Node] = []
        fx.node.map_arg((args, kwargs), nodes.append)
        if not all(isinstance(value(node), (torch.Tensor, *SYMBOLIC)) for node in nodes):
            return None
        fake_args, fake_kwargs = fx.node.map_arg((args, kwargs), value)
        signature = (name, key(fake_args), tuple(kwargs), key(fake_kwargs), key(wanted))
        if signature not in self._templates:
            try:
                self._templates[signature] = record(function, fake_args, fake_kwargs, wanted, self._mode)
            except Exception as error:  # PyTorch's tables raise all sorts on what they do not cover.
                faults.reraise_unless_refusal(error)
                log.debug("%s is left whole: %s: %s", name, type(error).__name__, error)
                self._templates[signature] = None
        template = self._templates[signature]
        try:
            return template and self._stamp(template, [n for n in nodes if isinstance(value(n), torch.Tensor)])
        except UnknownNumber as error:
            log.debug("%s is left whole: no node yields %s", name, error)
            return None

    def _stamp(self, template: Template, nodes: list[fx.Node]) -> Replacement:
        # Numbers come first: if one is out of reach, no random operator may have been left behind.
        backward = bool(self._current.meta.get("backward"))
        numbers = {id(number): self.sizes.build(expression(number), backward) for number in template.numbers}

        def resolve(item: Any) -> Any:
            if not isinstance(item, Slot):
                return numbers.get(id(item), item)
            node = nodes[item.index]
            return node if item.part is None else self.emit(operator.getitem, (node, item.part), value(node)[item.part])

        for step in template.steps:
            args, kwargs = fx.node.map_aggregate((step.args, step.kwargs), resolve)
            nodes.append(self.emit(step.op, args, step.val, kwargs))
        return fx.node.map_aggregate(template.result, resolve)
