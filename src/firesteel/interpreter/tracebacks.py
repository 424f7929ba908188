"""Real frames that stand for interpreted ones, in tracebacks and beneath native callees."""

import functools
import os
import types
from collections.abc import Callable
from typing import Any

from .decoding import DecodedCode
from .frames import Frame

_INTERPRETER = os.path.dirname(__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CALL_CONSTANT = compile("(0.5).__call__()", __file__, "eval")
_LONG_FORM = 0x80 | 14 << 3


def _caller(*call: Any) -> object:
    return call[0](*call[1], **call[2])


def _idle() -> Any:
    yield


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 64 else bytes([number & 63 | 64]) + _varint(number >> 6)


@functools.lru_cache(maxsize=4096)
def _relocated(code: types.CodeType, program: DecodedCode, pc: int) -> types.CodeType:
    """A copy of `code` with every instruction at the source position of `pc`."""
    line, end_line, *columns = program.position(pc)
    position = _varint((end_line or line) - line)
    position += b"".join(_varint(0 if column is None else column + 1) for column in columns)
    original = program.code
    first_line = min(line, original.co_firstlineno)
    first, other = (bytes([_LONG_FORM]) + _varint(lines << 1) + position for lines in (line - first_line, 0))
    return code.replace(
        co_filename=original.co_filename,
        co_name=original.co_name,
        co_qualname=original.co_qualname,
        co_firstlineno=first_line,
        co_linetable=first + other * (len(code.co_code) // 2 - 1),
    )


def stand_in(frame: Frame) -> types.FrameType:
    """A real frame with the file, name, line and globals of `frame`. A generator's frame holds no caller alive."""
    return types.FunctionType(_relocated(_idle.__code__, frame.program, frame.pc), frame.globals)().gi_frame


def extend_traceback(error: BaseException, frame: Frame) -> None:
    set_traceback(error, types.TracebackType(traceback_of(error), stand_in(frame), 0, frame.line))


def call_from(frame: Frame | None, handled: BaseException | None, *call: Any) -> object:
    """Make a native call that sees `frame` as its caller, and `handled` as the exception being handled."""
    caller = (
        _caller
        if frame is None
        else types.FunctionType(_relocated(_caller.__code__, frame.program, frame.pc), frame.globals)
    )
    if handled is None:
        return caller(*call)
    traceback, context = traceback_of(handled), context_of(handled)
    try:
        raise handled
    except BaseException:
        set_traceback(handled, traceback)
        set_context(handled, context)
        return caller(*call)


def beneath(frames: list[tuple[Frame, Any]], call: Callable[[], object]) -> Callable[[], Any]:
    """Wrap `call` in real frames that mirror a whole stack, given as frames with their variables, outermost first."""
    for frame, variables in reversed(frames):
        code = _relocated(_CALL_CONSTANT, frame.program, frame.pc).replace(co_consts=(call,))
        call = functools.partial(eval, code, frame.globals, variables)
    return call


def _is_copy(code: types.CodeType, template: types.CodeType) -> bool:
    same_names = code.co_varnames == template.co_varnames and code.co_names == template.co_names
    return same_names and code.co_code == template.co_code


def hide_own_frames(error: BaseException) -> None:
    """Drop the compiler's frames from the traceback of an exception that came out of a native call."""
    kept: list[types.TracebackType] = []
    entry = traceback_of(error)
    while entry is not None:
        code = entry.tb_frame.f_code
        is_caller = any(_is_copy(code, template) for template in (_caller.__code__, _CALL_CONSTANT))
        if not (is_caller or code.co_filename.startswith(_INTERPRETER if kept else _PACKAGE)):
            kept.append(entry)
        entry = entry.tb_next
    for outer in reversed(kept):
        if outer.tb_next is not entry:
            outer = types.TracebackType(entry, outer.tb_frame, outer.tb_lasti, outer.tb_lineno)
        entry = outer
    set_traceback(error, entry)


def chain(error: BaseException, handled: BaseException | None) -> None:
    """Make `handled` the context of `error`, and cut the chain where it would become a cycle."""
    if handled is None or handled is error:
        return
    link, seen = handled, set()
    while id(link) not in seen and (context := context_of(link)) is not None:
        seen.add(id(link))
        if context is error:
            set_context(link, None)
            break
        link = context
    set_context(error, handled)


# The descriptors themselves, as a subclass may override attribute access.
_fields = vars(BaseException)
traceback_of, set_traceback = _fields["__traceback__"].__get__, _fields["__traceback__"].__set__
context_of, set_context = _fields["__context__"].__get__, _fields["__context__"].__set__
set_cause = _fields["__cause__"].__set__
