"""The equivalents of NumPy's reductions, products and other arithmetic."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy
import torch

from firesteel.capture.arrays import ufuncs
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
from firesteel.capture.arrays.functions import EQUIVALENTS, along, equivalent, promoted

Tensor = torch.Tensor


@equivalent("where", arrays=0)
def _where(condition: Any, *choices: Any) -> Any:
    if len(choices) != 2:
        return as_array(condition, *choices).nonzero(as_tuple=True)
    dtype = common_dtype(*map(operand, choices))
    return torch.where(as_array(condition, torch.bool), *[as_array(choice, dtype) for choice in choices])


@equivalent("clip", scalars=True)
def _clip(a: Tensor, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None) -> Tensor:
    bounds = {"maximum": min if a_min is None else a_min, "minimum": max if a_max is None else a_max}
    found = a.to(common_dtype(a, *[operand(bound) for bound in bounds.values() if bound is not None]), copy=True)
    for name, bound in bounds.items():
        found = found if bound is None else ufuncs.apply(name, found, bound)
    return found


@equivalent("round around", scalars=True)
def _round(a: Tensor, decimals: int = 0) -> Tensor:
    if not a.is_floating_point() or decimals < 0:
        raise refusal("this form of round")
    return (a * 10**decimals).round() / 10**decimals if decimals else a.round()


@equivalent("dot", arrays=2, scalars=True)
def _dot(a: Tensor, b: Tensor) -> Tensor:
    a, b = promoted((a, b))
    if a.dim() == 0 or b.dim() == 0:
        return a * b
    if a.shape[-1] != b.shape[max(b.dim() - 2, 0)]:
        raise ValueError("the shapes are not aligned")
    return torch.tensordot(a, b, ([a.dim() - 1], [max(b.dim() - 2, 0)]))


@equivalent("einsum", arrays=0, scalars=True)
def _einsum(subscripts: str, first: Any, second: Any, *others: Any) -> Tensor:
    return torch.einsum(subscripts, *promoted((first, second, *others)))


@equivalent("searchsorted", arrays=2, scalars=True)
def _searchsorted(a: Tensor, v: Tensor, side: str = "left") -> Tensor:
    return torch.searchsorted(*[each.contiguous() for each in promoted((a, v))], side=side)


@equivalent("argsort")
def _argsort(a: Tensor, axis: Any = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    """Unless it is asked for a stable sort, NumPy orders ties as it pleases."""
    a, dim = along(a, axis)
    return a.argsort(dim=dim, stable=True)


def _reduce(name: str, a: Tensor, axis: Any, dtype: Any, keepdims: bool, ddof: Any = 0) -> Tensor:
    typed = {} if dtype is None else {"dtype": dtype}
    result = torch_dtype(getattr(numpy, name)(sample(a), **typed).dtype)
    dims = tuple(range(a.dim())) if axis is None else as_tuple(axis)
    if not dims:
        a, dims, keepdims = a[None], (0,), False
    if name in ("var", "std"):
        return getattr(torch, name)(a if a.is_complex() else a.to(result), dims, correction=ddof, keepdim=keepdims)
    if name == "prod":
        for dim in sorted((range(a.dim())[dim] for dim in dims), reverse=True):
            a = a.prod(dim, keepdims, dtype=result)
        return a
    found: Tensor = getattr(torch, name)(a.to(result), dims, keepdims)
    return found.to(result)


def _accumulating(name: str, a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(name, a, axis, dtype, keepdims)


def _choosing(name: str, a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(name, a, axis, None, keepdims)


def _spread(name: str, a: Tensor, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Tensor:
    return _reduce(name, a, axis, None, keepdims, ddof)


def _position(name: str, a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    found: Tensor = getattr(a.byte() if a.dtype == torch.bool else a, name)(integers(axis), keepdims)
    return found


def _running(name: str, a: Tensor, axis: Any = None, dtype: Any = None) -> Tensor:
    result = torch_dtype(getattr(numpy, name)(sample(a), dtype=dtype).dtype)
    found: Tensor = getattr(torch, name)(*along(a, axis), dtype=result)
    return found


_REDUCTIONS: dict[Callable[..., Tensor], str] = {
    _accumulating: "sum prod mean",
    _choosing: "amax amin any all",
    _spread: "var std",
    _position: "argmax argmin",
    _running: "cumsum cumprod",
}
for _function, _names in _REDUCTIONS.items():
    for _name in _names.split():
        equivalent(_name, scalars=True)(functools.partial(_function, _name))
EQUIVALENTS.update(max=EQUIVALENTS["amax"], min=EQUIVALENTS["amin"])


for _ufunc, _name in {"add": "sum", "multiply": "prod", "maximum": "amax", "minimum": "amin"}.items():
    equivalent(f"{_ufunc}.reduce", scalars=True)(
        lambda a, axis=0, *, keepdims=False, _name=_name: _reduce(_name, a, axis, None, keepdims)
    )
equivalent("add.accumulate")(lambda a, axis=0: _running("cumsum", a, axis))
equivalent("maximum.accumulate")(lambda a, axis=0: a.cummax(integers(axis)).values)
equivalent("minimum.accumulate")(lambda a, axis=0: a.cummin(integers(axis)).values)


def _outer(name: str, a: Tensor, b: Tensor) -> Tensor:
    return ufuncs.apply(name, a[(..., *[None] * b.dim())], b)


for _ufunc in "add subtract multiply divide maximum minimum equal not_equal less greater".split():
    equivalent(f"{_ufunc}.outer", arrays=2, scalars=True)(functools.partial(_outer, _ufunc))


@equivalent("convolve", arrays=2)
def _convolve(a: Tensor, v: Tensor, mode: str = "full") -> Tensor:
    if a.dim() != 1 or v.dim() != 1 or mode not in ("full", "same", "valid") or common_dtype(a, v) == torch.bool:
        raise refusal("this form of convolve")
    signal, kernel = promoted((a, v) if a.shape[0] >= v.shape[0] else (v, a))
    width = kernel.shape[0]
    padding = {"full": [width - 1] * 2, "same": [width // 2, (width - 1) // 2], "valid": [0, 0]}[mode]
    return (torch.constant_pad_nd(signal, padding).unfold(0, width, 1) * kernel.flip(0)).sum(1, dtype=kernel.dtype)


@equivalent("cross", arrays=2)
def _cross(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1:] != (3,) or b.shape[-1:] != (3,):
        raise refusal("a cross product outside three dimensions")
    found: Tensor = torch.linalg.cross(*torch.broadcast_tensors(*promoted((a, b))))
    return found.contiguous()


@equivalent("trace", scalars=True)
def _trace(a: Tensor, offset: Any = 0) -> Tensor:
    return _reduce("sum", a.diagonal(integers(offset), 0, 1), -1, None, False)


@equivalent("isclose", arrays=2, scalars=True)
def _isclose(a: Tensor, b: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    a, b = map(_inexact, promoted((a, b)))
    return torch.isclose(a, b, rtol, atol, equal_nan)


@equivalent("nan_to_num", scalars=True)
def _nan_to_num(x: Tensor, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    return x.nan_to_num(nan, posinf, neginf)


@equivalent("linalg.solve", arrays=2)
def _solve(a: Tensor, b: Tensor) -> Tensor:
    if a.dim() != 2:
        raise refusal("the solutions of a batch")
    found: Tensor = torch.linalg.solve(*promoted((_inexact(a), _inexact(b))))
    return found.contiguous()


def _inexact(a: Tensor) -> Tensor:
    return a if a.is_floating_point() or a.is_complex() else a.double()


@equivalent("linalg.norm", scalars=True)
def _norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    found: Tensor = torch.linalg.norm(_inexact(x), ord, integers(axis), keepdims)
    return found


def _of_matrix(name: str, a: Tensor) -> Tensor:
    found: Tensor = getattr(torch.linalg, name)(_inexact(a))
    return found


def _transform(name: str, a: Tensor, n: Any = None, axis: Any = -1, norm: str | None = None) -> Tensor:
    result = torch_dtype(getattr(numpy.fft, name)(sample(a).repeat(2)).dtype)
    found: Tensor = getattr(torch.fft, name)(_inexact(a), integers(n), integers(axis), norm)
    return found.resolve_conj().to(result)


for _name in ("fft", "ifft", "rfft", "irfft"):
    equivalent(f"fft.{_name}")(functools.partial(_transform, _name))
for _name in ("inv", "det", "cholesky", "eigvalsh"):
    equivalent(f"linalg.{_name}", scalars=True)(functools.partial(_of_matrix, _name))


def _number(a: Tensor) -> object:
    if math.prod(a.shape) != 1:
        raise ValueError("only an array of one element is a number")
    return a.item()


equivalent("ndarray.item")(_number)
equivalent("ndarray.__len__")(lambda a: a.size(0))
