"""Fake tensors and their dispatch mode, without the second that importing Dynamo costs."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from threading import get_ident
from typing import Any

import torch
import torch._compile
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import fake_impls, fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree

__all__ = ["FakeTensor", "LazyFakeMode", "OpOverload", "OpOverloadPacket", "pytree"]

DataDependent = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
NoFakeKernel = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException)
no_torch_function = torch._C.DisableTorchFunctionSubclass
dispatch_of_plain_tensors = torch._C._disabled_torch_dispatch_impl
check, check_index = torch._check, torch._check_index

_FAKE = torch._C._TorchDispatchModeKey.FAKE
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_DEVICE = torch.ops.prim.device.default
_META = torch.device("meta")


class _WithoutDynamo:
    """While a thread is inside, its calls of PyTorch's reference operators do not import Dynamo.

    Their wrapper imports it only to switch it off, which is moot while nothing has imported it, and caches the result
    in an attribute. A `getattr` among the wrapper's globals answers for that attribute, until the last thread leaves.
    """

    def __init__(self) -> None:
        self._threads: list[int] = []

    def _getattr(self, owner: object, name: str, *default: object) -> object:
        if name == "__dynamo_disable" and "torch._dynamo" not in sys.modules and get_ident() in self._threads:
            return owner
        return getattr(owner, name, *default)

    def __enter__(self) -> None:
        self._threads.append(get_ident())
        vars(torch._compile)["getattr"] = self._getattr

    def __exit__(self, *_: object) -> None:
        self._threads.remove(get_ident())
        if not self._threads:  # No lock: a thread that enters just now at worst imports Dynamo, as eager would.
            vars(torch._compile).pop("getattr", None)


_without_dynamo = _WithoutDynamo()


class LazyFakeMode(FakeTensorMode):
    """A fake mode that hands operators to `handle`, and sets PyTorch's own rules up only if `by_pytorch` needs them."""

    in_kernel_invocation: bool

    def __new__(cls, handle: Callable[..., Any]) -> "LazyFakeMode":
        return object.__new__(cls)  # newer versions ask Dynamo's configuration which class to make

    def __init__(self, handle: Callable[..., Any]) -> None:
        self.handle = handle
        self.depth = 0
        self.shape_env: Any = None
        self.allow_meta = self._allow_unsafe_data_ptr_access = True
        self.propagate_real_tensors = self._complete = False
        self._mode_key = _FAKE
        self._outer_modes: list[Any] = []
        self._new_fakes: dict[torch.device, tuple[torch.device, dict[str, object]]] = {}

    def _set_up(self) -> None:
        if not self._complete:
            self._complete = True
            in_kernel = self.in_kernel_invocation
            FakeTensorMode.__init__(self, shape_env=self.shape_env, static_shapes=True)
            self.in_kernel_invocation = in_kernel
            self.allow_scalar_outputs, self.cache_enabled = True, False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or self._complete:
            raise AttributeError(name)
        self._set_up()
        return getattr(self, name)

    def __enter__(self) -> "LazyFakeMode":
        _without_dynamo.__enter__()
        self._outer_modes.append(torch._C._unset_dispatch_mode(_FAKE))
        torch._C._set_dispatch_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._unset_dispatch_mode(_FAKE)
        if (outer := self._outer_modes.pop()) is not None:
            torch._C._set_dispatch_mode(outer)
        _without_dynamo.__exit__()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: OpOverload, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        if op is _DEVICE and type(args[0]) is FakeTensor:
            return _META if self.in_kernel_invocation else args[0].fake_device
        if self.depth:
            return self.dispatch(op, types, args, kwargs or {})
        return self.handle(op, types, args, kwargs or {})

    def by_pytorch(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """The result of `op` on fakes, by PyTorch's own rules."""
        self._set_up()
        self.depth += 1
        try:
            with no_fake_mode(), python_dispatcher(self.shape_env is not None), _quiet(), torch.no_grad():
                with _without_dynamo:
                    return self.dispatch(op, (FakeTensor,), args, kwargs)
        finally:
            self.depth -= 1

    def by_meta_kernel(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """The result of `op` on fakes, as meta tensors."""
        with no_fake_mode(), fake_tensor.in_kernel_invocation_manager(self), torch._C._AutoDispatchBelowAutograd():
            with torch._C._DisableAutocast(), _without_dynamo:
                return op(*args, **kwargs)

    def make(self, meta: torch.Tensor, device: torch.device) -> FakeTensor:
        """A fake like `meta`, with a version counter of its own.

        The constructor is slow, so it only shows, once for each device, which attributes a new fake has.
        """
        with torch._C._AutoDispatchBelowADInplaceOrView():
            if (known := self._new_fakes.get(device)) is None:
                first = FakeTensor(self, meta, device)
                known = self._new_fakes[device] = first.fake_device, vars(first).copy()
            fake = torch.Tensor._make_subclass(
                FakeTensor, meta, meta.requires_grad, dispatch_device=True, device_for_backend_keys=known[0]
            )
        torch._C._set_warn_deprecated_on_mutable_data_ptr(fake)
        vars(fake).update(known[1])
        return fake

    def reshape_in_place(self, fake: torch.Tensor, like: torch.Tensor) -> None:
        """Give `fake` the geometry of the meta tensor `like`."""
        geometry = like.untyped_storage(), like.storage_offset(), like.shape, like.stride()
        with self.shape_env.suppress_guards() if self.shape_env else contextlib.nullcontext():
            self.by_meta_kernel(torch.ops.aten.set_.source_Storage_storage_offset, (fake, *geometry), {})


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs a traceback for each error of a meta kernel, which here is just the user's exception."""
    before, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    try:
        yield
    finally:
        fake_tensor.log.disabled = before


class no_fake_mode:
    """Leaves the fake mode, if there is one."""

    def __enter__(self) -> None:
        self._mode = torch._C._unset_dispatch_mode(_FAKE)

    def __exit__(self, *_: object) -> None:
        if self._mode is not None:
            torch._C._set_dispatch_mode(self._mode)


class plain_kernels:
    """Runs operators on real or meta tensors with no mode, subclass, autocast or Python dispatcher in the way."""

    def __enter__(self) -> None:
        self._mode = torch._C._unset_dispatch_mode(_FAKE)
        self._guards: list[contextlib.AbstractContextManager[object]] = [
            torch._C._DisableTorchDispatch(),
            torch._C._DisableAutocast(),
            torch._C._DisableFuncTorch(),
            torch._C._DisablePythonDispatcher(),
            torch._C.DisableTorchFunction(),
        ]
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        while self._guards:
            self._guards.pop().__exit__(None, None, None)
        if self._mode is not None:
            torch._C._set_dispatch_mode(self._mode)


def python_dispatcher(enabled: bool) -> contextlib.AbstractContextManager[object]:
    """With it, operators whose C++ kernels cannot take symbolic sizes run their Python twins."""
    return torch._C._EnablePythonDispatcher() if enabled else contextlib.nullcontext()


def is_composite(op: OpOverload) -> bool:
    """Whether `op` is defined only in terms of other operators."""
    name = op.name()
    if not torch._C._dispatch_has_kernel(name):
        return False
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(has(name, _COMPOSITE) and not has(name, "CPU") and not has(name, "CompositeExplicitAutograd"))


def tracks_itself(op: OpOverload) -> bool:
    """Whether a composite, such as `narrow`, marks its result as a view or counts its write without its parts."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "ADInplaceOrView"))


def decompose(op: OpOverload, args: Any, kwargs: Any, symbolic: bool) -> Any:
    return op.decompose(*args, **kwargs) if symbolic else op._op_dk(_COMPOSITE, *args, **kwargs)


def has_fake_rule(op: OpOverload) -> bool:
    """Whether fake tensors know more about `op` than its meta kernel does."""
    return op in fake_impls.op_implementations_dict


def set_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)
