"""Calls of NumPy that take or give arrays, and the ways between arrays and tensors."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy
import torch

from firesteel.capture import computed, modes, values
from firesteel.capture.arrays import dtypes, functions, ufuncs
from firesteel.capture.arrays.border import is_array, owner_of, tensor_on
from firesteel.capture.breaks import Break, title
from firesteel.capture.natives import numpy_scalars, tensor_calls
from firesteel.capture.natives.numbers import pure
from firesteel.capture.natives.table import Args, Kwargs, members, native, python
from firesteel.capture.values import Array, Number
from firesteel.core.class_guards import module_of
from firesteel.core.guards import attempt, identical
from firesteel.interpreter import MISSING, Call
from firesteel.tracing.recording.memory import has_value

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

# What these do depends on their arguments alone, and they change nothing else.
_PURE_MODULES = tuple(
    f"numpy.{name}"
    for name in """
        _core.einsumfunc _core.fromnumeric _core.function_base _core.multiarray _core._multiarray_umath _core.numeric
        _core.shape_base fft. linalg. lib._arraypad lib._arraysetops lib._function_base lib._histograms
        lib._index_tricks lib._nanfunctions lib._shape_base lib._stride_tricks lib._twodim_base lib._type_check
    """.split()
)
_PURE_METHODS = frozenset(
    """
    all any argmax argmin argsort astype clip conj conjugate copy cumprod cumsum diagonal dot fill flatten item max mean
    min nonzero prod ravel repeat reshape round searchsorted sort squeeze std sum swapaxes take tolist trace transpose
    var __len__ __getitem__ __setitem__ __contains__ __bool__ __int__ __float__ __index__ __copy__
    """.split()
)
_CREATING = "array asarray asanyarray ascontiguousarray zeros empty arange"
_SCALAR_TYPES = "generic number integer bool float16 float32 float64 complex64 complex128 int8 int16 int32 int64 uint8"
_CONVERSIONS = ("__int__", "__float__", "__index__")
_ON_NUMBERS = ("clip", "round", "around", "isclose")
_ON_SIZES = ("prod", "sum", "max", "min")


def _parts(tracer: Tracer, value: object) -> Iterator[object]:
    if type(value) is slice:
        yield from _parts(tracer, (value.start, value.stop, value.step))
    elif type(value) in (tuple, list, torch.Size):
        for item in tracer.heap.contents(value):
            yield from _parts(tracer, item)
    else:
        yield value


def _mapped(tracer: Tracer, function: Any, value: Any) -> Any:
    if type(value) is slice:
        return slice(*_mapped(tracer, function, (value.start, value.stop, value.step)))
    if type(value) in (tuple, list, torch.Size):
        items = [_mapped(tracer, function, item) for item in tracer.heap.contents(value)]
        return items if type(value) is list else tuple(items)
    return function(value)


def _is_inert(value: object) -> bool:
    """Whether NumPy can read a value without running the user's Python."""
    if isinstance(value, type):
        return module_of(value) in ("builtins", "numpy")
    cls = type(value)
    return cls in values.SCALARS or cls is range or (module_of(cls).startswith("numpy") and values.is_value_type(cls))


def _call(tracer: Tracer, function: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    """A pure function of NumPy's. `name` is its key among the equivalents, or among the ufuncs after "ufunc."."""
    kwargs = {key: value for key, value in kwargs.items() if type(value).__name__ != "_NoValueType"}  # "not given"
    parts, arrays = [*_parts(tracer, (*args, *kwargs.values()))], tracer.arrays
    for part in parts:
        if not (is_array(part) or _is_inert(part) or type(part) in values.VARYING):
            raise Break("native-call", f"NumPy's {name} is given a {title(tracer.type_of(part))}")
    in_graph = any(is_array(part) and not arrays.is_known(part) for part in parts)
    varies = any(type(part) in values.VARYING for part in parts)
    found = _equivalent(name) if in_graph or varies else None
    fitted = _fitted(function, found, args, kwargs) if found else None
    if name == "arange" and not all(tracer.type_of(arg) is int or is_array(arg) for arg in args):
        fitted = None
    # A scalar that is computed from sizes is more use as a constant than as the contents of a tensor.
    if found and fitted and (any(map(is_array, parts)) or not found.gives_scalars or name.startswith("ufunc.")):
        return _record(tracer, found, name, *fitted)
    if name in _ON_SIZES and len(args) == 1 and not kwargs and type(args[0]) in (tuple, list, torch.Size):
        if numpy_scalars.can_vary(tracer, sizes := tuple(tracer.heap.contents(args[0]))):
            return computed.evaluate(tracer, function, (sizes,))
    if not in_graph:
        return _compute(tracer, function, args, kwargs)
    source = getattr(function, "__wrapped__", function)
    if type(source) is not types.FunctionType:
        raise Break("native-call", f"this call of NumPy's {name} has no form as tensor operators")
    return tracer.run_whole(f"NumPy's {name}", source, args, kwargs) if source is not function else MISSING


def _equivalent(name: str) -> functions.Equivalent | None:
    if name.startswith("ufunc."):
        return functions.Equivalent(functools.partial(ufuncs.apply, name.removeprefix("ufunc.")), 0, True)
    return functions.EQUIVALENTS.get(name) or functions.EQUIVALENTS.get(name.removeprefix("ndarray."))


def _fitted(function: Any, equivalent: functions.Equivalent, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """The arguments for an equivalent. It may lack the parameters that are left at NumPy's defaults."""
    ours = inspect.signature(equivalent.function)
    if attempt(functools.partial(ours.bind, *args, **kwargs), TypeError, None):
        return args, kwargs
    theirs = attempt(inspect.signature, ValueError, None, function)
    if not theirs or not (bound := attempt(functools.partial(theirs.bind, *args, **kwargs), TypeError, None)):
        return None
    leading: list[Any] = []
    named: dict[str, Any] = {}
    for key, value in bound.arguments.items():
        parameter = theirs.parameters[key]
        if parameter.kind is parameter.VAR_KEYWORD:
            named |= value
        elif parameter.default is parameter.empty:
            leading += value if parameter.kind is parameter.VAR_POSITIONAL else [value]
        elif not identical(value, parameter.default):
            named[key] = value
    return (
        (tuple(leading), named) if attempt(functools.partial(ours.bind, *leading, **named), TypeError, None) else None
    )


def _compute(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """NumPy makes the call now. It can change only arrays that the trace has made."""
    fixed, named = _mapped(tracer, tracer.concrete, (args, tuple(kwargs.values())))
    with numpy.errstate(all="ignore"):
        result = tracer.real(function, *fixed, **dict(zip(kwargs, named)))
    for part in result if isinstance(result, tuple | list) else [result]:
        is_own = type(part) is numpy.ndarray and owner_of(part).base is None
        if not (is_own or _is_inert(part) or type(part) is list):
            raise Break("native-call", f"{title(function)} gives a {title(type(part))} that a trace cannot follow")
    return tracer.heap.fresh(result)


def _record(tracer: Tracer, equivalent: functions.Equivalent, name: str, args: Args, kwargs: Kwargs) -> Any:
    arrays, given = tracer.arrays, {}
    shared = [kwargs.get("out"), *(args[:1] if not name.startswith("ufunc.") else ())]  # It may write or view these.

    def lower(value: Any) -> Any:
        if arrays.is_known(value) and not any(value is each for each in shared):
            return arrays.constant(value.copy("K"))
        if is_array(value):
            given[id(fake := arrays.fake(value))] = value
            is_scalar = type(value) is Array and value.cls is not numpy.ndarray
            return arrays.record(torch.clone, fake) if is_scalar else fake  # No view may lead to a scalar.
        if issubclass(cls := tracer.type_of(value), numpy.generic):
            number = value if type(value) is Number else value.item()
            return arrays.record(dtypes.as_array, number, dtypes.torch_dtype(cls))
        return value

    def call(*args: Any, **kwargs: Any) -> Any:
        leading = map(dtypes.as_array, args[: equivalent.arrays])
        return equivalent.function(*leading, *args[equivalent.arrays :], **kwargs)

    def lift(result: Any) -> Any:
        if not values.is_tensor(result):
            return tuple(map(lift, result)) if isinstance(result, tuple) else result
        fake = tracer.tensors.fake(result)
        return given[id(fake)] if id(fake) in given else arrays.wrap(fake, equivalent.gives_scalars)

    if len(args) < equivalent.arrays:
        raise Break("native-call", f"NumPy's {name} is given its array by keyword")
    lowered, named = _mapped(tracer, lower, (args, tuple(kwargs.values())))
    result = arrays.record(call, *tracer.heap.fresh(lowered), **dict(zip(kwargs, tracer.heap.fresh(named))))
    if is_array(args[0] if args else None) and values.is_tensor(result) and result.dim():
        index = args[1:] if name != "ndarray.__getitem__" else args[1] if type(args[1]) is tuple else args[1:]
        steps = [item.step for item in index if type(item) is slice and item.step is not None]
        is_vector = name == "diag" and result.dim() == 2  # from which NumPy makes a new matrix too
        if (name.removeprefix("ndarray.") in functions.SHARED_IN_NUMPY and not is_vector) or any(
            tracer.concrete(n) < 0 for n in steps
        ):
            tracer.sharing.note(result, [arrays.fake(args[0])], "an array that is read-only or runs backwards")
    return lift(result)


@native(*members("numpy", _CREATING))
@python("numpy._core.numeric", "ones full identity indices")
@python("numpy.lib._twodim_base_impl", "eye tri tril_indices triu_indices")
@python("numpy.lib._function_base_impl", "bartlett blackman hamming hanning kaiser")
@python("numpy.fft._helper", "fftfreq rfftfreq")
def _create(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if args and values.is_tensor(args[0]) and "array" in function.__name__:
        args = (_to_numpy(tracer, torch.Tensor.numpy, args[:1], {}), *args[1:])
    return _call(tracer, function, function.__name__, args, kwargs)


@native("numpy._ArrayFunctionDispatcher.__call__")
def _function(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    source = function.__wrapped__
    home = source.__globals__["__name__"] if type(source) is types.FunctionType else "numpy._core.multiarray"
    if not home.startswith(_PURE_MODULES) or "memory" in function.__name__:
        raise Break("native-call", f"numpy.{function.__name__} is native code whose effects are not known")
    if function.__name__ in _ON_NUMBERS and all(values.is_number_type(tracer.type_of(arg)) for arg in args):
        if not any(map(is_array, args)):
            return numpy_scalars.calculate(tracer, function, args, kwargs)
    tracer.guards.pin(function)
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    return _call(tracer, function, name, args, kwargs)


@native("numpy.ufunc.*")
def _ufunc(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    is_method = not isinstance(function, numpy.ufunc)
    ufunc = args[0] if is_method else function
    if not (is_method or kwargs) and any(map(values.is_tensor, args)) and len(args) == ufunc.nin == ufunc.nargs - 1:
        if all(tracer.type_of(arg) is torch.Tensor for arg in args if values.is_tensor(arg)):
            return tracer.run_whole(f"NumPy's {ufunc.__name__}", _on_tensors, (ufunc, *args), {})
    if not (is_method or kwargs or any(is_array(arg) or type(arg) in (list, tuple, range) for arg in args)):
        return numpy_scalars.calculate(tracer, function, args, kwargs)
    is_own = getattr(numpy, ufunc.__name__, None) is ufunc
    if not is_own:
        raise Break("native-call", f"the ufunc {ufunc.__name__} is not one of NumPy's own")
    tracer.guards.pin(ufunc)
    if is_method:
        return _call(tracer, function.__get__(ufunc), f"{ufunc.__name__}.{function.__name__}", args[1:], kwargs)
    if len(args) == ufunc.nin + 1 and "out" not in kwargs:
        args, kwargs = args[:-1], {**kwargs, "out": args[-1]}
    return _call(tracer, function, f"ufunc.{ufunc.__name__}", args, kwargs)


def _on_tensors(ufunc: numpy.ufunc, *operands: Any) -> torch.Tensor:
    """NumPy views a tensor as an array, and has it wrap the result, in which bools become bytes."""
    result = torch.from_numpy(numpy.asarray(ufunc(*[x.numpy() if torch.is_tensor(x) else x for x in operands])))
    return result.byte() if result.dtype == torch.bool else result


@native("numpy.ndarray.*", *[f"numpy.{name}.*" for name in _SCALAR_TYPES.split()])
def _method(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    name = function.__name__
    if isinstance(function, type) or name == "__new__":
        cls, *given = (function, *args) if isinstance(function, type) else args
        if cls is not numpy.ndarray and len(given) == 1 and is_array(given[0]) and not kwargs:
            return Call(lambda array: array.astype(cls)[()], (given[0],))
    if not any(map(is_array, args)) and not any(type(arg) is list for arg in args):
        return numpy_scalars.calculate(tracer, function, args, kwargs)
    word = name.strip("_")
    base = word if word in ufuncs.SPECIAL_METHODS else word[1:] if word[:1] in "ri" else ""
    if name != word and base in ufuncs.SPECIAL_METHODS:
        if len(args) == 2 and values.is_tensor(args[1]) and base == word:
            return NotImplemented  # as NumPy answers, since tensors have the higher priority
        if all(tracer.arrays.is_known(part) or _is_inert(part) for part in _parts(tracer, args)):
            return _compute(tracer, function, args, kwargs)
        operands = args[::-1] if word == f"r{base}" else args
        ufunc = getattr(numpy, ufuncs.SPECIAL_METHODS[base])
        if values.is_tensor(operands[0]):
            return Call(ufunc, operands)
        return _call(tracer, ufunc, f"ufunc.{ufunc.__name__}", operands, {"out": args[0]} if word == f"i{base}" else {})
    if name == "__iter__":
        return Call(_rows, args)
    if name not in _PURE_METHODS:
        raise Break("native-call", f"{title(function)} is native code whose effects are not known")
    if is_array(args[0]) and not tracer.arrays.is_known(args[0]) and len(args) == 1:
        fake = tracer.arrays.fake(args[0])
        if name == "__bool__":
            return tracer.truth(fake)
        if name == "tolist" or (name in _CONVERSIONS and not fake.dim()):
            return tracer.tensors.call(getattr(torch.Tensor, name), (fake,), {})
    result = _call(tracer, function, f"ndarray.{name}", args, kwargs)
    if type(result) is Array and type(args[0]) is Array and args[0].cls is not numpy.ndarray:
        return tracer.arrays.wrap(result.fake, as_scalar=True)
    return result


def _rows(array: Any) -> Iterator[Any]:
    return (array[index] for index in range(len(array)))


_ATTRIBUTES = {
    "shape": lambda fake: tuple(fake.shape),
    "ndim": torch.Tensor.dim,
    "size": torch.Tensor.numel,
    "dtype": lambda fake: dtypes.TO_NUMPY[fake.dtype],
    "itemsize": torch.Tensor.element_size,
}


def attribute(tracer: Tracer, name: str, action: str, array: Any) -> Any:
    """An attribute of an array or of a computed scalar. MISSING if it is to be read as any other object's."""
    if name == "__class__" and action == "__get__":
        return tracer.type_of(array)
    if action == "__get__" and tracer.arrays.is_known(array) and (name in _ATTRIBUTES or name in ("T", "real", "imag")):
        return _compute(tracer, getattr, (array, name), {})
    if action == "__get__" and name in _ATTRIBUTES:
        if tracer.heap.is_old(array) and tensor_on(array) is None:
            return MISSING
        return _ATTRIBUTES[name](tracer.arrays.fake(array))
    if action == "__get__" and name == "T":
        return Call(lambda array: array.transpose(), (array,))
    if action == "__get__" and name in ("real", "imag") and (fake := tracer.arrays.fake(array)).is_complex():
        part = tracer.arrays.record(getattr(torch, name), fake)
        return tracer.arrays.wrap(part, as_scalar=tracer.type_of(array) is not numpy.ndarray)
    if action == "__get__" and name == "real":
        return array
    raise Break("native-call", f"the attribute {name} of an array is used")


native("numpy.dtype.*", "numpy._DTypeMeta.__call__", "numpy.promote_types")(pure)
native(*[f"numpy.{module}.normalize_axis_index" for module in ("lib.array_utils", "_core._multiarray_umath")])(pure)


@python("numpy._core.getlimits", "finfo.__new__")
def _limits(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """NumPy keeps one for each dtype."""
    return tracer.real(function, *tracer.plain(args, function))


@python("numpy._core._ufunc_config", "errstate.__enter__ errstate.__exit__")
def _error_state(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A graph ignores floating-point errors anyway."""
    if function.__name__ == "__exit__":
        tracer.modes.leave_scope(args[0])
        return None
    settings = [getattr(args[0], f"_{name}", "") for name in ("all", "divide", "over", "under", "invalid")]
    if tracer.heap.is_old(args[0]) or any(tracer.concrete(each) not in (None, "ignore") for each in settings):
        raise Break("native-call", "numpy.errstate asks for floating-point errors to be reported")
    tracer.modes.scopes.append(modes.Scope(args[0], tracer.step()))
    return None


# Between arrays and tensors


@native("torch._C.TensorBase.numpy")
def _to_numpy(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if call := tensor_calls.overridden(tracer, function, args, kwargs):
        return call
    if tracer.concrete(kwargs.get("force")) is True and len(args) == len(kwargs) == 1:
        return Call(lambda tensor: tensor.detach().cpu().resolve_conj().resolve_neg().numpy(), args)
    fake = tracer.tensors.fake(args[0])
    tracer.modes.depend_on(modes.GRAD)
    is_tracked = fake.requires_grad and torch.is_grad_enabled()
    is_plain = has_value(fake) and fake.is_cpu and not (fake.is_conj() or fake.is_neg() or is_tracked)
    if len(args) != 1 or not is_plain or fake.dtype not in dtypes.TO_NUMPY or any(kwargs.values()):
        raise Break("unsupported-operator", "`numpy` is called on a tensor that a graph cannot view as an array")
    return tracer.arrays.wrap(_alias(tracer, fake), as_scalar=False)


def _alias(tracer: Tracer, fake: torch.Tensor) -> Any:
    """A tensor and an array share memory, but no version counter."""
    if fake.is_inference() != torch.is_inference_mode_enabled():
        raise Break("unsupported-operator", "an array crosses the border of inference mode")
    descriptor: Any = type(fake).data
    return tracer.tensors.call(descriptor.__get__, (fake,), {})


@native(*members("_VariableFunctionsClass", "from_numpy as_tensor asarray tensor"))
@native(*members("torch._C.TensorBase", "new_tensor __getitem__ __setitem__"))
def _from_numpy(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    name = function.__name__
    place = 0 if name in ("from_numpy", "as_tensor", "asarray", "tensor") else 1
    data = args[place] if len(args) > place else None
    if name in ("tensor", "as_tensor") and type(data) in (list, tuple) and len(args) == 1:
        items = [*_parts(tracer, data)]
        kinds = {tracer.arrays.fake(item).dtype for item in items} if all(map(is_array, items)) else set()
        if len(kinds) == 1:
            return Call(lambda data, **options: _copied(torch.from_numpy(numpy.array(data)), **options), args, kwargs)
    if not any(map(is_array, data if type(data) is tuple and name.endswith("item__") else [data])):
        return tensor_calls.operator_call(tracer, function, args, kwargs)
    if tracer.tensors.overriding(args) or tracer.tensors.function_mode_is_on():
        raise Break("unsupported-argument", f"`{name}` is given an array under a __torch_function__")

    def as_tensor(value: Any) -> Any:
        if type(value) is numpy.ndarray and not tracer.heap.is_old(value) and any(n < 0 for n in value.strides):
            raise Break("operator-error", "a tensor is made of an array that runs backwards")
        if not is_array(value):
            return value
        tracer.sharing.require_own_identity(fake := tracer.arrays.fake(value))
        is_scalar = tracer.type_of(value) is not numpy.ndarray
        return tracer.tensors.call(torch.clone, (fake,), {}) if is_scalar else _alias(tracer, fake)

    if name == "from_numpy":
        if len(args) != 1 or kwargs or tracer.type_of(data) is not numpy.ndarray:
            raise Break("operator-error", "from_numpy takes one array")
        return as_tensor(data)
    converted = tuple(map(as_tensor, data)) if type(data) is tuple else as_tensor(data)
    if name in ("tensor", "new_tensor"):
        return Call(_copied, (converted, *args[:place], *args[place + 1 :]), kwargs)
    return tensor_calls.operator_call(tracer, function, (*args[:place], converted, *args[place + 1 :]), kwargs)


def _copied(
    tensor: torch.Tensor, like: Any = None, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> torch.Tensor:
    like = tensor if like is None else like
    return tensor.to(device or like.device, dtype or like.dtype, copy=True).requires_grad_(requires_grad)
