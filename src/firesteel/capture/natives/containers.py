"""Lists, tuples, dicts, sets and deques, their views and their iterators."""

from __future__ import annotations

import collections
import enum
import gc
import math
import operator
import types
from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture import computed, twins, values, varying_keys
from firesteel.capture.breaks import Break, Raised, title
from firesteel.capture.natives.table import Args, Kwargs, members, native
from firesteel.core.class_guards import module_of
from firesteel.core.expressions import Operation, call
from firesteel.interpreter import MISSING, Call

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_MUTATORS = frozenset(
    "__init__ __setitem__ __delitem__ __iadd__ __imul__ __ior__ __iand__ __isub__ __ixor__ append appendleft extend "
    "extendleft insert pop popleft popitem remove discard add clear reverse rotate sort setdefault update "
    "move_to_end difference_update intersection_update symmetric_difference_update".split()
)
_TAKING_ITEMS = frozenset(
    "__init__ __iadd__ __ior__ __iand__ __isub__ __ixor__ extend extendleft update difference_update "
    "intersection_update symmetric_difference_update".split()
)
_APPENDERS = frozenset({"append", "appendleft", "add", "clear"})  # they cannot fail, so they need not read
_BY_POSITION = frozenset("__getitem__ __setitem__ __delitem__ __mul__ __rmul__ __imul__ pop insert rotate".split())
_BY_KEY = frozenset(
    "__getitem__ __setitem__ __delitem__ __contains__ get pop setdefault move_to_end add discard remove".split()
)
_READ_DEEPLY = frozenset({"__repr__", "__hash__", "sort"})
_VIEWS = [f"{owner}_{part}" for owner in ("dict", "odict") for part in ("keys", "values", "items")]
_ITERATORS = "list tuple set range longrange str str_ascii bytes odict callable".split()
COMBINATORIAL = ("product", "permutations", "combinations", "combinations_with_replacement")


def key_of(tracer: Tracer, key: Any) -> Any:
    """A value that is about to be hashed, with guards on all that its hash and equality depend on."""
    cls = type(key)
    if cls in values.SCALARS:
        return key
    if cls in values.VARYING:
        return tracer.concrete(key)
    if issubclass(cls, tuple):
        items = [key_of(tracer, item) for item in tuple.__iter__(key)]
        return key if all(a is b for a, b in zip(items, tuple.__iter__(key))) else values.retuple(cls, items)
    if _hashes_in_python(tracer, key):
        tracer.concrete(tracer.real(tracer.run, hash, (key,)))
    elif id(key) in tracer.guards.origins and not issubclass(cls, values.VALUE_TYPES):
        tracer.guards.used_as_key(key)
    return key


def _hashes_in_python(tracer: Tracer, key: Any) -> bool:
    if issubclass(type(key), (torch.Tensor, enum.Enum, *values.IDENTITY_TYPES)):
        return False
    return type(tracer.class_attribute(type(key), "__hash__")) is types.FunctionType


def _opened(tracer: Tracer, value: Any) -> Any:
    """An argument whose items a native method takes."""
    if _is_view(value):
        return tracer.heap.contents(_traced_view(tracer, value))
    return tracer.heap.contents(value) if values.container_base(type(value)) else tracer.concrete(value)


def _is_view(value: object) -> bool:
    return type(value).__name__ in _VIEWS and module_of(type(value)) == "builtins"


def _traced_view(tracer: Tracer, view: Any) -> Any:
    """A view that was made outside the trace is made again, so that the trace's writes to its dict show in it."""
    if not tracer.heap.is_old(view):
        return view
    owner, part = type(view).__name__.split("_")
    method = getattr(dict if owner == "dict" else collections.OrderedDict, part)
    return tracer.heap.view(method, tracer.observe(_behind, view, path=f"the dict of {tracer.heap.path(view)}"))


def _with_keys(tracer: Tracer, items: Any) -> Any:
    """The items of a collection that is about to become keys."""
    return [key_of(tracer, item) for item in items] if type(items) in (list, tuple) else items


def _apply(tracer: Tracer, function: Any, receiver: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run a method on the receiver's contents, and log it if it writes."""
    heap = tracer.heap
    contents = heap.contents(receiver)
    if function.__name__ in _MUTATORS and heap.is_old(receiver):
        if kwargs:
            _refuse(function)
        result = tracer.real(heap.change, function, receiver, *[_frozen(heap, function, arg) for arg in args])
    else:
        result = tracer.real(function, contents, *args, **kwargs)
    return heap.fresh(result, Call(function, (receiver, *args), kwargs))


def _frozen(heap: Any, function: Any, arg: Any) -> Any:
    """A source of items as it is now, since it may change before the logged write is made."""
    if function.__name__ in _TAKING_ITEMS and type(arg) in values.CONTAINERS:
        return heap.make(dict(arg) if isinstance(arg, dict) else set(arg) if type(arg) is set else list(arg))
    return arg


def _refuse(function: Any) -> Any:
    raise Break("native-call", f"{title(function)} is called in a way that cannot be followed")


def _length(tracer: Tracer, function: Any, container: Any) -> Any:
    changes = tracer.heap.unread_changes(container)
    added = varying_keys.appended(tracer, container) or ()
    if changes is None or not (added or all(_replaces_item(change) for change in changes)):
        return function(tracer.heap.contents(container))
    guards = tracer.guards
    origin = guards.origin(container)
    measure = len if type(container) in values.CONTAINERS else function
    read, path = call(measure, origin.read), f"len({origin.path})"
    length = tracer.heap.read_field(container, "len", lambda: guards.adopt(function(container), read, path))
    return Call(operator.add, (length, len(added))) if added else length


def _replaces_item(change: Call) -> bool:
    return change.function is list.__setitem__ and type(change.args[0]) is not slice


@native("list.*", "tuple.*", "collections.deque.*")
def _sequence_method(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    name, heap = function.__name__, tracer.heap
    if (
        name in ("__new__", "__class_getitem__")
        or not args
        or not isinstance(args[0], list | tuple | collections.deque)
    ):
        return _construct(tracer, function, args, kwargs)
    receiver, rest = args[0], args[1:]
    if name == "__len__" and not rest:
        return function(receiver) if isinstance(receiver, tuple) else _length(tracer, function, receiver)
    if isinstance(receiver, list) and rest and not kwargs:
        if (result := varying_keys.access(tracer, function, *args)) is not MISSING:
            return result
    if name in _APPENDERS and len(rest) == (name != "clear") and not kwargs:
        return heap.change(function, receiver, *rest)
    if name in _READ_DEEPLY:
        if name == "__hash__":
            return tracer.real(function, key_of(tracer, receiver))
        if name == "sort":
            _refuse(function)
        return tracer.real(function, tracer.plain(receiver, function))
    if name in _BY_POSITION and rest:
        position = tracer.plain(rest[0], function)
        if name == "__getitem__" and type(position) is int and isinstance(receiver, list):
            if (added := varying_keys.appended(tracer, receiver)) is not None:
                if -len(added) <= position < 0:
                    return added[position]
                earlier = position + len(added) if position < 0 else position
                if -list.__len__(receiver) <= earlier < list.__len__(receiver):
                    return _one_item(tracer, receiver, earlier)
        if name == "__setitem__" and type(position) is slice:
            rest = (position, heap.make(list(_opened(tracer, rest[1]))))
        rest = (position, *rest[1:])
    else:
        rest = tuple(_opened(tracer, arg) for arg in rest)
    if name == "extend" and len(rest) == 1 and type(rest[0]) in (list, tuple):
        return heap.change(function, receiver, tuple(rest[0]))
    return _apply(tracer, function, receiver, rest, kwargs)


def _one_item(tracer: Tracer, items: Any, position: int) -> Any:
    """One item of a list that may keep growing."""
    guards = tracer.guards
    origin = guards.origin(items)
    least = position + 1 if position >= 0 else -position
    guards.require(Operation(">=", call(list.__len__, origin.read), least), f"len({origin.path})", f"at least {least}")
    read = call(list.__getitem__, origin.read, position)
    return tracer.heap.read_field(
        items, position, lambda: guards.adopt(list.__getitem__(items, position), read, f"{origin.path}[{position}]")
    )


@native("dict.*", "collections.OrderedDict.*", "collections.defaultdict.*")
def _mapping_method(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    name, heap = function.__name__, tracer.heap
    if name in ("__new__", "__class_getitem__", "fromkeys") or not args or not isinstance(args[0], dict):
        return _construct(tracer, function, args, kwargs)
    receiver, rest = args[0], args[1:]
    if name == "__len__" and not rest:
        return _length(tracer, function, receiver)
    if name in ("keys", "values", "items") and not rest and not kwargs and heap.is_old(receiver):
        return heap.view(function, receiver)
    if name in _BY_KEY and rest:
        if not kwargs and (result := varying_keys.access(tracer, function, *args)) is not MISSING:
            return result
        if name == "__contains__" and len(rest) == 1 and type(receiver) is dict and not heap.is_old(receiver):
            if (result := computed.is_among(tracer, rest[0], receiver)) is not MISSING:
                return result
        rest = (key_of(tracer, rest[0]), *rest[1:])
        if heap.is_old(receiver) and not kwargs and _is_nameable(tracer, rest[0]):
            if (result := _one_entry(tracer, function, receiver, *rest)) is not MISSING:
                return result
    else:
        rest = tuple(_opened(tracer, arg) for arg in rest)
    if type(receiver) not in values.CONTAINERS and function.__objclass__ is not dict:
        # These methods of OrderedDict and defaultdict call what a subclass overrides.
        if name in ("copy", "__copy__", "__or__", "__ror__", "__reduce__"):
            _refuse(function)
    return _apply(tracer, function, receiver, rest, kwargs)


def _is_nameable(tracer: Tracer, key: Any) -> bool:
    """Whether one entry can be guarded by itself."""
    if type(key) is tuple:
        return all(_is_nameable(tracer, item) for item in key)
    if type(key) in values.SCALARS:
        return key == key
    hashable = type(key).__hash__ is not None
    return hashable and not _hashes_in_python(tracer, key) and tracer.heap.expression(key) is not None


def _one_entry(tracer: Tracer, function: Any, mapping: Any, key: Any, *rest: Any) -> Any:
    """Read or write one entry of an old dict without depending on the others. MISSING if the method needs more."""
    name, heap = function.__name__, tracer.heap
    base = collections.OrderedDict if function.__objclass__ is collections.OrderedDict else dict
    if name == "__setitem__" and len(rest) == 1:
        return heap.set_item(mapping, key, rest[0], base)
    if name not in ("__getitem__", "__contains__", "get", "pop", "setdefault", "__delitem__"):
        return MISSING
    if len(rest) > (name in ("get", "pop", "setdefault")):
        return MISSING
    found = heap.get_item(mapping, key)
    if name == "__contains__":
        return found is not MISSING
    if found is not MISSING:
        if name in ("pop", "__delitem__"):
            heap.set_item(mapping, key, MISSING, base)
        return None if name == "__delitem__" else found
    if name in ("__getitem__", "__delitem__") or (name == "pop" and not rest):
        raise Raised(heap.make(KeyError(key)))
    default = rest[0] if rest else None
    if name == "setdefault":
        heap.set_item(mapping, key, default, base)
    return default


@native("set.*", "frozenset.*")
def _set_method(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    name, heap = function.__name__, tracer.heap
    if name in ("__new__", "__class_getitem__") or not args or not isinstance(args[0], set | frozenset):
        return _construct(tracer, function, args, kwargs)
    receiver, rest = args[0], args[1:]
    is_old_set = isinstance(receiver, set) and heap.is_old(receiver)
    if name == "__len__" and is_old_set:
        return _length(tracer, function, receiver)
    if name == "__repr__":
        return tracer.real(function, tracer.plain(receiver, function))
    if name == "__contains__" and len(rest) == 1 and type(rest[0]) in values.VARYING:
        if type(receiver) in (set, frozenset):
            if (result := computed.is_among(tracer, rest[0], heap.contents(receiver))) is not MISSING:
                return result
    if name in _BY_KEY and len(rest) == 1:
        rest = (key_of(tracer, rest[0]),)
        if is_old_set and _is_nameable(tracer, rest[0]):
            if name == "add":
                return heap.change(function, receiver, *rest)
            if name == "__contains__" and heap.is_untouched(receiver):
                return tracer.observe(function, receiver, *rest)
    else:
        rest = tuple(_with_keys(tracer, _opened(tracer, arg)) for arg in rest)
    if name == "pop" and is_old_set and not rest and (contents := heap.contents(receiver)):
        item = next(set.__iter__(contents))  # the real set may pop another
        heap.change(set.remove, receiver, item)
        return item
    return _apply(tracer, function, receiver, rest, kwargs)


@native(*[f"{name}.__call__" for name in "list tuple dict set frozenset slice torch.Size".split()])
@native(*members("collections", "deque.__call__ OrderedDict.__call__ defaultdict.__call__"), "torch.Size.__new__")
def _construct(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function is slice:
        return tracer.real(slice, *args)
    if function.__name__ == "__new__" and values.container_base(function.__self__):
        args, kwargs = args[:1], {}  # `__init__` takes the rest
    if args and not isinstance(args[-1], type) and _is_lazy(tracer, args[-1]) and _is_tuple_maker(function):
        return Call(_with_last_listed, (function, *args), kwargs)
    args = tuple(_opened(tracer, arg) for arg in args)
    kind = function if isinstance(function, type) else getattr(function, "__self__", None)
    if kind is torch.Size:
        args = tuple(arg if isinstance(arg, type) else _sizes(tracer, arg) for arg in args)
    elif function is dict and args and type(args[0]) is tuple:
        args = ([(key_of(tracer, key), item) for key, item in args[0]], *args[1:])
    elif kind in (set, frozenset) or function.__name__ == "fromkeys":
        last = len(args) - 1 if function.__name__ != "fromkeys" else int(not isinstance(kind, type))
        args = tuple(_with_keys(tracer, arg) if index == last else arg for index, arg in enumerate(args))
    result = tracer.real(function, *args, **tracer.plain(tracer.heap.make(dict(kwargs))))
    return tracer.heap.fresh(result, Call(function, args, kwargs))


def _is_lazy(tracer: Tracer, value: Any) -> bool:
    """Whether iterating over a value could run Python or use the value up."""
    cls = tracer.type_of(value)
    return not (cls in values.SCALARS or cls is range or issubclass(cls, tuple) or cls in values.CONTAINERS)


def _is_tuple_maker(function: Any) -> bool:
    cls = function if isinstance(function, type) else getattr(function, "__self__", None)
    return isinstance(cls, type) and issubclass(cls, tuple) and cls is not tuple


def _with_last_listed(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args[:-1], list(args[-1]), **kwargs)


def _sizes(tracer: Tracer, items: Any) -> Any:
    if type(items) not in (list, tuple, torch.Size):
        return tracer.plain(items, torch.Size)
    varying = [type(item) in values.VARYING and tracer.type_of(item) is int for item in items]
    return [tracer.tensors.fake(x) if varies else tracer.plain(x, torch.Size) for x, varies in zip(items, varying)]


@native("torch.Size.*")
def _size_method(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    name = function.__name__
    if name == "numel":
        return Call(math.prod, args)
    if name in ("__add__", "__radd__") and isinstance(args[1], tuple):
        joined = (*args[0], *args[1]) if name == "__add__" else (*args[1], *args[0])
        if all(tracer.type_of(item) is int for item in joined):
            return torch.Size([tracer.tensors.fake(item) for item in joined])
        return joined
    if name == "__repr__" and any(type(size) is torch.SymInt for size in args[0]):
        return values.Text(_size_repr, (tuple(args[0]),), {})
    if name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__hash__"):
        return Call(getattr(tuple, name), args)
    return tracer.heap.fresh(tracer.real(function, args[0], *map(tracer.plain, args[1:])), Call(function, args))


def _size_repr(sizes: tuple[int, ...]) -> str:
    return repr(torch.Size(sizes))


@native(*[f"{view}.*" for view in _VIEWS])
def _view_method(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    _, mapping = tracer.heap.viewed.get(id(_traced_view(tracer, args[0])), (None, None))
    if function.__name__ == "__len__" and mapping is not None:
        return Call(dict.__len__, (mapping, *args[1:]))
    if function.__name__ == "__contains__":
        if type(args[0]).__name__ not in ("dict_keys", "odict_keys"):
            return Call(_is_among, args)
        if mapping is not None:
            return Call(dict.__contains__, (mapping, *args[1:]))
        args = (args[0], key_of(tracer, args[1]))
    opened = [_with_keys(tracer, _opened(tracer, arg)) for arg in args]
    if function.__name__ == "__repr__":
        tracer.plain(tuple(opened[0]), function)
    return tracer.heap.fresh(tracer.real(function, *opened), Call(function, args))


def _is_among(view: Any, item: Any) -> bool:
    return item in list(view)


@native(
    *[f"{name}_iterator.*" for name in _ITERATORS],
    *[f"dict_{way}{part}iterator.*" for way in ("", "reverse") for part in ("key", "value", "item")],
    *[f"itertools.{name}.*" for name in COMBINATORIAL],
    *("formatteriterator.*", "fieldnameiterator.*"),
    *("list_reverseiterator.*", "_collections._deque_iterator.*", "_collections._deque_reverse_iterator.*"),
    *("collections._deque_iterator.*", "collections._deque_reverse_iterator.*"),
)
def _iterator_method(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    name, iterator = function.__name__, args[0]
    if name == "__iter__":
        return iterator
    made = tracer.heap.made.get(id(iterator))
    if made is None or name not in ("__next__", "__length_hint__"):
        # The loop around a break takes each of its steps for real, so that one segment serves every round.
        raise Break("outside-iterator", "an iterator from outside the graph is advanced", silent=tracer.resumed)
    if name == "__next__":
        made.taken += 1
    return tracer.heap.fresh(tracer.real(function, iterator))


@native("mappingproxy.*")
def _proxy_method(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function is types.MappingProxyType:
        proxy = tracer.real(function, *args, **kwargs)
        return tracer.heap.make(proxy, Call(function, args or (kwargs["mapping"],)))
    made, name = tracer.heap.made.get(id(args[0])), function.__name__
    if name == "__repr__":
        return Call(_proxy_repr, args)
    if made is None:
        return _through_old_proxy(tracer, function, args)
    assert made.recipe is not None
    of_new_class = made.recipe.function is not types.MappingProxyType
    mapping = tracer.heap.make(dict(args[0])) if of_new_class else made.recipe.args[0]
    return Call(twins.call_method, (mapping, name, *args[1:]))


def _through_old_proxy(tracer: Tracer, function: Any, args: Args) -> Any:
    """Read the mapping behind a proxy, where the trace's own writes to it are seen."""
    name = function.__name__
    is_of_class = tracer.class_writes and type(_behind(args[0])) is dict and "__module__" in args[0]
    if is_of_class and (name not in _BY_KEY or tracer.concrete(args[1]) in tracer.class_writes):
        raise Break("native-call", "the dict of a class is read after this call has changed a class")
    return Call(twins.call_method, (tracer.observe(_behind, args[0], path=tracer.heap.path(args[0])), name, *args[1:]))


def _behind(proxy: Any) -> Any:
    return gc.get_referents(proxy)[0]


def _proxy_repr(proxy: Any) -> str:
    return f"mappingproxy({proxy.copy()!r})"
