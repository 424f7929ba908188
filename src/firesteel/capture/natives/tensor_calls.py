"""Operators, tensor methods and tensor attributes."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy
import torch

from firesteel.capture import modes, twins
from firesteel.capture.breaks import ASSERTED, Break, title
from firesteel.capture.natives.messages import snapshot
from firesteel.capture.natives.numbers import compute, pure
from firesteel.capture.natives.table import Args, Kwargs, members, native, python
from firesteel.capture.values import Text, is_tensor
from firesteel.core import signatures
from firesteel.interpreter import MISSING, Call
from firesteel.torch_private import capture as private
from firesteel.torch_private.tensor_state import FACTS, Fact

if TYPE_CHECKING:
    from firesteel.capture.tracer import Tracer

_TENSOR = "torch._C.TensorBase"
_ARITHMETIC = "add sub mul truediv mod matmul and or xor lshift rshift".split()
_BINARY = (*_ARITHMETIC, *[f"i{name}" for name in _ARITHMETIC], *"eq ne lt le gt ge".split())
_TAKEN_BY_ARRAYS = ("add", "sub", "mul", "truediv", "matmul")
_HEAP_TYPE = 1 << 9
_PLAIN_ANSWERS = (bool, int, float, complex, str)


def overridden(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Call | None:
    """The call of a `__torch_function__` that takes this one's place, if there is one."""
    relevant = tracer.tensors.overriding((*args, *kwargs.values()) if kwargs else args)
    if relevant or tracer.tensors.function_mode_is_on():
        return Call(torch.overrides.handle_torch_function, (function, tuple(relevant), *args), kwargs)
    return None


@native(
    "_VariableFunctionsClass.*", f"{_TENSOR}.*", *members("torch._C", "_nn.* _fft.* _linalg.* _special.* _sparse.*")
)
def operator_call(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if call := overridden(tracer, function, args, kwargs):
        return call
    is_registered = isinstance(function, private.OPERATOR_TYPES)
    name = function.__name__.partition(".")[0]
    fact = FACTS.get(name) if not is_registered or str(function).startswith(("aten.", "prim.")) else None
    if fact in (Fact.OBSERVED, Fact.INPUT_ONLY, Fact.REAL):
        if len(args) != 1 or kwargs or not is_tensor(args[0]):
            raise Break("unsupported-operator", f"`{name}` needs a real tensor")
        return _read_state(tracer, name, function, args[0])
    result = tracer.tensors.call(function, args, kwargs)
    if type(result) in _PLAIN_ANSWERS and fact is None and not is_registered:
        raise Break("unsupported-operator", f"`{name}` may tell of state that no guard watches")
    return result


@native(*[f"{_TENSOR}.__{name}__" for name in _BINARY])
def _binary_operator(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return (
        NotImplemented
        if _is_no_operand(tracer, function.__name__, args)
        else operator_call(tracer, function, args, kwargs)
    )


@python("torch._tensor", "_handle_torch_function_and_wrap_type_error_to_not_implemented.<locals>.wrapped")
def _binary_operator_in_python(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return NotImplemented if _is_no_operand(tracer, function.__name__, args) else MISSING


def _is_no_operand(tracer: Tracer, name: str, args: Args) -> bool:
    """Whether the right side is an array or a plain Python object, whose reflected method therefore gets its turn."""
    if len(args) == 2 and tracer.type_of(args[1]) is numpy.ndarray and name.strip("_") in _TAKEN_BY_ARRAYS:
        return not (tracer.tensors.overriding(args) or tracer.tensors.function_mode_is_on())
    if len(args) != 2 or not all(base.__flags__ & _HEAP_TYPE for base in tracer.type_of(args[1]).__mro__[:-1]):
        return False
    cls, protocols = tracer.type_of(args[1]), ("__torch_function__", "__index__", "__float__")
    if any(tracer.class_attribute(cls, name) is not MISSING for name in protocols):
        return False
    return not (tracer.tensors.overriding(args) or tracer.tensors.function_mode_is_on())


@native("torch._C._nn.scaled_dot_product_attention")
def _attention(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    tracer.modes.depend_on(modes.ATTENTION)
    return operator_call(tracer, function, args, kwargs)


@python("torch._ops", "OpOverload.__call__ OpOverloadPacket.__call__")
def _registered_operator(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    is_attention = args[0].__name__.partition(".")[0] == "scaled_dot_product_attention"
    return (_attention if is_attention else operator_call)(tracer, args[0], args[1:], kwargs)


@python("torch._ops", "_Ops.__getattr__ _OpNamespace.__getattr__ OpOverloadPacket.__getattr__")
def _operator_lookup(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    tracer.heap.forget_absence(tracer.dict_of(args[0]), args[1])
    return tracer.observe(getattr, *args)


@native(f"{_TENSOR}.__bool__", f"{_TENSOR}.is_nonzero", "_VariableFunctionsClass.is_nonzero")
def _truth(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return overridden(tracer, function, args, kwargs) or tracer.truth(*_by_position(function, args, kwargs, 1))


def _by_position(function: Any, args: Args, kwargs: Kwargs, count: int) -> Args:
    """The arguments of a native torch function that has `count` parameters."""
    args, kwargs = signatures.bind_torch(function.__name__, args, kwargs)
    if kwargs or len(args) != count:
        raise Break("operator-error", f"{title(function)} is given the wrong arguments")
    return args


@python("torch._tensor", "Tensor.__repr__ Tensor.__format__")
def _text(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return Text(function, snapshot(tracer, args), kwargs)


@python("torch._tensor", "Tensor.__hash__")
def _hash(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return Call(id, args)


@native(f"{_TENSOR}.as_subclass")
def _as_subclass(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, cls = _by_position(function, args, kwargs, 2)
    return _new_instance(tracer, cls, tracer.tensors.call(private.alias, (tensor,), {}))


@native("TensorBase._make_subclass")
def _make_subclass(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    (cls, tensor, *rest), kwargs = signatures.bind_torch(function.__name__, args, kwargs)
    if set(kwargs) - {"require_grad"} or len(rest) > 1:
        raise Break("unsupported-tensor", f"a {title(cls)} is made with dispatch options")
    detached = tracer.tensors.call(torch.Tensor.detach, (tensor,), {})
    requires_grad = tracer.concrete(rest[0] if rest else kwargs.get("require_grad", False))
    return _new_instance(tracer, cls, tracer.tensors.call(torch.Tensor.requires_grad_, (detached, requires_grad), {}))


def _new_instance(tracer: Tracer, cls: type, fake: torch.Tensor) -> torch.Tensor:
    if private.has_torch_dispatch(cls) or tracer.tensors.is_wrapper(fake):
        raise Break("unsupported-tensor", f"a {title(cls)} with __torch_dispatch__ is made around a tensor's memory")
    return fake if cls is torch.Tensor else tracer.tensors.as_class(fake, cls)


@native("TensorBase._make_wrapper_subclass")
def _make_wrapper(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return tracer.tensors.call(function, args, kwargs)


@native(f"{_TENSOR}.__new__")
def _legacy_constructor(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    cls, *rest = args
    if len(rest) == 1 and is_tensor(rest[0]) and not kwargs:
        return _as_subclass(tracer, function, (rest[0], cls), {})
    return _new_instance(tracer, cls, _legacy_tensor(tracer, torch.get_default_dtype(), tuple(rest), kwargs))


def _legacy_tensor(tracer: Tracer, dtype: torch.dtype, args: Args, kwargs: Kwargs) -> Any:
    """A list is data, and ints or a Size are sizes."""
    if len(args) == 1 and not kwargs and tracer.type_of(args[0]) is numpy.ndarray and tracer.arrays.fake(args[0]).dim():
        return tracer.run(lambda array: torch.from_numpy(array).to(dtype), args)
    is_data = len(args) == 1 and type(args[0]) in (list, tuple)
    sizes = args[0] if len(args) == 1 and type(args[0]) is torch.Size else args or (0,)
    if kwargs or not (is_data or all(tracer.type_of(size) is int for size in sizes)):
        raise Break("unsupported-operator", "this form of the legacy tensor constructor is not known")
    return tracer.tensors.call(
        torch.tensor if is_data else torch.empty, args if is_data else (sizes,), {"dtype": dtype}
    )


@native(
    *[f"torch.{name}Tensor.__call__" for name in "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()]
)
def _typed_constructor(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return _legacy_tensor(tracer, function.dtype, args, kwargs)


@native("torch.tensortype.__instancecheck__")
def _is_of_legacy_type(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return is_tensor(args[1]) and function(args[0], tracer.tensors.fake(args[1]))


@native("torch._C._LegacyVariableBase.__new__")
def _variable(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return Call(lambda cls, data, requires_grad=False: data.detach().requires_grad_(requires_grad), args, kwargs)


@python("torch.utils._python_dispatch", "return_and_correct_aliasing")
def _correct_aliasing(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """It reads nothing but the operator's schema, and changes nothing but the wrappers it is given."""
    if torch.Tag.inplace_view in args[0].tags:
        raise Break("unsupported-tensor", f"{args[0]} changes the shape of a wrapper subclass in place")
    return tracer.tensors.lift(tracer.real(function, *tracer.tensors.lower_result(args)))


def tensor_attribute(tracer: Tracer, descriptor: Any, action: str, tensor: Any, rest: Args) -> Any:
    """Read, write or delete one of TensorBase's C attributes."""
    name, tensors = descriptor.__name__, tracer.tensors
    function, args = getattr(descriptor, action), (tensor, *rest) if action == "__set__" else (tensor,)
    if call := overridden(tracer, function, args, {}):
        return call
    if name in ("grad", "_grad"):
        return read_grad(tracer, tensor) if action == "__get__" else write_grad(tracer, tensor, *args[1:])
    fact = FACTS.get(name, Fact.REAL)
    if fact is Fact.SETTLED:
        return tensors.call(function, args, {})
    if action != "__get__":
        raise Break("autograd-state", f"Tensor.{name} belongs to the real tensor")
    return _read_state(tracer, name, function, tensor)


def _read_state(tracer: Tracer, name: str, read: Any, tensor: torch.Tensor) -> Any:
    """Read what the guards of an input do not settle. `read` takes the tensor."""
    tensors, fact = tracer.tensors, FACTS.get(name, Fact.REAL)
    is_input = not tensors.is_fake(tensor)
    if fact is Fact.REAL or (fact is Fact.INPUT_ONLY and not is_input):
        raise Break("autograd-state", f"Tensor.{name} belongs to the real tensor")
    fake = tensors.fake(tensor) if not is_input or tensors.has_fake(tensor) else None
    if name == "retains_grad" or name.endswith("_hooks"):
        for changed, _, step in tensors.late_changes:
            if changed is fake:
                raise Break("autograd-state", f"Tensor.{name} is read in the graph that changes it", step=step)
    if is_input and not (name in ("grad_fn", "_grad_fn", "output_nr") and _has_new_history(tracer, fake)):
        return tracer.observe(private.plain_attribute, tensor, name, path=f"{tracer.heap.path(tensor)}.{name}")
    found = tensors.call(read, (tensor,), {})
    if name == "_base" and found is not None and not tensors.is_fake(found):
        outer = _read_state(tracer, name, read, found)  # the input may be a view itself
        return found if outer is None else outer
    return tracer.heap.make(found) if found is not None and name.endswith("grad_fn") else found


def _has_new_history(tracer: Tracer, fake: torch.Tensor | None) -> bool:
    """Whether the trace has written to an input, or detached it, so that the real tensor's `grad_fn` is out of date."""
    return any(each.fake.grad_fn is not each.grad_fn and each.fake is fake for each in tracer.recorder.inputs.tensors)


def read_grad(tracer: Tracer, tensor: torch.Tensor) -> Any:
    if tracer.tensors.is_fake(tensor):
        return tracer.tensors.grads.get(id(tensor), (tensor, None))[1]
    path = f"{tracer.heap.path(tensor)}.grad"
    return tracer.heap.read_field(
        tensor, "grad", lambda: tracer.observe(private.plain_attribute, tensor, "grad", path=path)
    )


def write_grad(tracer: Tracer, tensor: torch.Tensor, gradient: Any = None) -> None:
    if gradient is not None:
        fake, own = tracer.tensors.fake(gradient), tracer.tensors.fake(tensor)
        if not is_tensor(fake) or (fake.dtype, fake.device, fake.shape) != (own.dtype, own.device, own.shape):
            raise Break("operator-error", "a gradient does not have its tensor's dtype, device and size")
    if tracer.tensors.is_fake(tensor):
        tracer.tensors.grads[id(tensor)] = tensor, gradient
    else:
        tracer.heap.write_field(tensor, "grad", gradient, Call(private.set_grad, (tensor, gradient)))


@native(*members("torch._C", "_has_torch_function _has_torch_function_unary _has_torch_function_variadic"))
def _has_torch_function(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return bool(tracer.tensors.overriding(args)) or tracer.tensors.function_mode_is_on()


@native("torch._C._is_fake_tensor")
def _is_fake(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """To the program, the trace's fakes are real."""
    return not tracer.is_placeholder(args[0]) and function(*args)


@native("torch._C._group_tensors_by_device_and_dtype")
def _group_tensors(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return Call(twins.group_tensors, args, kwargs)


@native("torch._C._disabled_torch_function_impl")
def _without_override(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return Call(_call_without_subclasses, args, kwargs)


def _call_without_subclasses(function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    with private.without_subclass_overrides():
        return function(*args, **kwargs or {})


native(*[f"torch.{name}.*" for name in "device dtype layout memory_format finfo iinfo".split()])(pure)
native("torch._C._infer_size", "torch._C._get_dtype_from_string")(pure)


@native(*[f"torch.{name}.__{test}__" for name in ("device", "finfo", "iinfo") for test in ("eq", "ne")])
def _equality(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return tracer.real(function, *args)


@python("torch", "_check_with")
def _check(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    condition = args[1]
    if condition is True:
        return None
    if type(condition) is not torch.SymBool:
        return Call(_fail_check, args, kwargs) if condition is False else MISSING
    tracer.note_source()
    return tracer.recorder.check(condition, "torch._check")


def _fail_check(error_type: type[Exception], cond: bool, message: Any) -> None:
    raise error_type("Expected cond to be True, but got False." if message is None else str(message()))


@python("torch.distributions.distribution", "_all_true_or_runtime_assert")
def _validation(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Its callers raise if it answers False."""
    tracer.recorder.check(tracer.tensors.call(torch.all, args[:1], {}), ASSERTED)
    return True


@python("torch", "_check_is_size")
def _check_is_size(tracer: Tracer, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if type(args[0]) is not torch.SymInt:
        return MISSING
    tracer.recorder.check(compute(tracer, operator.ge, (args[0], 0)), "torch._check_is_size")
    if kwargs.get("max") is not None:
        tracer.recorder.check(compute(tracer, operator.le, (args[0], kwargs["max"])), "torch._check_is_size")
    return None
