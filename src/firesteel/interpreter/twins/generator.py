"""The object that a generator function returns inside the interpreter. It also works when native code drives it."""

import sys
import types
from collections.abc import Callable
from typing import Any

from ..host import NativeCalls
from .primitives import is_a, type_name
from .statements import as_exception, is_exception_class

CREATED, SUSPENDED, RUNNING, FINISHED = "created", "suspended", "running", "finished"

NEVER_FINALISED: set[int] = set()
"""The ids of generators made under a host that only pretends. Closing one would run its `finally` blocks for real."""

ITERATOR_CLASSES: dict[types.CodeType, type] = {}
"""For a twin that is written as a generator, the builtin class that it stands for."""

_CLOSE_RETURNS_VALUE = sys.version_info >= (3, 13)


def resume(generator: "Generator", value: object, error: BaseException | None) -> object:
    """Send `value` or throw `error`. Called natively, it starts a machine of its own."""
    from ..assembly import Machine  # a circle: the machine calls this module

    return Machine.calling(NativeCalls(), resume, (generator, value, error), {}).run()


def visible_class(generator: "Generator") -> type:
    return class_for_code(generator.state[1])


def class_for_code(code: types.CodeType) -> type:
    return ITERATOR_CLASSES.get(code, types.GeneratorType)


def finalise(generator: "Generator", result: object) -> object:
    try:
        generator.close()
    except Exception:
        pass
    return result


def _instantiate(cls: type, value: Any) -> BaseException:
    if is_a(value, cls):
        return value
    if value is None:
        return as_exception(cls)
    return cls(*value) if is_a(value, tuple) else cls(value)


def delegate_of(shape: Any, values: tuple[object, ...]) -> object:
    """The iterator of the `yield from` that a suspended frame is in, if any."""
    from ..decoding import ITERATOR_SLOTS
    from ..frames import Frame

    frame = Frame.from_values(shape, values)
    return None if frame.program.instructions[frame.pc][1] is None else frame.stack[-ITERATOR_SLOTS]


class Generator:
    """`state` is the status, the code, and the shape and values of the resting frame."""

    state: tuple[str, types.CodeType, Any, tuple[Any, ...]]

    __class__ = property(visible_class)  # type: ignore[assignment]

    def __iter__(self) -> "Generator":
        return self

    def __next__(self) -> object:
        return resume(self, None, None)

    def send(self, value: object, /) -> object:
        return resume(self, value, None)

    def throw(self, error: Any, value: object = None, traceback: object = None, /) -> object:
        if traceback is not None and not is_a(traceback, types.TracebackType):
            raise TypeError("throw() third argument must be a traceback object")
        if is_exception_class(error):
            try:
                error = _instantiate(error, value)
            except Exception as failure:
                error = failure
        elif not is_a(error, BaseException):
            raise TypeError(
                f"exceptions must be classes or instances deriving from BaseException, not {type_name(error)}"
            )
        elif value is not None:
            raise TypeError("instance exception may not have a separate value")
        if traceback is not None:
            error.__traceback__ = traceback
        return resume(self, None, error)

    def close(self) -> object:
        if self.state[0] == FINISHED:
            return None
        try:
            resume(self, None, GeneratorExit())
        except GeneratorExit:
            return None
        except StopIteration as stop:
            return stop.value if _CLOSE_RETURNS_VALUE else None
        raise RuntimeError("generator ignored GeneratorExit")

    def __del__(
        self, pretended: set[int] = NEVER_FINALISED, finalizing: Callable[..., object] = sys.is_finalizing
    ) -> None:
        if id(self) in pretended:
            pretended.discard(id(self))
        elif not finalizing() and vars(self).get("state", (FINISHED,))[0] == SUSPENDED:
            self.close()

    def __getattr__(self, name: str) -> object:
        if name in ("__name__", "__qualname__"):
            return getattr(self.state[1], "co_" + name.strip("_"))
        raise AttributeError(f"'generator' object has no attribute '{name}'", name=name, obj=self)

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError("cannot pickle 'generator' object")

    def __repr__(self) -> str:
        return f"<generator object {self.__qualname__} at {id(self):#x}>"

    @property
    def gi_code(self) -> types.CodeType:
        return self.state[1]

    @property
    def gi_running(self) -> bool:
        return self.state[0] == RUNNING

    @property
    def gi_suspended(self) -> bool:
        return self.state[0] == SUSPENDED

    if sys.version_info >= (3, 15):

        @property
        def gi_state(self) -> str:
            names = {CREATED: "GEN_CREATED", RUNNING: "GEN_RUNNING", SUSPENDED: "GEN_SUSPENDED", FINISHED: "GEN_CLOSED"}
            return names[self.state[0]]

    @property
    def gi_yieldfrom(self) -> object:
        return delegate_of(*self.state[2:]) if self.gi_suspended else None

    @property
    def gi_frame(self) -> object:
        """Enough of a frame for `inspect.getgeneratorstate`."""
        return None if self.state[0] == FINISHED else types.SimpleNamespace(f_code=self.state[1], f_back=None)
