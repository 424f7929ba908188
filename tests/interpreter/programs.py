"""Small programs that cover the language and the standard library. Each takes a number or a tensor."""

import abc
import bisect
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import heapq
import inspect
import itertools
import math
import operator
import re
import string
import sys
import threading
import types
import typing
import weakref

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def closures(x):
    total = x

    def add(amount=1, *, scale=2):
        nonlocal total
        total = total + amount * scale
        return total

    adders = [lambda step=step: add(step) for step in range(3)]
    return [call() for call in adders], add(scale=3), total


@program
def arguments(x):
    def take(a, b=2, /, c=3, *rest, d, e=5, **others):
        return a, b, c, rest, d, e, others

    first, *middle, last = range(5)
    return take(x, d=4), take(*[x, 1, 2, 3], **{"d": 1}, a=x), first, middle, last, {**{"a": x}, "b": 2}, [*"ab"]


@program
def generators(x):
    log = []

    def inner():
        try:
            received = yield x
            yield received * 2
        except KeyError:
            yield x - 1
        finally:
            log.append("closed")
        return x + 5

    def outer():
        log.append((yield from inner()))

    sent, thrown, closed = outer(), outer(), outer()
    results = [next(sent), sent.send(x), next(sent, "end"), next(thrown), thrown.throw(KeyError()), next(closed)]
    closed.close()
    thrown.close()
    return results, log, inspect.isgenerator(sent), type(sent) is types.GeneratorType


@program
def abandoned_generator(x):
    log = []

    def items():
        try:
            yield x
            yield x + 1
        finally:
            log.append("cleaned up")

    for item in items():
        log.append(item)
        break
    log.append("after")
    return log


@program
def comprehensions(x):
    squares = {key: x * key for key in range(3) if key}
    return squares, [a + b for a in squares.values() for b in (1, 2)], {n % 2 for n in range(4)}, sum(x for _ in "ab")


class Point(typing.NamedTuple):
    x: object
    y: object = 0


Pair = collections.namedtuple("Pair", "left right")


@program
def patterns(x):
    def describe(subject):
        match subject:
            case Point(x=value, y=0):
                return value
            case [first, *rest]:
                return first, rest
            case {"key": value, **others}:
                return value, others
            case int(number) | float(number) if number > 1:
                return number
            case Settings(scale, name="wide"):
                return scale
            case Colour.RED:
                return "red"
        return None

    subjects = Point(x), [x, 1], {"key": x, "more": 1}, 2.5, Settings(x, "wide"), Colour.RED, "text"
    return [describe(subject) for subject in subjects]


@program
def formatting(x):
    point, width = Point(1.5, "y"), 7
    return (
        x + 1,
        f"{point!r:>20} {point.x:{width}.2f} {width=} {Colour.RED} {Settings(1)} {[1, 'a', (2,), {3: None}]} {'é'!a}",
        "%s-%05.1f-%r" % (point, 2, Settings(2)),  # noqa: UP031
        "{0.x} {k[1]} {1}".format(point, Settings(3), k=[1, 2]),  # noqa: UP032
        "{a}".format_map({"a": 1}),
        ", ".join(str(n) for n in range(3)).upper().split(),
        string.Template("$a").substitute(a=1),
        repr(collections.OrderedDict(a=1)),
        repr(collections.deque([1])),
        repr({Colour.RED}),
        str(ValueError(Settings(1))),
        re.sub(r"\d", lambda found: found.group() * 2, "a1"),
    )


class Failure(Exception):
    def __init__(self, value):
        super().__init__("failed")
        self.value = value


@program
def exceptions(x):
    log = []
    try:
        try:
            {}["absent"]
        except KeyError as error:
            log.append(sys.exc_info()[0])
            raise Failure(x + 1) from error
        finally:
            log.append("finally")
    except (TypeError, Failure) as error:
        error.add_note("noted")
        log += [error.value, str(error), type(error.__cause__), error.__context__.args, error.__notes__]
    for broken in (lambda: len(1), lambda: [][0], lambda: None.a, lambda: 1 + "", lambda: int("z"), lambda: scopes()):
        try:
            broken()
        except Exception as error:
            log.append(f"{type(error).__name__}: {error}")
    return log


@program
def exception_groups(x):
    log = []
    try:
        try:
            raise ExceptionGroup("all", [Failure(x), ExceptionGroup("inner", [KeyError(1), OSError()])])
        except* Failure as group:
            log.append(group.exceptions[0].value * 2)
        except* KeyError:
            raise
    except ExceptionGroup as rest:
        log.append(repr(rest))
    return log


class Recorded(contextlib.ContextDecorator):
    def __init__(self, log):
        self.log = log

    def __enter__(self):
        self.log.append("enter")
        return self

    def __exit__(self, kind, error, traceback):
        self.log.append(kind)
        return kind is KeyError


@contextlib.contextmanager
def doubled(log, value):
    try:
        yield value * 2
    except Failure as error:
        log.append(error.value)
    finally:
        log.append("left")


@program
def context_managers(x):
    log = []
    with Recorded(log), doubled(log, x) as value:
        raise Failure(value)
    with Recorded(log), contextlib.suppress(IndexError), contextlib.nullcontext(1):
        raise KeyError
    with contextlib.ExitStack() as stack:
        stack.callback(log.append, "callback")
        log.append(stack.enter_context(doubled(log, x)))
    with contextlib.closing(n for n in range(2)) as numbers:
        log.append(next(numbers))
    return Recorded(log)(lambda: x + 1)(), log


class Checked:
    def __set_name__(self, owner, name):
        self.name = "_" + name

    def __get__(self, instance, owner=None):
        return self if instance is None else getattr(instance, self.name) + 1

    def __set__(self, instance, value):
        setattr(instance, self.name, value * 2)


class Base(abc.ABC):
    checked = Checked()

    def __init__(self, value):
        self.checked = value

    @abc.abstractmethod
    def describe(self):
        return ["base"]

    @classmethod
    def make(cls, value):
        return cls(value)

    @staticmethod
    def half(value):
        return value / 2

    @functools.cached_property
    def cached(self):
        return self.checked * 3

    @property
    def broken(self):
        return self.absent_

    def __getattr__(self, name):
        if name.endswith("_"):
            raise AttributeError(name)
        return name


class Left(Base):
    def describe(self):
        return ["left", *super().describe()]


class Right(Base):
    def describe(self):
        return ["right", *super(Right, self).describe()]  # noqa: UP008


class Both(Left, Right):
    triple = functools.partialmethod(lambda self, factor: self.checked * factor, 3)


@program
def descriptors(x):
    both = Both.make(x)
    return both.checked, both.describe(), both.half(x), both.cached, both.broken, both.triple(), sorted(vars(both))


@functools.total_ordering
class Vector:
    __slots__ = ("rank", "value")

    def __init__(self, value, rank=0):
        self.value, self.rank = value, rank

    def __add__(self, other):
        return Vector(self.value + other.value) if isinstance(other, Vector) else NotImplemented

    def __radd__(self, other):
        return Vector(other + self.value)

    def __imul__(self, other):
        self.value = self.value * other
        return self

    def __eq__(self, other):
        return self.rank == other.rank

    def __lt__(self, other):
        return self.rank < other.rank

    def __hash__(self):
        return hash(self.rank)

    def __index__(self):
        return self.rank

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return (self.value, self.rank)[index]

    def __call__(self, scale):
        return self.value * scale


@program
def operators(x):
    vectors = [Vector(x + rank, rank) for rank in (2, 0, 1)]
    total = sum(vectors)
    total *= 2
    del vectors[0].value
    return (
        list(total),
        total(3),
        [vector.rank for vector in sorted(vectors)],
        max(vectors).rank,
        vectors[1] >= vectors[2],
        vectors.index(Vector(0, 1)),
        "abc"[vectors[2]],
        list(range(vectors[0])),
        hasattr(vectors[0], "value"),
        {vectors[2]: x}[Vector(0, 1)],
        list(reversed(vectors[1])),
    )


@program
def local_classes(x):
    seen = []

    class Meta(type):
        def __call__(cls, *args):
            seen.append(cls.__name__)
            return super().__call__(*args)

    class Parent(metaclass=Meta):
        def __init_subclass__(cls, tag=None):
            seen.append(tag)

        def get(self):
            return x

    class Child(Parent, tag="child"):
        field: int = 2
        checked = Checked()

        def get(self):
            self.checked = super().get()
            return self.checked * self.field

    return Child().get(), seen, isinstance(Child(), Parent), type("Made", (), {"value": x})().value


@dataclasses.dataclass
class Settings:
    scale: object
    name: str = "plain"
    history: list = dataclasses.field(default_factory=list, repr=False)

    def __post_init__(self):
        self.history.append(self.name)


@dataclasses.dataclass(frozen=True, order=True, slots=True)
class Key:
    rank: int
    name: str = ""


@program
def data_classes(x):
    settings = dataclasses.replace(Settings(x), name="wide")
    with contextlib.suppress(dataclasses.FrozenInstanceError):
        Key(1).rank = 2
    return (
        settings.scale,
        settings.history,
        [field.name for field in dataclasses.fields(settings)],
        dataclasses.asdict(Settings(1)),
        dataclasses.astuple(Key(1)),
        dataclasses.is_dataclass(settings),
        {Key(1): x}[Key(1)],
        Key(1) < Key(2),
        Settings(1) == Settings(1),
    )


@program
def local_data_class(x):
    @dataclasses.dataclass
    class Local:
        value: object
        scale: int = 2

    local, kind = Local(x), collections.namedtuple("Kind", "value")
    return local.value * local.scale, kind(x).value


@program
def named_tuples(x):
    pair = Pair._make([x, 2])._replace(right=x + 1)
    left, right = pair
    return pair, left + right, pair._asdict(), Point(x)[1], pair._fields, isinstance(pair, tuple), pair + (1,)


class Colour(enum.Enum):
    RED = 1
    GREEN = 2

    def scale(self, value):
        return value * self.value


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 3


class Mode(enum.StrEnum):
    FAST = "fast"


class Access(enum.Flag):
    READ = enum.auto()
    WRITE = enum.auto()


@program
def enums(x):
    return (
        [colour.scale(x) for colour in Colour],
        Colour(2).name,
        Colour["RED"] is Colour.RED,
        x * Level.HIGH,
        Level.LOW + 1 < Level.HIGH,
        Mode("fast") == "fast",
        f"{Mode.FAST} {Level.LOW} {Colour.RED!r}",
        Access.READ in Access.READ | Access.WRITE,
        list(Colour.__members__),
        {Colour.RED: x}[Colour(1)],
    )


@functools.lru_cache
def _factorial(number):
    return math.factorial(number)


@functools.singledispatch
def _size(value):
    return 1


_size.register(list, len)


@program
def function_tools(x):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs) + 1

        return wrapper

    @functools.cache
    def fibonacci(number):
        return number if number < 2 else fibonacci(number - 1) + fibonacci(number - 2)

    scaled = functools.partial(lambda a, b, c: a * b + c, x, c=1)
    return (
        decorate(scaled)(2),
        decorate(closures).__name__,
        functools.reduce(operator.mul, [x, 2, x], 1),
        x * _factorial(3) * fibonacci(5),
        _size([1, 2]) + _size(x),
        sorted([1, 3, 2], key=functools.cmp_to_key(lambda a, b: b - a)),
        operator.itemgetter(1, 0)([x, 2]),
        operator.attrgetter("x")(Point(x)),
        operator.methodcaller("get", "a")({"a": x}),
    )


@program
def builtin_iterators(x):
    items = [x, x + 1, x + 2]
    return (
        list(map(operator.sub, items, reversed(items))),
        dict(zip("abc", items, strict=True)),
        list(enumerate(filter(None, [0, 1, 2]), start=1)),
        any(n > 1 for n in range(3)),
        all([]),
        min([("b", x), ("a", x)], key=operator.itemgetter(0)),
        sorted({"b": 1, "a": 2}.items(), reverse=True),
        list(iter([3, 2, 1].pop, 3)),
        isinstance(zip(), zip),
        sum([0.1] * 10),
        divmod(7, 2),
        round(2.567, 1),
        bytes(n for n in range(2)),
    )


@program
def iterator_tools(x):
    first, second = itertools.tee(itertools.count(1))
    streams = [
        itertools.chain([x], itertools.chain.from_iterable([[1], [2]]), itertools.repeat(x, 2)),
        itertools.islice(itertools.cycle([x, 1]), 1, 6, 2),
        itertools.islice(first, 3),
        itertools.takewhile(lambda n: n < 3, second),
        itertools.dropwhile(lambda n: n < 1, [0, 1, 0]),
        itertools.filterfalse(None, [0, 1]),
        itertools.accumulate([x, 1, 2], initial=1),
        itertools.starmap(operator.mul, itertools.product([x, 2], repeat=2)),
        itertools.permutations([x, 1]),
        itertools.combinations([x, 1, 2], 2),
        itertools.combinations_with_replacement([x, 1], 2),
        itertools.compress([x, 1], [1, 0]),
        itertools.zip_longest([x], [1, 2], fillvalue=0),
        itertools.pairwise([x, 1, 2]),
        ((key, list(group)) for key, group in itertools.groupby([1, 3, 2, 5], lambda n: n % 2)),
    ]
    return [list(stream) for stream in streams]


class Defaulting(dict):
    def __missing__(self, key):
        return key * 2


@program
def containers(x):
    groups = collections.defaultdict(list)
    groups["a"].append(x)
    ordered = collections.OrderedDict([("a", x), ("b", 1)])
    ordered.move_to_end("a")
    recent = collections.deque([1, 2], maxlen=2)
    recent.appendleft(x)
    heap = [(3, x), (1, x), (2, x)]
    heapq.heapify(heap)
    heapq.heappush(heap, (0, x))
    return (
        groups,
        ordered,
        list(recent),
        collections.Counter("abca").most_common(1),
        collections.ChainMap({"a": x}, {"b": 2})["b"],
        dict(collections.UserDict(a=x)),
        Defaulting(a=x)["b"],
        {"a": 1}.keys() & {"a", "b"},
        {"a": x} | {"b": 2},
        isinstance(groups, collections.abc.Mapping),
        types.MappingProxyType({"a": x})["a"],
        vars(types.SimpleNamespace(a=x)),
        [heapq.heappop(heap) for _ in range(2)],
        bisect.bisect([1, 2, 3], 2),
    )


@program
def copies(x):
    settings = Settings([1, 2])
    shallow, deep = copy.copy(Settings(x)), copy.deepcopy({"settings": settings, "key": Key(1), "pair": Pair(1, [2])})
    deep["settings"].scale.append(3)
    return shallow.scale, deep, settings, weakref.ref(settings)() is settings, copy.copy(Vector(x)).value


@program
def copies_of_native_objects(x):
    original = types.SimpleNamespace(scale=functools.partial(operator.mul, 2), ordered=collections.OrderedDict(a={1}))
    copied = copy.deepcopy(original)
    return copied.scale(x), copied.ordered.copy(), inspect.getattr_static(copied, "ordered") is original.ordered


_SCALE = contextvars.ContextVar("scale", default=1)
_LOCK, _REENTRANT, _PER_THREAD = threading.Lock(), threading.RLock(), threading.local()


@program
def context_variables(x):
    token = _SCALE.set(x + 1)
    try:
        inside = _SCALE.get() * 2
    finally:
        _SCALE.reset(token)
    return inside, x * _SCALE.get(), _SCALE.get(5), token.old_value is contextvars.Token.MISSING


@program
def locks(x):
    with _LOCK, _REENTRANT, _REENTRANT, threading.Lock():
        held = _LOCK.locked()
        _PER_THREAD.value = x * 2
    value = _PER_THREAD.value
    del _PER_THREAD.value
    return value, held, _LOCK.locked(), getattr(_PER_THREAD, "value", None)


_SHARED = Settings(2)
_WEAK_KEYS, _WEAK_VALUES = weakref.WeakKeyDictionary({Both: 3}), weakref.WeakValueDictionary(shared=_SHARED)
_PROXY = weakref.proxy(_SHARED)


@program
def weak_references(x):
    return x * _WEAK_KEYS[Both] * _WEAK_VALUES["shared"].scale * _PROXY.scale, Left in _WEAK_KEYS


@program
def local_context_variable(x):
    variable = contextvars.ContextVar("variable", default=x)
    before, token = variable.get(), variable.set(x + 1)
    during = variable.get()
    variable.reset(token)
    return before, during, variable.get()


@program
def signatures(x):
    def local(a: int, *rest, b=2):
        return a * b

    bound = inspect.signature(local).bind(x)
    bound.apply_defaults()
    return (
        local(*bound.args, **bound.kwargs),
        str(inspect.signature(doubled)),
        list(inspect.signature(Both(1).describe).parameters),
        list(inspect.signature(Settings).parameters),
        list(inspect.signature(functools.partial(local, 1)).parameters),
        inspect.getfullargspec(local).kwonlyargs,
        inspect.isfunction(local) and inspect.isclass(Both) and inspect.ismethod(Both.make),
    )


@typing.runtime_checkable
class Describable(typing.Protocol):
    def describe(self): ...


class Box(typing.Generic[typing.AnyStr]):
    def __init__(self, value):
        self.value = value


@program
def annotations(x):
    value = typing.cast(typing.Optional[list[int]], Box[str](x).value)  # noqa: UP045
    return value, isinstance(Both(1), Describable), isinstance(1, int | None), typing.get_origin(list[int])


@program
def imports(x):
    import os.path
    from collections import abc as abstract
    from math import sqrt

    try:
        import a_module_that_is_not_there  # noqa: F401
    except ImportError as error:
        missing = error.name
    return x * sqrt(4), os.path.join("a", "b"), abstract.Sized, missing


@program
def scopes(x):
    a, b = 1, 2
    del b
    return sorted(locals()), globals()["Pair"], eval("a + 1"), x
