"""Guards as data: where a trace found each piece of outside state, and the tests that it must still pass.

The check in Python, the native check and the explanation of a miss are all made from this.
"""

import abc
import collections
import functools
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from firesteel.core.emitter import Emitter, PythonFunction, indented, tuple_text
from firesteel.core.expressions import Binding, Expression, Operation, dependencies, expression_of, to_python

SourceLine = tuple[str, int]

_WORTH_OUTLINING = 400  # steps
_SHORTEST_STRETCH = 5
_FIRST_LOOKS = (expression_of("__dict__").key, expression_of("dtype").key)


@dataclass(slots=True)
class Origin:
    """An object that existed before the call. Guards call it `read`, and messages `path`.

    A `pinned` one is relied on by identity, so `read` may be a bare reference. `reached` then tells how the trace came
    upon it, unless it is the function being compiled or something that the compiler itself holds.
    """

    read: Expression
    path: str
    value: Any
    pinned: bool = False
    reached: Expression | None = None


class Condition(NamedTuple):
    """Something that a graph assumes of its inputs."""

    test: Expression
    description: str


@dataclass(slots=True, eq=False)
class Guard:
    """`test` must be true. In words, `subject` must be `expected`; `found` reads what it is instead.

    `line` is the user's line that made the read, unless it is an argument's.
    """

    test: Expression
    subject: str = ""
    expected: str = ""
    found: Expression | None = None
    line: SourceLine | None = None

    def __str__(self) -> str:
        return _as_written(f"{self.subject} is {self.expected}")

    def explain(self, found: str) -> str:
        return _as_written(f"{self.subject} was {self.expected}, and is now ") + found


_IN_A_PATH = re.compile(
    r"""\._buffers\['(?P<buffer>\w+)'\]
    | (?P<kept>'[^']*' | "[^"]*" | (?<![\w.])\d+\.\d+)
    | \.(?P<child>\d+)\b
    | \._modules\b | \#\d+(\.\d+)? | \b__main__\.""",
    re.VERBOSE,
)


def _as_written(text: str) -> str:
    """With paths as the user would write them: `self.layers[0].mask` for `self.layers.0._buffers['mask']#2`."""

    def rewrite(part: re.Match[str]) -> str:
        return f".{part['buffer']}" if part["buffer"] else f"[{part['child']}]" if part["child"] else part["kept"] or ""

    return _IN_A_PATH.sub(rewrite, text)


@dataclass(slots=True)
class Miss:
    """What a guarded function returns when its guard number `index` fails, with the value that it found."""

    index: int
    found: object = None

    def __bool__(self) -> bool:
        return False


class LazySteps(Sequence[Binding | Guard]):
    """Steps that are costly to make, and seldom all needed."""

    @abc.abstractmethod
    def guard(self, index: int) -> Guard:
        """The one that a `Miss` has this index for."""


@dataclass(frozen=True)
class GuardedFunction:
    """A function that takes `steps`, each an assignment or a guard, and then runs `body`, with `constants` as globals.

    Only the first `leading` steps come before the body, which needs the variables `results` from them. It makes any
    others itself, inside a context that they need. `pinned` has the objects that the guards rely on by identity.
    """

    parameters: Sequence[str]
    steps: Sequence[Binding | Guard]
    leading: int
    results: Sequence[str]
    body: Sequence[str]
    constants: Mapping[str, object]
    pinned: Sequence[Origin] = ()

    @property
    def guards(self) -> list[Guard]:
        return [step for step in self.steps if isinstance(step, Guard)]

    def guard(self, index: int) -> Guard:
        return self.steps.guard(index) if isinstance(self.steps, LazySteps) else self.guards[index]

    def python(self) -> PythonFunction:
        return self._python

    def written_as(self, python: PythonFunction) -> "GuardedFunction":
        """Itself, once it has been told what `python` gives."""
        vars(self)["_python"] = python
        return self

    @functools.cached_property
    def _python(self) -> PythonFunction:
        emitter = Emitter("c", **self.constants)
        steps = self.steps[: self.leading]
        lines = guard_lines(steps, emitter) if len(steps) < _WORTH_OUTLINING else outlined_lines(steps, emitter)
        return emitter.function("segment", self.parameters, [*lines, *self.body])

    def __str__(self) -> str:
        return self.python().text


def with_definitions(guards: Iterable[Guard]) -> Iterator[Binding | Guard]:
    """Steps for guards that stand alone: each variable is assigned before the first guard that needs it."""
    seen: set[str] = set()
    for guard in guards:
        yield from (binding for binding in dependencies(guard.test, seen) if binding.definition is not None)
        yield guard


def guard_lines(
    steps: Iterable[Binding | Guard],
    emitter: Emitter,
    renamed: Mapping[str, str] | None = None,
    first: int | str = 0,
) -> list[str]:
    """One line of Python for each step. `first` is the index of the first guard, or a variable that holds it."""
    lines, count, miss = [], 0, emitter.name(Miss)
    for step in steps:
        if isinstance(step, Guard):
            found = "..." if step.found is None else to_python(step.found, emitter, renamed)
            index = first + count if isinstance(first, int) else f"{first} + {count}"
            lines.append(f"if not ({to_python(step.test, emitter, renamed)}): return {miss}({index}, {found})")
            count += 1
        else:
            assert step.definition is not None
            lines.append(f"{to_python(step, emitter, renamed)} = {to_python(step.definition, emitter, renamed)}")
    return lines


class _Numbered(dict[str, str]):
    """Names for variables, in the order in which they are asked for."""

    def get(self, name: str, default: object = None) -> str:
        if name not in self:
            self[name] = f"x{len(self)}"
        return self[name]


def outlined_lines(steps: Iterable[Binding | Guard], emitter: Emitter) -> list[str]:
    """Python that does what `guard_lines` does, with a local function for each stretch of steps that comes again.

    Each layer of a model has the same stretches, and Python takes long to compile a line.
    """
    stretches = [(part, names := _Numbered(), (*guard_lines(part, emitter, names, "first"),)) for part in _split(steps)]
    counts = collections.Counter(text for _, _, text in stretches)
    functions: dict[tuple[str, ...], str] = {}
    lines: list[str] = []
    first = 0
    for part, names, text in stretches:
        assigned = dict.fromkeys(step.name for step in part if isinstance(step, Binding))
        if counts[text] == 1 or len(part) < _SHORTEST_STRETCH:
            lines += guard_lines(part, emitter, first=first)
        else:
            given = [name for name in names if name not in assigned]
            if text not in functions:
                functions[text] = f"_check{len(functions)}"
                results = tuple_text(map(names.get, assigned)) if assigned else "True"
                lines.append(f"def {functions[text]}({', '.join(['first', *map(names.get, given)])}):")
                lines += indented([*text, f"return {results}"])
            lines.append(f"if not (_read := {functions[text]}({', '.join([str(first), *given])})): return _read")
            lines += [f"{tuple_text(assigned)} = _read"] * bool(assigned)
        first += len(part) - len(assigned)
    return lines


def _split(steps: Iterable[Binding | Guard]) -> list[list[Binding | Guard]]:
    """A stretch begins with the first look into an instance or at a tensor. Any other choice would be right too."""
    parts: list[list[Binding | Guard]] = [[]]
    for step in steps:
        read = step.found if isinstance(step, Guard) else step.definition
        if type(read) is Operation and read.op == "attribute" and read.operands[1].key in _FIRST_LOOKS:
            parts.append([])
        parts[-1].append(step)
    return parts


def attempt(function: Callable[..., Any], errors: Any, default: object, *args: object) -> Any:
    """A read that may fail, and gives `default` in place of one of `errors`."""
    try:
        return function(*args)
    except errors:
        return default


def identical(left: Any, right: Any) -> bool:
    """Equality of constants that tells 1 from True and 0.0 from -0.0, and takes NaN for NaN."""
    if left is right:
        return True
    if type(left) is not type(right):
        return False
    if isinstance(left, tuple | frozenset):
        return len(left) == len(right) and all(map(identical, left, right))
    if isinstance(left, float | complex):
        return struct.pack("dd", left.real, left.imag) == struct.pack("dd", right.real, right.imag)
    return bool(left == right)
