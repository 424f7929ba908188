"""Digests of Python code, which are the same in every process that has the same source."""

import dis
import functools
import hashlib
import os
import types
import weakref

import torch

from firesteel.core.breaks import is_library
from firesteel.core.class_guards import module_of
from firesteel.torch_private import registrations

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...), torch.dtype, torch.layout, torch.device)
# Libraries whose functions are taken to read nothing but their arguments.
_STATELESS = frozenset("builtins torch firesteel math operator typing functools itertools collections enum abc".split())
_IMPORT = dis.opmap["IMPORT_NAME"]
_REFLECTIVE = frozenset({"globals", "eval", "exec", "open", "__import__"})
_known: dict[int, tuple["weakref.ref[types.CodeType]", str]] = {}


class Unstorable(Exception):
    """Another process could not be sure of this. The message says what it is."""


def digest(*parts: object) -> str:
    """Of values whose `repr` is the same in every process."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def code_digest(code: types.CodeType) -> str:
    """Of all that a code object holds, lines included, except for the folder of its file."""
    if (known := _known.get(id(code))) is None:
        file = code.co_filename
        found = digest(
            *(code.co_code, code.co_exceptiontable, code.co_flags, constant_text(code.co_consts)),
            *(code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
            *(code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars, code.co_name, code.co_qualname),
            *(os.path.basename(file), is_library(file), code.co_firstlineno, code.co_linetable),
        )
        forget = weakref.ref(code, functools.partial(_known.pop, id(code)))
        known = _known[id(code)] = forget, found
    return known[1]


def constant_text(value: object) -> str:
    """What is no constant is told only by its class."""
    if type(value) is types.CodeType:
        return code_digest(value)
    if type(value) is tuple:
        return f"({','.join(map(constant_text, value))})"
    if type(value) is frozenset:
        return f"{{{','.join(sorted(map(constant_text, value)))}}}"
    if type(value) is slice:  # a constant from Python 3.14
        return f"slice{constant_text((value.start, value.stop, value.step))}"
    if type(value) is int:
        return hex(value)
    return ascii(value) if type(value) in _PLAIN else f"<{type(value).__qualname__}>"


def function_digest(function: types.FunctionType) -> str:
    """Of its code, and of those defaults that are constants."""
    defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
    return digest(code_digest(function.__code__), constant_text(defaults))


def reach_digest(*values: object) -> str:
    """For Python that PyTorch runs during a trace, where no guard sees what it reads: of all that it could read."""
    return digest(_Reach().of(values, frozenset()))


class _Reach:
    def __init__(self) -> None:
        self._seen: dict[tuple[int, frozenset[str]], object] = {}

    def of(self, value: object, names: frozenset[str]) -> object:
        """`names` are those that the code which holds the value has for attributes."""
        cls = type(value)
        if cls in _PLAIN:
            return constant_text(value)
        if type(value) is tuple or type(value) is list:
            return [self.of(item, names) for item in value]
        key = id(value), frozenset() if cls is types.FunctionType else names
        if key in self._seen:
            return [*self._seen].index(key)
        self._seen[key] = value
        if type(value) is dict:
            return self.of([*value.items()], names)
        if type(value) is staticmethod or type(value) is classmethod:
            return self.of(value.__func__, names)
        if type(value) is property:
            return self.of((value.fget, value.fset), names)
        if type(value) is types.FunctionType:
            return self._function(value)
        if issubclass(cls, registrations.OPERATOR_TYPES) or registrations.operator_of(value):
            return self._operator(registrations.operator_of(value) or value)
        if type(value) is types.ModuleType:
            if _is_stateless(value.__name__):
                return value.__name__
            return [(name, self.of(vars(value)[name], names)) for name in sorted(names & vars(value).keys())]
        if isinstance(value, type):
            wanted = names | {"__new__", "__init__", "__post_init__", "__call__"}
            bases = [base for base in value.__mro__ if not _is_stateless(module_of(base))]
            entries = [(name, vars(base)[name]) for base in bases for name in sorted(wanted & vars(base).keys())]
            return [base.__qualname__ for base in value.__mro__], self.of(entries, names)
        if type(value) is types.BuiltinFunctionType:
            owner = value.__self__
            if _is_stateless(value.__module__ or (module_of(owner) if isinstance(owner, type) else "")):
                return value.__qualname__
        if cls is types.MemberDescriptorType or cls is types.GetSetDescriptorType:
            return cls.__name__
        raise Unstorable(f"Python that PyTorch runs during the trace may read a {cls.__qualname__}")

    def _function(self, function: types.FunctionType) -> object:
        code, module = function.__code__, function.__globals__.get("__name__", "")
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        if is_library(code.co_filename):
            if not _is_stateless(module):
                raise Unstorable(f"Python that PyTorch runs during the trace calls {module}.{code.co_qualname}")
            return module, code.co_qualname, [self._function(c) for c in cells if type(c) is types.FunctionType]
        codes = [code]
        for each in codes:
            codes += [constant for constant in each.co_consts if type(constant) is types.CodeType]
        names = frozenset(name for each in codes for name in each.co_names)
        if names & _REFLECTIVE or any(_IMPORT in each.co_code[::2] for each in codes):
            raise Unstorable(f"{code.co_qualname}, which PyTorch runs during the trace, may read anything")
        names |= {text for each in codes for text in each.co_consts if type(text) is str}  # for `getattr`
        held = [(name, function.__globals__[name]) for name in sorted(names & function.__globals__.keys())]
        return code_digest(code), self.of([function.__defaults__, function.__kwdefaults__, cells, held], names)

    def _operator(self, operator: object) -> object:
        path = registrations.operator_path(operator)
        if path.partition(".")[0] in registrations.OWN_NAMESPACES:
            return path
        definitions = [*map(registrations.traced_definition, registrations.overloads_of(operator))]
        if None in definitions or path.startswith(registrations.GENERATED):
            raise Unstorable(f"a change to the kernels of the operator {path} could not be seen")
        return path, self.of(definitions, frozenset())


def _is_stateless(module: str) -> bool:
    return module.partition(".")[0].removeprefix("_") in _STATELESS
