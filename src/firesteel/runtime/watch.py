"""Reads Python objects, and notes the words of memory that must stay as they are for each read to give the same again.

The watch keeps nothing mutable alive. Words are compared in the order of the reads, so each lies in an object that an
earlier word has shown to be still there. That may be a new object at the old address, so its type is a word too.

A dictionary is one word, its version tag. If that has moved, its look-ups are made again, and the new tag is kept.
"""

import array
import ctypes
import functools
import itertools
import string
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from firesteel.core.class_guards import class_entry
from firesteel.core.code import EntryPoint
from firesteel.runtime.machine_code import assemble, builtin
from firesteel.torch_private.layout import metadata_words

_WORD = 8
_TYPE, _LENGTH = object.__basicsize__ - _WORD, object.__basicsize__
_DICT_TAG = _LIST_ITEMS = _LENGTH + _WORD
_NO_TAG = -1
_HEAP_TYPE = 1 << 9
_SCALARS = {id(cls) for cls in (type(None), bool, int, float, str, bytes, torch.dtype, torch.layout, torch.device)}
_METADATA = frozenset("dtype device layout is_cpu is_cuda shape size stride dim key_bits has_memory".split())
_FIELDS = {
    types.FunctionType: ("__code__", "__closure__", "__globals__", "__defaults__", "__kwdefaults__"),
    types.CellType: ("cell_contents",),
}
_word_at = ctypes.c_int64.from_address


class Unwatchable(Exception):
    """No known words settle this read."""


def is_constant(value: object) -> bool:
    if type(value) is tuple or type(value) is torch.Size:
        return all(map(is_constant, value))
    return id(type(value)) in _SCALARS


@functools.cache
def _dict_finder() -> Callable[[int], int | None]:
    """From an object's address to where it points to its `__dict__`. A later Python may not say."""
    if not hasattr(ctypes.pythonapi, "_PyObject_GetDictPtr"):
        return lambda address: None
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("_PyObject_GetDictPtr", ctypes.pythonapi))


def _tags_work() -> bool:
    """Until Python 3.13, every change to a dictionary gives it a tag that none has had before."""
    if sys.version_info >= (3, 13):
        return False
    sample = type("Sample", (), {})()
    tag, seen = _word_at(id(vars(sample)) + _DICT_TAG), set()
    for number in range(100):  # The interpreter specialises the store meanwhile.
        sample.number = number
        seen.add(tag.value)
    return len(seen) == 100


_TAGS_WORK = _tags_work()


class Watch:
    """`seen` grows with what each read found, so that two watches can be compared."""

    def __init__(self) -> None:
        self.seen: list[int] = []
        self._words: dict[int, int] = {}  # Keys are addresses, negated for the tag of a dictionary with look-ups.
        self._lookups: dict[int, dict[int, int]] = {}
        self._kept: dict[int, object] = {}
        self._tensors: dict[int, tuple[int, bool]] = {}

    def word(self, address: int) -> int:
        if address not in self._words:
            self._words[address] = _word_at(address).value
        self.seen.append(self._words[address])
        return self._words[address]

    def found(self, value: Any) -> Any:
        """Call it with an object whose address is known not to have changed."""
        self.seen.append(id(value))
        self.type(value)
        return value

    def type(self, value: object) -> Any:
        """A constant is kept alive instead, so that no other can take its address."""
        if is_constant(value):
            self._kept[id(value)] = value
        else:
            self.word(id(value) + _TYPE)
        return self._kept.setdefault(id(type(value)), type(value))

    def length(self, value: Any) -> int:
        if not issubclass(self.type(value), dict | list | tuple):
            raise Unwatchable
        return self.word(id(value) + _LENGTH)

    def keys(self, value: Any) -> tuple[object, ...]:
        if self.type(value) is not dict or not _TAGS_WORK:
            raise Unwatchable
        self.word(id(value) + _DICT_TAG)
        if not is_constant(keys := tuple(value)):
            raise Unwatchable
        return keys

    def lookup(self, value: Any, key: object, absent: object) -> Any:
        if self.type(value) is not dict or not (is_constant(key) or type(key).__hash__ is object.__hash__):
            raise Unwatchable
        if type(key) is str:
            key = sys.intern(key)
        tag = id(value) + _DICT_TAG
        if -tag not in self._words:
            self._words[-tag] = _word_at(tag).value if _TAGS_WORK else _NO_TAG
        self._kept[id(key)], item = key, value.get(key, self)
        address = 0 if item is self else id(item)
        self.seen.append(address)
        if self._lookups.setdefault(-tag, {}).setdefault(id(key), address) != address:  # by another thread
            raise Unwatchable
        return absent if item is self else self.found(item)

    def item(self, value: Any, index: object) -> Any:
        if type(value) is dict and (item := self.lookup(value, index, self)) is not self:
            return item
        if type(value) is not list and type(value) is not tuple or type(index) is not int:
            raise Unwatchable
        if not -(length := self.length(value)) <= index < length:
            raise Unwatchable
        items = self.word(id(value) + _LIST_ITEMS) if type(value) is list else id(value) + tuple.__basicsize__
        return self._held_at([items + index % length * _WORD], value[index])

    def tensor(self, value: Any, name: str) -> Any:
        """Settles the attribute, method or function `name` of a tensor, and returns the tensor."""
        if self.type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise Unwatchable
        if id(value) not in self._tensors:
            if (found := metadata_words(value)) is None:
                raise Unwatchable
            self._tensors[id(value)] = hash(tuple(map(self.word, found[0]))), found[1]
            del self.seen[-len(found[0]) :]
        digest, has_no_autograd = self._tensors[id(value)]
        self.seen.append(digest)
        if name not in _METADATA and not (name == "requires_grad" and has_no_autograd):
            raise Unwatchable
        return value

    def attribute(self, value: Any, name: str) -> Any:
        cls = self.type(value)
        if issubclass(cls, torch.Tensor) and name != "__dict__":
            if is_constant(answer := getattr(self.tensor(value, name), name)):
                return answer
            raise Unwatchable
        if cls is ctypes.c_uint and name == "value" and ctypes.addressof(value) % _WORD == 0:
            self.word(ctypes.addressof(value))
            return value.value
        entry = class_entry(cls, name, None, None)
        if type(entry) is not types.MemberDescriptorType and type(entry) is not types.GetSetDescriptorType:
            raise Unwatchable
        return self.field(value, entry)

    def field(self, value: Any, entry: types.MemberDescriptorType | types.GetSetDescriptorType) -> Any:
        """What a native descriptor reads, if that is a pointer in the object."""
        if not issubclass(self.type(value), entry.__objclass__):
            raise Unwatchable
        name = entry.__name__
        is_slot = type(entry) is types.MemberDescriptorType and entry.__objclass__.__flags__ & _HEAP_TYPE
        if name == "__dict__":
            places = [*filter(None, [_dict_finder()(id(value))])]
        elif is_slot or name in _FIELDS.get(entry.__objclass__, ()):
            places = [*range(id(value) + _LENGTH, id(value) + entry.__objclass__.__basicsize__, _WORD)]
        else:
            raise Unwatchable
        try:
            held = entry.__get__(value)
        except (AttributeError, ValueError):  # It is empty.
            raise Unwatchable from None
        if held is None and not is_slot:  # A function's field is then null.
            raise Unwatchable
        return self._held_at(places, held)

    def _held_at(self, places: list[int], value: object) -> Any:
        places = [place for place in places if _word_at(place).value == id(value)]
        if not places or any(self.word(place) != id(value) for place in places):
            raise Unwatchable
        return self.found(value)

    def finish(self, objects: list[object]) -> Callable[[], tuple[object, ...] | None]:
        """A function that returns these results of reads if no word has changed, and otherwise None."""
        tables: list[array.array[int]] = []

        def table(numbers: Any) -> int:
            tables.append(array.array("q", numbers))
            return tables[-1].buffer_info()[0]

        flat = itertools.chain.from_iterable
        lookups = {tag: table([-tag - _DICT_TAG, *flat(own.items()), 0]) for tag, own in self._lookups.items()}
        words = table(flat((abs(address), word) for address, word in self._words.items()))
        of_words = table(lookups.get(address, 0) for address in self._words)
        head = table([words, len(self._words), of_words, table(map(id, objects)), len(objects)])
        return builtin(_entry(), (head, tables, self._kept, [*filter(is_constant, objects)]))


@functools.cache
def _entry() -> EntryPoint:
    text = string.Template(Path(__file__).with_suffix(".ll").read_text())
    return assemble(text.substitute(TUPLE_ITEMS=tuple.__basicsize__)).routine("look")
