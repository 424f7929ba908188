"""Random programs read and write outside state, which also changes between calls. Compiled must equal eager.

The state is Python's objects, PyTorch's global modes, its random number generator, and what custom operators count.

Set FIRESTEEL_TEST_PROGRAMS to run more seeds than the default.
"""

import collections
import contextlib
import contextvars
import io
import os
import random
import re
import textwrap
import types

import pytest
import torch
from sweeps import custom_operators, modes

import firesteel

SEEDS = range(int(os.environ.get("FIRESTEEL_TEST_PROGRAMS", 24)))
CALLS = 12

WORLD = """
class Base:
    shared = fixed = 1
    def method(self, n): return n + self.field
class Thing(Base):
    def __init__(self, field): self.field = field
    @property
    def double(self): return self.field * 2
class Slotted:
    __slots__ = ("slot",)
def make_counter(count):
    def bump(step=1, *, extra=0):
        nonlocal count
        count += step + extra
        return count
    return bump
def helper(n, scale=2): return n * scale
@contextlib.contextmanager
def raised(thing):
    thing.field += 1
    try:
        yield thing.field
    finally:
        log.append("lowered")
        thing.field -= 1
def watch():
    for item in items[:3]:
        log.append("yield")
        yield item

a, b, slotted = Thing(1), Thing(2), Slotted()
slotted.slot = 3
number, log, items, others = 5, [], [1, 2], [3]
table, ordered = {"p": 1, "q": 2}, collections.OrderedDict(p=1, q=2)
tally, members, recent = collections.defaultdict(int), {1, 9}, collections.deque([1], 3)
view, space, bump = types.MappingProxyType(table), types.SimpleNamespace(value=1), make_counter(0)
DEVICE = "cpu"
variable, buffer = contextvars.ContextVar("variable", default=1), torch.zeros(2)
"""
RESET = """
vars(a).clear(), vars(b).clear(), log.clear(), table.clear(), ordered.clear(), tally.clear(), variable.set(1)
table.update(p=1, q=2), ordered.update(p=1, q=2), members.intersection_update({1, 9}), recent.clear(), recent.append(1)
items[:], others, Thing.shared = [1, 2], [3], 0
del Thing.shared
a.field, b.field, Base.shared, number, slotted.slot, space.value, bump = 1, 2, 1, 5, 3, 1, make_counter(0)
"""
STATE = """(
    vars(a), vars(b), a is b, Base.shared, Thing.shared, slotted.slot, number, log, items, others, items is others,
    list(table.items()), list(ordered.items()), list(tally.items()), sorted(members), recent, space, bump(0),
    variable.get(), buffer.tolist(), custom_operators.CALLS, hash(tuple(torch.get_rng_state().tolist())),
)"""

PLACES = "a.field b.field argument.field Base.shared Thing.shared a.shared slotted.slot number space.value".split()
PLACES += ["items[0]", "others[-1]", "table[KEY]", "ordered[KEY]", "tally[KEY]", "vars(b)['field']", "n", "recent[0]"]
READS = [
    *PLACES,
    *"helper(INT) bump() len(items) len(table) len(tally) sum(others) max(recent)".split(),
    *"variable.get() view.get(KEY,0) len(view) sum(table.values()) sum(watch()) next(watch())".split(),
    "int(a is argument) + int(items is others)",
    "int(INT % 12 in members) + int(KEY in table)",
    *["ord(next(iter(ordered)))", "a.double", "b.method(INT)", "a.method(1)"] * 2,
    "getattr(b, 'optional', 7) + int(hasattr(a, 'optional'))",
    "vars(Base)['fixed']",
    "type('Local', (Thing,), {}).shared + super(Thing, a).shared",
    "next(iter(table.values()), 0) + next(reversed(ordered.values()))",
    "len(vars(a)) + len(members & {INT % 12})",
    "int(isinstance(argument, Thing))",
    "{INT: 4}.get(INT, 5)",
    "len(f'{items}{a.field}')",
    "helper(scale=INT, n=INT) + b.method(n=INT)",
    "sum(others, start=INT) + max(tally.values(), default=INT)",
    "sorted(items, reverse=True, key=abs)[0] + next(enumerate(start=INT, iterable=items))[0]",
    "round(ndigits=-1, number=INT)",
    *["int(QUERY)"] * 3,
    "x.numel() + int(x.is_inference())",
]
WRITES = [
    "PLACE = INT",
    "PLACE = INT",
    "PLACE += INT",
    "items.append(INT)",
    "others.insert(0, INT)",
    "items.extend(others[:2])",
    "items.reverse()",
    "others.sort()",
    "del items[2:]",
    "table.pop(KEY, None)",
    "table.update({KEY: INT})",
    "table.setdefault(KEY, INT)",
    "ordered.move_to_end(KEY)",
    "ordered.move_to_end(last=False, key=KEY)",
    "ordered.setdefault(default=INT, key=KEY)",
    "table.update(q=INT, p=INT)",
    "others.sort(reverse=True, key=abs)",
    "b = Thing(field=INT)",
    "bump(extra=INT, step=INT)",
    "buffer.add_(alpha=2, other=INT)",
    "torch.ops.fuzz.bump_(amount=INT, x=buffer)",
    "tally.clear()",
    "members.add(INT % 12)",
    "members.discard(INT % 12)",
    "recent.append(INT)",
    "b.optional = INT",
    "del b.optional",
    "variable.set(INT)",
    "bump(extra=INT)",
    "a, b = b, a",
    "b = a",
    "b = Thing(INT)",
    "others = items",
    "others = [INT]",
    "buffer.add_(INT)",
    "helper.__defaults__ = (INT,)",
]
OUTSIDE_WRITES = [
    *WRITES,
    *["ordered.move_to_end(KEY)", "table[KEY] = INT", "Thing.shared = INT"] * 2,
    "helper = lambda n, scale=INT: n - scale",
    "Thing.method = lambda self, n: n * INT",
    "a.method = lambda n: INT",
    "Thing.double = property(lambda self: INT)",
    "Base.fixed = INT",
    "del Thing.shared",
    "del a.shared",
    "a.__class__ = type('Other', (Thing,), {'shared': INT})",
    "vars(b).update(shared=INT)",
    "bump = make_counter(INT)",
    "bump.__kwdefaults__['extra'] = INT",
]
STATEMENTS = ["x = x * 0.5 + INT", "x = x + buffer[:1]", "log.append(INT)", "print(INT, items)", "results.append(INT)"]
STATEMENTS += [
    "x = x + torch.randint_like(x, 9)",
    "x = torch.nn.functional.dropout(p=0.5, input=x)",
    "x = x + torch.ops.fuzz.noise(x) - torch.ops.fuzz.noise(x)",
    "x = x + torch.ops.fuzz.count(buffer)[0]",
    "torch.ops.fuzz.record(label=INT, x=buffer)",
]
BLOCKS = ["if INT % 2:", "for n in range(INT % 3):", "with raised(argument) as n:", "for n in watch():", "try:"]
BLOCKS += ["with torch.inference_mode():"]
DECLARATION = "global a, b, number, others, helper, bump"


Call = collections.namedtuple("Call", "change argument restart modes size")


class Writer:
    def __init__(self, seed, breaks):
        self.random, self.breaks = random.Random(seed), breaks
        self.modes = self.random.sample(list(modes.MODES), 2)

    def fill(self, template, depth=0):
        choose = self.random.choice
        while "PLACE" in template:
            template = template.replace("PLACE", choose(PLACES), 1)
        while "INT" in template:
            literal = depth > 1 or self.random.random() < 0.3
            number = str(self.random.randrange(9)) if literal else f"(({self.fill(choose(READS), depth + 1)}) % 50)"
            template = template.replace("INT", number, 1)
        while "KEY" in template:
            template = template.replace("KEY", repr(choose("pppqqqr")), 1)
        return template.replace("QUERY", modes.QUERIES[choose(self.modes)])

    def block(self, length, depth=0):
        return "\n".join(self.statement(depth) for _ in range(length))

    def statement(self, depth):
        kind = self.random.random()
        if kind < 0.25 and depth < 2:
            head = self.random.choice(BLOCKS)
            text = f"{self.fill(head)}\n{textwrap.indent(self.block(2, depth + 1), '    ')}"
            return text + ("\nexcept Exception as error:\n    log.append(repr(error))" if head == "try:" else "")
        if kind > 0.85 and self.breaks:
            return self.random.choice(["firesteel.graph_break()", "if x.sum() > 20: x = x - 9"])
        text = self.fill(self.random.choice(WRITES if kind < 0.6 else STATEMENTS))
        return f"try: {text}\nexcept (KeyError, AttributeError): log.append('absent')"

    def program(self):
        body = f"{DECLARATION}\nresults = []\n{self.block(self.random.randint(2, 6))}\nreturn x, results"
        return f"def program(x, argument, n):\n{textwrap.indent(body, '    ')}"

    def change(self, source):
        """A write to something that the program mentions, or now and then to anything."""
        mentioned = set(re.findall(r"\w{3,}", source.partition("results = []")[2]))
        for _ in range(20):
            line = self.fill(self.random.choice(OUTSIDE_WRITES), depth=2)
            if mentioned.intersection(re.findall(r"\w+", line)) or self.random.random() < 0.1:
                break
        return f"with contextlib.suppress(KeyError, AttributeError): {line}"

    def call(self, source):
        choose = self.random.choice
        active = [mode for mode in self.modes if self.random.random() < 0.15]
        return Call(self.change(source), choose("aaab"), self.random.random() < 0.8, active, choose((2,) * 8 + (0, 1)))


def observe(source, calls, compile):
    """All that can be seen after each call."""
    modules = collections, contextlib, contextvars, firesteel, torch, types
    world = {module.__name__: module for module in modules} | {"n": 0, "custom_operators": custom_operators}
    torch.manual_seed(0)
    custom_operators.CALLS.clear()
    exec(WORLD + source, world)
    function, seen = compile(world["program"]), []
    world["argument"], world["x"] = world["a"], torch.ones(2)
    for call in calls:
        if call.restart:  # most state goes back, so that old segments get a chance to be reused wrongly
            exec(RESET, world)
        exec(call.change, world)
        with contextlib.redirect_stdout(io.StringIO()) as printed, modes.entered(call.modes):
            try:
                outcome = function(torch.ones(call.size), world[call.argument], 1)
            except KeyError as error:
                outcome = error
        seen.append((repr(outcome), printed.getvalue(), re.sub("0x[0-9a-f]+", "", repr(eval(STATE, world)))))
    return seen, function


@pytest.mark.parametrize("seed", SEEDS)
def test_no_stale_result_and_no_lost_effect(seed):
    writer = Writer(seed, breaks=seed % 3 == 0)
    source = writer.program()
    calls = [writer.call(source) for _ in range(CALLS)]
    want, _ = contextvars.copy_context().run(observe, source, calls, lambda function: function)
    options = {"backend": "eager", "options": {"recompile_limit": 100}}
    got, compiled = contextvars.copy_context().run(observe, source, calls, firesteel.compile(**options))
    assert got == want, source
    stats = firesteel.stats(compiled)
    assert stats.compilations or all(outcome.startswith("KeyError") for outcome, _, _ in want)
    written = {"explicit-break", "data-dependent-branch"} if writer.breaks else set()
    if any("anomaly" in call.modes for call in calls):
        written.add("unsupported-mode")  # Such a call runs uncompiled.
    assert {found.id for found in stats.graph_breaks} <= written, stats.graph_breaks
