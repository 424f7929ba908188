"""Random operators that write in place. The layout of their tensor decides which element gets which number.

PyTorch fills a tensor in the order of its memory. Most functional twins draw into a clone, which keeps that order.
The rules here are for those that would give other values.
"""

import functools
from typing import Any

import torch

from firesteel.core.premises import with_recipe
from firesteel.core.registry import recording
from firesteel.torch_private.rewriting import Operator, schema
from firesteel.tracing.recording.dispatch import OperatorDispatcher
from firesteel.tracing.recording.errors import Unsupported
from firesteel.tracing.recording.functional_twins import define_operator
from firesteel.tracing.recording.memory import value_of

aten = torch.ops.aten


@recording(aten.bernoulli_.float)
def _bernoulli(
    d: OperatorDispatcher, target: torch.Tensor, p: float = 0.5, *, generator: torch.Generator | None = None
) -> object:
    """`bernoulli.p` fills a contiguous tensor, so it is given the dimensions in the order of the target's memory."""
    spec = value_of(target).spec
    if generator is not None:
        return NotImplemented
    if spec.symbolic and not spec.is_dense():  # The order of its dimensions may vary from call to call.
        return d.store(target, d.tape.call(_with_same_strides(aten.bernoulli_.float), d.read(target), p))
    ordered = target if spec.is_contiguous else d.record(aten.permute.default, target, list(spec.order))
    d.store(ordered, d.tape.call(aten.bernoulli.p, d.read(ordered), p))
    return target


@recording(aten.normal_.default)
def _normal(
    d: OperatorDispatcher,
    target: torch.Tensor,
    mean: float = 0,
    std: float = 1,
    *,
    generator: torch.Generator | None = None,
) -> object:
    """A clone of a tensor with gaps may be contiguous, and the CPU has another algorithm for those."""
    if generator is not None or value_of(target).spec.is_dense():
        return NotImplemented
    return d.store(target, d.tape.call(_with_same_strides(aten.normal_.default), d.read(target), mean, std))


@recording(getattr(aten.random_, "from"))
def _integers(
    d: OperatorDispatcher,
    target: torch.Tensor,
    low: int,
    high: int | None,
    *,
    generator: torch.Generator | None = None,
) -> object:
    """The same values as its twin, whose name is a keyword and so cannot be written in an exported program."""
    if generator is not None or high is None:
        return NotImplemented
    return d.store(target, d.tape.call(aten.randint_like.low_dtype, d.read(target), low, high))


_FACTORIES = aten.rand, aten.randn, aten.randint, aten.randperm, aten.normal, aten.bernoulli, aten.multinomial


@recording(*[getattr(packet, name) for packet in _FACTORIES for name in packet.overloads() if name.endswith("out")])
def _into_out(d: OperatorDispatcher, *args: Any, out: torch.Tensor, **options: Any) -> object:
    """Their functional twins fill a contiguous tensor."""
    if not value_of(out).spec.is_contiguous and not value_of(out).spec.is_empty:
        raise Unsupported("unsupported-operator", "random numbers are drawn into an out= that is not contiguous")
    return NotImplemented


@functools.cache
def _with_same_strides(op: Operator) -> Any:
    """An operator that returns what `op` would write to a tensor, by drawing into a new one with its strides."""

    def draw(like: torch.Tensor, *numbers: float) -> torch.Tensor:
        return op(like.new_empty_strided(like.shape, like.stride()), *numbers).contiguous()

    numbers = [f"float {argument.name}" for argument in schema(op).arguments[1:] if not argument.kwarg_only]
    signature = f"(Tensor like, {', '.join(numbers)}) -> Tensor"
    defined = define_operator(f"{op.overloadpacket.__name__}with_same_strides", signature, draw)
    return with_recipe(defined, _with_same_strides, op)
