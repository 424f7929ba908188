"""NumPy's functions and the methods of its arrays, as PyTorch's operators.

A function here takes tensors in place of arrays. A call that does not fit its signature is not handled by it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from firesteel.capture.arrays.dtypes import (
    as_array,
    as_tuple,
    common_dtype,
    integers,
    operand,
    refusal,
    sample,
    torch_dtype,
)

Tensor = torch.Tensor


class Equivalent(NamedTuple):
    function: Callable[..., Any]
    arrays: int  # how many of the leading arguments are made arrays first
    gives_scalars: bool  # for a result without dimensions


EQUIVALENTS: dict[str, Equivalent] = {}
"""By name: "sum" serves both the function and the method, and "ndarray.sort" only the method."""


def equivalent(names: str, arrays: int = 1, scalars: bool = False) -> Callable[[Any], Any]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        EQUIVALENTS.update(dict.fromkeys(names.split(), Equivalent(function, arrays, scalars)))
        return function

    return register


def optional_dtype(dtype: Any) -> torch.dtype | None:
    return None if dtype is None else torch_dtype(dtype)


def _packed(numbers: tuple[Any, ...]) -> tuple[Any, ...]:
    """Numbers that are given one by one, or as one sequence."""
    return as_tuple(numbers[0] if len(numbers) == 1 else numbers)


def along(a: Tensor, axis: Any) -> tuple[Tensor, int]:
    return (a.reshape(-1), 0) if axis is None else (a, integers(axis))


# Making arrays


@equivalent("asarray asanyarray", arrays=0)
def _asarray(a: Any, dtype: Any = None) -> Tensor:
    return as_array(a, optional_dtype(dtype))


@equivalent("array", arrays=0)
def _array(object: Any, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0, subok: bool = False) -> Tensor:
    made = _asarray(object, dtype)
    if copy is False and made is not object:
        raise refusal("a conversion without a copy")
    made = made.clone() if copy and made is object else made
    return made[(None,) * (ndmin - made.dim())] if ndmin > made.dim() else made


@equivalent("astype")
def _astype(a: Tensor, dtype: Any, *, copy: bool = True) -> Tensor:
    return a.to(torch_dtype(dtype), copy=copy)


@equivalent("full", arrays=0)
def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    filled = as_array(as_array(fill_value), optional_dtype(dtype)).expand(as_tuple(shape))
    return filled.clone(memory_format=torch.contiguous_format)


@equivalent("full_like")
def _full_like(a: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
    return torch.empty_like(a, dtype=optional_dtype(dtype)).copy_(as_array(fill_value))


for _name, _fill in {"zeros": 0, "ones": 1, "empty": 0}.items():
    equivalent(_name, arrays=0)(lambda shape, dtype=None, *, _fill=_fill: _full(shape, _fill, dtype or float))
    equivalent(f"{_name}_like")(lambda a, dtype=None, *, _fill=_fill: _full_like(a, _fill, dtype))


@equivalent("arange", arrays=0)
def _arange(*bounds: Any, dtype: Any = None) -> Tensor:
    numbers = integers(bounds)
    if not all(isinstance(number, int | torch.SymInt) for number in numbers):
        raise refusal("a range of floats that vary")
    return torch.arange(*numbers, dtype=torch.int64, device="cpu").to(optional_dtype(dtype) or torch.int64)


@equivalent("linspace", arrays=0)
def _linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> Tensor:
    start, stop, num = operand(start), operand(stop), integers(num)
    kind = common_dtype(start, stop, 1.0)
    first, last, wanted = as_array(start, kind), as_array(stop, kind), optional_dtype(dtype) or kind
    if first.dim() or last.dim() or not wanted.is_floating_point or num < 2:
        raise refusal("this form of linspace")
    steps = torch.arange(num, device="cpu")
    points = steps.to(kind) * ((last - first) / (num - 1 if endpoint else num)) + first
    return (torch.where(steps == num - 1, last, points) if endpoint else points).to(wanted)


@equivalent("eye", arrays=0)
def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Tensor:  # noqa: N803
    rows, columns = (torch.arange(integers(n), device="cpu") for n in (N, N if M is None else M))
    return (rows[:, None] + integers(k) == columns).to(torch_dtype(dtype))


# Shapes


def _transpose(a: Tensor, axes: Any = None) -> Tensor:
    return a.permute(tuple(reversed(range(a.dim()))) if axes is None else as_tuple(axes))


def _squeeze(a: Tensor, axis: Any = None) -> Tensor:
    if axis is not None and any(a.shape[dim] != 1 for dim in as_tuple(axis)):
        raise ValueError("only an axis of length one can be squeezed")
    return a.squeeze() if axis is None else a.squeeze(as_tuple(axis))


def _flip(m: Tensor, axis: Any = None) -> Tensor:
    return m.flip(tuple(range(m.dim())) if axis is None else as_tuple(axis))


def _repeat(a: Tensor, repeats: Any, axis: Any = None) -> Tensor:
    a, dim = along(a, axis)
    return a.repeat_interleave(repeats if isinstance(repeats, int | torch.SymInt) else as_array(repeats), dim)


def _take(a: Tensor, indices: Any, axis: Any = None) -> Tensor:
    a, dim = along(a, axis)
    dim = range(a.dim())[dim]
    index: list[slice | Tensor] = [slice(None)] * dim
    index.append(as_array(indices).long()[None])
    return a[tuple(index)].squeeze(dim)


def _pad(array: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    widths = numpy.broadcast_to(numpy.array(integers(pad_width), object), (array.dim(), 2))[::-1].ravel().tolist()
    if type(constant_values) not in (int, float) or any(width < 0 for width in widths):
        raise refusal("this form of pad")
    if mode == "constant":
        return torch.constant_pad_nd(array, widths, constant_values)
    for dim, before, after in zip(reversed(range(array.dim())), widths[::2], widths[1::2]):
        size = array.shape[dim]
        if mode not in _PADDED_FROM or size < 2:
            raise refusal("this form of pad")
        array = array.index_select(dim, _PADDED_FROM[mode](torch.arange(-before, size + after, device="cpu"), size))
    return array


# For each mode of `pad`: from positions along a dimension of some size, to the elements that stand there.
_PADDED_FROM: dict[str, Callable[[Tensor, int], Tensor]] = {
    "edge": lambda places, size: places.clamp(0, size - 1),
    "wrap": lambda places, size: places % size,
    "reflect": lambda places, size: size - 1 - (places % (2 * size - 2) - (size - 1)).abs(),
    "symmetric": lambda places, size: torch.minimum(places % (2 * size), (-1 - places) % (2 * size)),
}


for _name, _function in {
    "transpose": _transpose,
    "ndarray.transpose": lambda a, *axes: _transpose(a, None if axes in ((), (None,)) else _packed(axes)),
    "reshape": lambda a, shape: a.reshape(as_tuple(shape)),
    "ndarray.reshape": lambda a, first, *rest: a.reshape(_packed((first, *rest))),
    "squeeze": _squeeze,
    "expand_dims": lambda a, axis: a.unsqueeze(integers(axis)),
    "swapaxes": lambda a, axis1, axis2: a.transpose(integers(axis1), integers(axis2)),
    "moveaxis": lambda a, source, destination: a.movedim(integers(source), integers(destination)),
    "ravel": lambda a: a.contiguous().view(-1),
    "flatten": lambda a: a.clone(memory_format=torch.contiguous_format).view(-1),
    "copy": lambda a: a.clone(),
    "ndarray.copy": lambda a: a.clone(memory_format=torch.contiguous_format),
    "ascontiguousarray": lambda a, dtype=None: torch.atleast_1d(as_array(a, optional_dtype(dtype))).contiguous(),
    "broadcast_to": lambda array, shape: array.expand(as_tuple(shape)).clone(),
    "flip": _flip,
    "roll": lambda a, shift, axis=None: a.roll(as_tuple(shift), () if axis is None else as_tuple(axis)),
    "tile": lambda a, reps: a.tile(as_tuple(reps)),
    "repeat": _repeat,
    "pad": _pad,
    "tril": lambda m, k=0: m.tril(integers(k)),
    "triu": lambda m, k=0: m.triu(integers(k)),
    "diag": lambda v, k=0: v.diag(integers(k)).clone(),
    "diagonal": lambda a, offset=0, axis1=0, axis2=1: a.diagonal(*integers((offset, axis1, axis2))).clone(),
    "nonzero": lambda a: a.nonzero(as_tuple=True),
    "sort": lambda a, axis=-1, kind=None: torch.sort(*along(a, axis)).values,
    "ndarray.sort": lambda a, axis=-1, kind=None: [a.copy_(a.sort(integers(axis)).values), None][1],
    "take_along_axis": lambda arr, indices, axis: arr.take_along_dim(as_array(indices).long() % arr.shape[axis], axis),
}.items():
    equivalent(_name)(_function)
equivalent("take", scalars=True)(_take)

SHARED_IN_NUMPY = frozenset({"flip", "broadcast_to", "diag", "diagonal"})
"""These give a copy here. NumPy's result is a view that runs backwards or is read-only."""


def promoted(arrays: Sequence[Any], dtype: Any = None) -> list[Tensor]:
    tensors = [*map(as_array, arrays)]
    common = optional_dtype(dtype) or common_dtype(*tensors)
    return [tensor.to(common) for tensor in tensors]


@equivalent("concatenate", arrays=0)
def _concatenate(arrays: Sequence[Any], axis: Any = 0) -> Tensor:
    parts = [along(tensor, axis)[0] for tensor in promoted(arrays)]
    if len({part.dim() for part in parts}) > 1:
        raise ValueError("the arrays differ in their number of dimensions")
    return torch.cat(parts, 0 if axis is None else integers(axis))


@equivalent("stack", arrays=0)
def _stack(arrays: Sequence[Any], axis: Any = 0) -> Tensor:
    return torch.stack(promoted(arrays), integers(axis))


@equivalent("meshgrid", arrays=0)
def _meshgrid(*xi: Any, indexing: str = "xy") -> tuple[Tensor, ...]:
    vectors = [as_array(x).reshape(-1) for x in xi]
    grids = [torch.meshgrid([v.to(own.dtype) for v in vectors], indexing=indexing)[i] for i, own in enumerate(vectors)]
    return tuple(grid.clone(memory_format=torch.contiguous_format) for grid in grids)


# Indexing


def _index(a: Tensor, index: Any) -> tuple[list[Any], list[int]]:
    """The index as PyTorch takes it, and the dimensions that have to be flipped first."""
    items = []
    for item in index if type(index) is tuple else (index,):
        item = as_array(item) if isinstance(item, list | tuple | range) else item
        is_mask = isinstance(item, Tensor) and item.dtype == torch.bool
        if (
            type(item) is bool
            or (is_mask and not item.dim())
            or (isinstance(item, Tensor) and item.is_floating_point())
        ):
            raise refusal("an index that is a bool or a float")
        if type(item) is slice:
            item = slice(*integers((item.start, item.stop, item.step)))
        items.append(item if is_mask or not isinstance(item, Tensor) else item.long() if item.dim() else item.item())
    if any(isinstance(item, Tensor) for item in items):  # Beside an array, an int counts as an array too.
        items = [as_array([item]) if isinstance(item, int | torch.SymInt) else item for item in items]

    def width(item: Any) -> int:
        is_mask = isinstance(item, Tensor) and item.dtype == torch.bool
        return 0 if item is None or item is ... else item.dim() if is_mask else 1

    dim, flipped = 0, []
    for place, item in enumerate(items):
        if type(item) is slice and item.step is not None and item.step < 0:
            start, stop = (None if bound is None else -1 - bound for bound in (item.start, item.stop))
            items[place] = slice(start, stop, -item.step)
            flipped.append(dim)
        dim += a.dim() - sum(map(width, items)) if item is ... else width(item)
    return items, flipped


@equivalent("ndarray.__getitem__", scalars=True)
def _get_item(a: Tensor, index: Any) -> Tensor:
    items, flipped = _index(a, index)
    found = (a.flip(flipped) if flipped else a)[tuple(items)]
    if not found.dim() and any(item is ... for item in items):
        raise refusal("a view without dimensions")
    return found.view(found.shape) if found is a else found if found.dim() else found.clone()


@equivalent("ndarray.__setitem__")
def _set_item(a: Tensor, index: Any, value: Any) -> None:
    items, flipped = _index(a, index)
    if flipped:
        raise refusal("a write that runs backwards")
    a[tuple(items)] = as_array(value, a.dtype).clone()


@equivalent("copyto")
def _copy_to(dst: Tensor, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    numpy.copyto(sample(dst), sample(operand(src)), casting)  # which refuses what may not be cast
    dst.copy_(torch.where(as_array(where), as_array(src, dst.dtype), dst))


@equivalent("ndarray.fill")
def _fill_in_place(a: Tensor, value: Any) -> None:
    _set_item(a, ..., value)
