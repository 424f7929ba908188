"""Guards on class attributes, at the price of one read a class.

CPython gives each class a version tag, and clears it whenever the class or one of its bases changes. While the tag
stands, so does every lookup that was made in the class.
"""

import ctypes
import types

IMMUTABLE_TYPE = 1 << 8
"""The flag of a class that nothing can change, which no class written in Python has."""

_TAG_OFFSET = 48 * ctypes.sizeof(ctypes.c_void_p)
_mro = type.__dict__["__mro__"].__get__
_entries = type.__dict__["__dict__"].__get__


def module_of(cls: type) -> str:
    """Empty for a class that was made in a namespace with no `__name__`."""
    return getattr(cls, "__module__", "")


def defines(cls: type, name: str) -> bool:
    return name in _entries(cls)


def class_entry(cls: type, name: str, after: type | None, absent: object) -> object:
    """The raw entry for `name` along the MRO of `cls`, past the class `after` if there is one."""
    mro = _mro(cls) or cls.__mro__  # a few native types are made ready on first use
    for base in mro if after is None else mro[mro.index(after) + 1 :]:
        if name in (entries := _entries(base)):
            return entries[name]
    return absent


# `typing.Protocol` answers differently when the question comes from the module `abc`.
asked_by_abc = types.FunctionType((lambda cls, subclass: cls.__subclasscheck__(subclass)).__code__, {"__name__": "abc"})


def _tag(cls: type) -> ctypes.c_uint:
    return ctypes.c_uint.from_address(id(cls) + _TAG_OFFSET)


def _assign_tag(cls: type) -> None:
    """A lookup through CPython's method cache gives a class a tag."""
    try:
        type.__getattribute__(cls, "_firesteel_no_such_name")
    except AttributeError:
        pass


def _tags_work() -> bool:
    base = type("Base", (), {})
    derived = type("Derived", (base,), {})
    _assign_tag(derived)
    before = _tag(derived).value
    base.changed = True  # type: ignore[attr-defined]
    return before != 0 and _tag(derived).value == 0


_TAGS_WORK = _tags_work()


class ClassGuard:
    """The lookups that a trace made in one class. They hold if `tag.value == checked or recheck()`."""

    __slots__ = ("absent", "changed", "checked", "cls", "defined", "found", "mro", "tag")

    def __init__(self, cls: type, absent: object) -> None:
        self.cls, self.absent = cls, absent
        self.mro = _mro(cls)
        self.found: dict[tuple[str, type | None], object] = {}  # by name and `after`; it may be `absent`
        self.defined: dict[str, bool] = {}
        self.tag = _tag(cls) if _TAGS_WORK else types.SimpleNamespace(value=0)
        self.checked = -1
        self.changed = "__mro__"

    def recheck(self) -> bool:
        _assign_tag(self.cls)
        tag = self.tag.value
        if _mro(self.cls) != self.mro:
            return False
        for (name, after), expected in self.found.items():
            if class_entry(self.cls, name, after, self.absent) is not expected:
                self.changed = name
                return False
        for name, present in self.defined.items():
            if defines(self.cls, name) != present:
                self.changed = name
                return False
        self.checked = tag or -1
        return True
