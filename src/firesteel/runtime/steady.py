"""Replaces the guards on what never changes, such as a model's tree of modules, by one `Watch` on their memory."""

import collections
import dataclasses
import operator
import types
from collections.abc import Sequence
from typing import Any

import torch

from firesteel.core.expressions import INFIX, Binding, Expression, Literal, Operation, Reference, bindings_in, call
from firesteel.core.guards import Guard, GuardedFunction, attempt, identical
from firesteel.runtime.watch import Unwatchable, Watch, is_constant
from firesteel.torch_private.capture import without_torch_function
from firesteel.torch_private.tensor_state import has_memory, key_bits

Step = Binding | Guard
_SIZED = (dict, collections.OrderedDict, list, tuple)


class SteadyGuards:
    """Learns which steps of one function are steady. One that finds something else in a later watch is not."""

    def __init__(self, function: GuardedFunction) -> None:
        self._function = function
        self._seen: dict[int, int] = {}  # A hash of what each step first found.
        self._unsteady: set[int] = set()

    def shortened(self, arguments: Sequence[Any]) -> GuardedFunction | None:
        """A function whose steps pass only if the original's would, or None if those fail for these arguments."""
        function, changed = self._function, set[int]()
        reader = _Reader(dict(zip(function.parameters, arguments)))
        rest: list[Step] = []
        for number, step in enumerate(function.steps[: function.leading]):
            try:
                if number in self._unsteady:
                    raise Unwatchable
                with without_torch_function():
                    if not reader.take(step):
                        return None
            except Unwatchable:
                rest.append(reader.with_known_addresses(step))
            if reader.watch.seen and self._seen.setdefault(number, seen := hash((*reader.watch.seen,))) != seen:
                changed.add(number)
            reader.watch.seen.clear()
        if changed:
            self._unsteady |= changed
            return self.shortened(arguments)

        reads = (step.test if isinstance(step, Guard) else step.definition for step in rest)
        used = [*function.results, *(each.name for read in reads if read is not None for each in bindings_in(read))]
        wanted = {name: reader.variables[name] for name in used if name in reader.variables}
        objects = {id(value): value for value in wanted.values()}
        found = Binding("_steady", call(reader.watch.finish(list(objects.values()))))
        items = {key: Binding(f"_steady{place}", found.item(place)) for place, key in enumerate(objects)}
        aliases = [Binding(name, items[id(value)]) for name, value in wanted.items()]
        steps = [*reader.anchors, found, Guard(Operation("is not", found, None)), *items.values(), *aliases, *rest]
        return dataclasses.replace(function, steps=steps, leading=len(steps))


class _Reader:
    """Evaluates expressions through a watch. `variables` are those that are steady."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self.watch, self._parameters = Watch(), parameters
        self.variables: dict[str, Any] = {}
        self.anchors: list[Guard] = []  # That the modules among the arguments are passed again.

    def take(self, step: Step) -> bool:
        """Whether the step passes."""
        if isinstance(step, Guard):
            return self.truth(self.value(step.test))
        match step.definition:
            case None:
                raise Unwatchable
            case Operation("item", (Binding(name) as given, Literal(key))) if name in self._parameters:
                value = attempt(operator.getitem, LookupError, None, self._parameters[name], key)
                if not issubclass(type(value), torch.nn.Module):
                    raise Unwatchable
                read = call(attempt, operator.getitem, LookupError, None, given, key)
                self.anchors.append(Guard(call(id, read).equals(id(value))))
                self.variables[step.name] = self.watch.found(value)
            case definition:
                self.variables[step.name] = self.value(definition)
        return True

    def truth(self, value: object) -> bool:
        if not is_constant(value):
            raise Unwatchable
        return bool(value)

    def value(self, node: Expression) -> Any:
        if type(node) is Binding:
            if node.name not in self.variables:
                raise Unwatchable
            return self.variables[node.name]
        if type(node) is Literal or type(node) is Reference:
            return node.value
        assert type(node) is Operation
        op, operands = node.op, node.operands
        if op == "call":
            return self._call(operands[0], [*map(self.value, operands[1:])])
        if op == "and" or op == "or":
            for operand in operands:
                if self.truth(value := self.value(operand)) is (op == "or"):
                    break
            return value
        values = [*map(self.value, operands)]
        if op == "attribute":
            return self.watch.attribute(*values)
        if op == "item":
            return self.watch.item(*values)
        if op == "not":
            return not self.truth(*values)
        if op == "is" or op == "is not" or (op in ("==", "!=") and all(map(is_constant, values))):
            return INFIX[op](*values)
        if op in ("<", "<=", ">", ">=") and all(type(value) is int for value in values):
            return INFIX[op](*values)
        raise Unwatchable

    def _call(self, callee: Expression, values: list[Any]) -> Any:
        watch = self.watch
        if type(callee) is Operation and callee.op == "attribute":
            owner, name = map(self.value, callee.operands)
            if name == "get" and len(values) == 2:
                return watch.lookup(owner, *values)
            if values:
                raise Unwatchable
            return getattr(watch.tensor(owner, name), name)()
        function = callee.value if type(callee) is Reference else None
        if len(values) == 1:
            if function is type:
                return watch.type(*values)
            if (function is len and any(type(values[0]) is cls for cls in _SIZED)) or function is list.__len__:
                return watch.length(*values)
            if function is key_bits or function is has_memory:
                return function(watch.tensor(values[0], function.__name__))
            if function is tuple:
                return watch.keys(*values)
        elif function is list.__getitem__ and type(values[0]) is list:
            return watch.item(*values)
        elif function is identical and all(map(is_constant, values)):
            return identical(*values)
        elif function is attempt and len(values) == 4 and type(values[0]) is types.MethodWrapperType:
            descriptor, owner = values[0].__self__, values[3]
            if values[0].__name__ == "__get__" and type(descriptor) is types.MemberDescriptorType:
                return watch.field(owner, descriptor)
        elif function is attempt and values[0] is getattr and len(values) == 5:
            return watch.attribute(*values[3:])
        raise Unwatchable

    def with_known_addresses(self, step: Step) -> Step:
        """A guard that objects are distinct need not look again at the steady ones. Any other step stays as it is."""
        match step.test if isinstance(step, Guard) else None:
            case Operation("==", (Operation("call", (Reference(size), addresses)), Literal(count))) if size is len:
                match addresses:
                    case Operation("call", (_, Operation("call", (_, _, Operation("tuple", reads))))):
                        if addresses == _addresses(reads) and count == len(reads):
                            return self._distinct(reads) or step
        return step

    def _distinct(self, reads: Sequence[Expression]) -> Guard | None:
        others = [read for read in reads if type(read) is not Reference and read.key not in self.variables]
        steady = [self.value(read) for read in reads if type(read) is Reference or read.key in self.variables]
        known = frozenset(map(id, steady))
        if len(known) < len(steady) or any(map(is_constant, steady)):
            return None
        return Guard(call(len, Operation("-", _addresses(others), Reference(known))).equals(len(others)))


def _addresses(reads: Sequence[Expression]) -> Expression:
    return call(set, call(map, id, Operation("tuple", *reads)))
