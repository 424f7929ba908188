"""Keeping signal handlers' exceptions out of PyTorch's Python while we compile.

Under a dispatch mode, PyTorch's C++ calls back into Python from places that end the process if the call raises. So a
handler still runs at once, but an exception that would start in one of PyTorch's frames waits for one of ours. So
does one that would cut short an `__enter__` or an `__exit__`, and leave a mode of ours on the thread.
"""

import contextlib
import ctypes
import os
import signal
import threading
import types
from collections.abc import Callable, Iterator

from firesteel.core.breaks import TORCH_FOLDER

NUMBERS = tuple(signal.valid_signals())
_SIGACTION_BYTES = 512  # more than `struct sigaction` takes anywhere

Handler = Callable[[int, types.FrameType | None], object]


class _Held(threading.local):
    active = False
    error: BaseException | None = None


_held = _Held()


class _Holding:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: types.FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            if not _held.active or _is_safe(frame) or _held.error is not None:  # a second Ctrl-C does not wait
                raise
            _held.error = error


def _is_safe(frame: types.FrameType | None) -> bool:
    if frame is not None and frame.f_code.co_filename.startswith(TORCH_FOLDER):
        return False
    while frame is not None and frame.f_code.co_name not in ("__enter__", "__exit__"):
        frame = frame.f_back
    return frame is None


def raise_held() -> None:
    """Call this now and then in long work, where an exception is safe."""
    if (error := _held.error) is not None:
        _held.error = None
        raise error


@contextlib.contextmanager
def signals_kept_from_pytorch() -> Iterator[None]:
    if _held.active or os.name != "posix" or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        _held.active = True
        for number in NUMBERS:
            if callable(handler := signal.getsignal(number)):
                _install(number, _Holding(handler))
        yield
    finally:
        _held.active = False
        try:
            raise_held()
        finally:
            for number in NUMBERS:
                while isinstance(handler := signal.getsignal(number), _Holding):
                    _install(number, handler.handler)


def _install(number: int, handler: Handler) -> None:
    """Change Python's handler alone: `signal.signal` would also drop the OS's flags, and a native library's handler."""
    sigaction, saved = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, saved)
    try:
        signal.signal(number, handler)
    finally:
        sigaction(number, saved, None)
