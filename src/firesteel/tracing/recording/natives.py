"""Native torch functions that do their work above the dispatcher, where the recorder would not see it."""

import itertools
import math
import operator
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy
import torch

from firesteel.core import signatures
from firesteel.core.registry import Function
from firesteel.core.size import SYMBOLIC
from firesteel.core.trees import leaves, mapped
from firesteel.torch_private import fakes, transforms
from firesteel.torch_private.sizes import python_type_of
from firesteel.tracing.recording.errors import Unsupported
from firesteel.tracing.recording.memory import has_value, set_value, value_of

if TYPE_CHECKING:
    # A circle of types only: the recorder calls this module, and passes itself.
    from firesteel.tracing.recording.recorder import Recorder

# Takes the recorder, the function, and by position every argument that can be given so.
Handler = Callable[..., Any]
_HANDLERS: dict[str, Handler] = {}
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def call(rec: "Recorder", function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = None
    if isinstance(function, types.GetSetDescriptorType):
        function = function.__get__ if len(args) == 1 else function.__set__
    owner = getattr(function, "__self__", None)
    if isinstance(owner, types.GetSetDescriptorType):
        name = f"{function.__name__.strip('_')} {owner.__name__}"
    elif isinstance(function, _NATIVE):
        name = function.__name__
        if isinstance(owner, torch.Tensor):
            function, args = getattr(torch.Tensor, name), (owner, *args)
    if name is None or name not in _HANDLERS:
        return function(*args, **kwargs)
    args, kwargs = signatures.bind_torch(name, args, kwargs)
    return _HANDLERS[name](rec, function, *args, **kwargs)


def handles(*names: str) -> Callable[[Function], Function]:
    """A decorator that makes a function the handler of the native functions with these names."""

    def register(handler: Function) -> Function:
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


@handles(
    *"data_ptr const_data_ptr untyped_storage numpy is_set_to _is_alias_of retain_grad apply_ map_ map2_".split(),
    *"share_memory_ pin_memory record_stream __complex__ from_numpy frombuffer _use_count".split(),
    "get _version",
    "get _cdata",
)
def _needs_real_tensor(rec: "Recorder", function: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    raise Unsupported("unsupported-operator", f"`{name}` needs a real tensor")


@handles("storage_offset")
def _storage_offset(rec: "Recorder", function: Callable[..., Any], tensor: torch.Tensor, /) -> object:
    if has_value(tensor):
        value_of(tensor).storage.offset_matters = True
    return function(tensor)


@handles("tolist")
def _tolist(rec: "Recorder", function: Callable[..., Any], tensor: torch.Tensor, /) -> Any:
    if has_value(tensor) and (known := rec.dispatcher.evaluate(rec.dispatcher.read(tensor))) is not None:
        with fakes.plain_kernels():
            return known.tolist()
    tensor = tensor.detach()
    if tensor.dim() == 0:
        return tensor.item()
    return [_tolist(rec, function, tensor[i]) for i in range(rec.decide(tensor.shape[0]))]


@handles("__bool__", "is_nonzero")
def _truth(rec: "Recorder", function: Callable[..., Any], tensor: torch.Tensor, /) -> object:
    if not transforms.is_batched(tensor):
        tensor = transforms.unwrapped(tensor)
    if not has_value(tensor) or rec.decide(tensor.numel() != 1):
        return function(tensor)
    node = rec.dispatcher.read(tensor)
    if rec.dispatcher.evaluate(node) is not None:
        return bool(tensor.item())
    where = f", computed at {node.source[0]}:{node.source[1]}" if node.source and node.inputs else ""
    raise Unsupported(
        "data-dependent-branch",
        f"this needs the value of a tensor{where}",
    )


@handles("__int__", "__float__", "__index__")
def _convert(rec: "Recorder", function: Callable[..., Any], tensor: torch.Tensor, /) -> object:
    name = function.__name__
    if rec.decide(tensor.numel() != 1) or (name == "__index__" and tensor.is_floating_point()):
        return function(tensor)
    return rec.arithmetic(float if name == "__float__" else int, tensor.item())


@handles("equal")
def _equal(rec: "Recorder", function: Callable[..., Any], a: torch.Tensor, other: torch.Tensor, /) -> object:
    return a.shape == other.shape and (a == other).all().item()


@handles("allclose")
def _allclose(rec: "Recorder", function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
    return torch.isclose(*args, **kwargs).all().item()


def _is_position(index: object) -> bool:
    if not isinstance(index, torch.Tensor) or index.dim() or index.dtype in (torch.bool, torch.uint8):
        return False
    return not (index.is_floating_point() or index.is_complex() or transforms.is_batched(index)) and index.is_cpu


@handles("__getitem__", "__setitem__")
def _subscript(rec: "Recorder", function: Callable[..., Any], tensor: Any, index: Any, /, *value: Any) -> object:
    """PyTorch's indexing would ask for the values of bounds that are tensors, so those are applied here first."""
    items = list(index) if type(index) is tuple else [index]
    if isinstance(index, torch.Tensor) and index.dtype == torch.bool and index.dim() == 0:
        if not value:
            return tensor[None][index[None]]
        with_axis = tensor[None]
        new = torch.as_tensor(value[0], dtype=tensor.dtype, device=tensor.device)
        with_axis.copy_(torch.where(index, new.expand_as(with_axis), with_axis))
        return None

    def number(part: Any) -> Any:
        return _convert(rec, torch.Tensor.__index__, part) if isinstance(part, torch.Tensor) else part

    def from_data(part: object) -> bool:
        return isinstance(part, SYMBOLIC) and not rec.tape.symbols.is_backed(part)

    for i, item in enumerate(items):
        if type(item) is slice:
            items[i] = slice(number(item.start), number(item.stop), number(item.step))
        elif _is_position(item):
            items[i] = item.item()
        elif type(item) is list and any(isinstance(part, SYMBOLIC) for part in leaves(item)):
            items[i] = _from_data(rec, torch.tensor, item)
    if rec.tape.symbolic and isinstance(tensor, torch.Tensor):
        widths = [_dimensions_indexed(item) for item in items]
        dim = tensor.dim()
        if not any(item is Ellipsis for item in items):
            dim = sum(widths)
        for i in reversed(range(len(items)) if sum(widths) <= tensor.dim() else ()):
            item = items[i]
            dim = sum(widths[:i]) if item is Ellipsis else dim - widths[i]
            if type(item) is slice and item != slice(None):
                if any(map(from_data, (item.start, item.stop, item.step, tensor.shape[dim]))):
                    step = 1 if item.step is None else item.step
                    tensor, items[i] = (
                        torch.ops.aten.slice.Tensor(tensor, dim, item.start, item.stop, step),
                        slice(None),
                    )
            elif type(item) in (int, torch.SymInt) and (type(item) is not int or from_data(tensor.shape[dim])):
                tensor = tensor.select(dim, items.pop(i))
    if value and isinstance(value[0], SYMBOLIC):
        value = (torch.scalar_tensor(cast(float, value[0]), dtype=tensor.dtype),)
    return function(tensor, tuple(items) if type(index) is tuple or not items else items[0], *value)


def _dimensions_indexed(item: Any) -> int:
    if item is None or item is Ellipsis or type(item) is bool:
        return 0
    return item.dim() if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8) else 1


@handles("narrow")
def _narrow(rec: "Recorder", function: Callable[..., Any], tensor: Any, dim: Any, start: Any, length: Any, /) -> object:
    start = start.item() if _is_position(start) else start
    if not rec.tape.symbolic or rec.tape.symbols.is_backed(start):
        return function(tensor, dim, start, length)
    size = tensor.shape[dim]
    rec.check((start >= -size) & (start <= size), "narrow(): start is out of range")
    start = rec.tape.symbols.derive(torch.sym_ite, start < 0, start + size, start, least=0)
    rec.check(start + length <= size, "narrow(): start + length exceeds the size of the dimension")
    return torch.ops.aten.slice.Tensor(tensor, dim, start, start + length)


@handles("tensor", "as_tensor", "asarray")
def _from_data(rec: "Recorder", function: Callable[..., Any], data: Any, /, *args: Any, **kwargs: Any) -> object:
    """A tensor from nested lists that hold symbolic numbers or tensors, or from one of NumPy's scalars.

    From NumPy 2.6, PyTorch takes such a scalar through DLPack, where no operator is seen.
    """
    parts, is_numpy = leaves(data), isinstance(data, numpy.number | numpy.bool_)
    holds_traced = any(isinstance(part, (*SYMBOLIC, torch.Tensor)) for part in parts)
    if isinstance(data, torch.Tensor) or not (is_numpy or holds_traced):
        return function(data, *args, **kwargs)

    def sample(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return torch.zeros([rec.decide(n) for n in part.shape], dtype=part.dtype)
        return python_type_of(part)(0) if isinstance(part, SYMBOLIC) else part

    with fakes.no_fake_mode():
        like = function(mapped(sample, data), *args, **kwargs)
        number = like.item() if is_numpy else 0

    def element(part: Any) -> torch.Tensor:
        if isinstance(part, torch.Tensor):
            return part.detach().reshape(()).to(like.device, like.dtype, copy=True)
        return torch.scalar_tensor(number if is_numpy else part, dtype=like.dtype, device=like.device)

    made = element(data) if like.dim() == 0 else torch.stack([*map(element, parts)]).view(like.shape).detach()
    return made.requires_grad_(like.requires_grad)


@handles("new_tensor")
def _new_tensor(
    rec: "Recorder", function: Callable[..., Any], tensor: torch.Tensor, data: Any, /, **kwargs: Any
) -> object:
    if isinstance(data, torch.Tensor):
        return function(tensor, data, **kwargs)
    given = {name: value for name, value in kwargs.items() if value is not None}
    return _from_data(rec, torch.tensor, data, **{"dtype": tensor.dtype, "device": tensor.device, **given})


@handles("set data")
def _set_data(rec: "Recorder", function: Callable[..., Any], tensor: torch.Tensor, new: Any, /) -> None:
    if not (has_value(tensor) and has_value(new)) or rec.tape.block is not rec.tape.top:
        raise Unsupported("unsupported-operator", "`.data` is assigned on a subclass, in a branch or in backward")
    function(tensor, new)
    value = value_of(new)
    cast(fakes.FakeTensor, tensor).fake_device = value.spec.device
    set_value(tensor, value.view(value.spec))


@handles("arange")
def _arange(rec: "Recorder", function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
    """Here a float's value decides a size."""
    args = tuple(a.item() if _is_position(a) else a for a in args)
    args = tuple(rec.decide(a) if isinstance(a, torch.SymFloat) else a for a in args)
    return function(*args, **kwargs)


@handles("batch_norm")
def _batch_norm(rec: "Recorder", function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
    """A momentum that depends on data, as in a cumulative average, cannot be an argument of the kernel."""
    if len(args) < 7 or not isinstance(momentum := args[6], SYMBOLIC) or rec.tape.symbols.is_backed(momentum):
        return function(*args, **kwargs)
    running = [t for t in args[3:5] if t is not None and args[5]]
    batch = [t.clone() for t in running] or args[3:5]
    result = function(*args[:3], *batch, args[5], 1.0, *args[7:], **kwargs)
    for average, latest in zip(running, batch):
        average.data.copy_(latest * momentum + average * rec.arithmetic(operator.sub, 1, momentum))
    return result


@handles("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
def _fused_step(rec: "Recorder", function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
    """A float argument would be fixed. These have an overload that reads the learning rate from a tensor."""
    if isinstance(rate := kwargs.get("lr"), SYMBOLIC):
        kwargs["lr"] = torch.scalar_tensor(cast(float, rate), dtype=torch.float64)
    return function(*args, **kwargs)


@handles("tensor_split")
def _tensor_split(rec: "Recorder", function: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any) -> object:
    if not args or not isinstance(cuts := args[0], torch.Tensor) or cuts.dtype != torch.long or cuts.dim() > 1:
        return function(tensor, *args, **kwargs)
    if cuts.dim() == 0:  # how many results there are
        sections = rec.inputs.pinned(cuts)
        return function(tensor, rec.decide(cuts.item()) if sections is None else sections, *args[1:], **kwargs)
    dim, bounds = args[1] if len(args) > 1 else 0, [None, *_tolist(rec, function, cuts), None]
    return tuple(torch.ops.aten.slice.Tensor(tensor, dim, start, end) for start, end in itertools.pairwise(bounds))


@handles("one_hot")
def _one_hot(rec: "Recorder", function: Callable[..., Any], tensor: torch.Tensor, num_classes: Any = -1, /) -> object:
    """On fakes PyTorch would skip the checks of the values, and could not count the classes."""
    if tensor.dtype != torch.long or tensor.numel() == 0 or transforms.is_batched(tensor):
        return function(tensor, num_classes)
    rec.check((tensor >= 0).all(), "Class values must be non-negative.")
    if type(num_classes) is int and num_classes == -1:
        num_classes = tensor.max().item() + 1
        rec.check(num_classes > 0, "Class values must be non-negative.")
    else:
        rec.check((tensor < num_classes).all(), "Class values must be smaller than num_classes.")
    return (tensor.contiguous()[..., None] == torch.arange(num_classes, device=tensor.device)).long()


@handles("numel", "nelement")
def _numel(rec: "Recorder", function: Callable[..., Any], tensor: Any, /) -> object:
    return math.prod(tensor) if isinstance(tensor, torch.Size) else function(tensor)


@handles("roll")
def _roll(rec: "Recorder", function: Callable[..., Any], tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Eager's kernel calls `cat` with autocast still on, which raises for the other 16-bit format."""
    if tensor.is_cpu and torch.is_autocast_enabled("cpu") and tensor.dtype in (torch.float16, torch.bfloat16):
        if tensor.dtype != torch.get_autocast_dtype("cpu"):
            raise Unsupported("unsupported-operator", f"roll of {tensor.dtype} under autocast may raise")
    return function(tensor, *args, **kwargs)
