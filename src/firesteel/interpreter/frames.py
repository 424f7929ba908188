"""Frames, which are all the state of a run, and the binding of arguments to their slots."""

import inspect
import types
from collections.abc import Sequence
from typing import Any

from .decoding import DecodedCode, program_of
from .errors import Thrown
from .host import MISSING, Host

Shape = tuple[types.CodeType, int, bool, int]

_JUMPS = ("JUMP", "BRANCH")
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class Frame:
    """One activation. While it waits for a callee, `pc` stays on the instruction that will receive the result."""

    __slots__ = (
        "program",
        "pc",
        "slots",
        "stack",
        "globals",
        "namespace",
        "handled",
        "generator",
        "in_loop",
        "entered_at",
    )

    def __init__(self, program: DecodedCode, slots: list[Any], globals: Any) -> None:
        self.program = program
        self.pc = 0
        self.slots = slots
        self.stack: list[Any] = []
        self.globals = globals  # None in a twin, whose globals are constants
        self.namespace: Any = None  # of a class body
        self.handled: BaseException | None = None
        self.generator: Any = None
        self.in_loop = False  # a generator whose end gives EXHAUSTED in place of StopIteration
        self.entered_at: int | None = None

    @property
    def shape(self) -> Shape:
        return self.program.code, self.pc, self.in_loop, len(self.stack)

    def values(self) -> list[Any]:
        """All that `shape` leaves out. The locals come first, and MISSING stands for an empty place."""
        return [*self.slots, *self.stack, self.globals, self.namespace, self.handled, self.generator]

    @classmethod
    def from_values(cls, shape: Shape, values: Sequence[Any]) -> "Frame":
        code, pc, in_loop, _ = shape
        program = program_of(code)
        count = len(program.slot_names)
        frame = cls(program, list(values[:count]), values[-4])
        frame.pc, frame.in_loop = pc, in_loop
        frame.stack = list(values[count:-4])
        frame.namespace, frame.handled, frame.generator = values[-3:]
        return frame

    @property
    def local_count(self) -> int:
        """How many leading values may be a `Deferred`. The slots that hold cells are among them."""
        return len(self.slots)

    def dead_locals(self) -> set[int]:
        live = self.program.live_slots[self.pc] | self.program.live_slots[self.pc + 1]
        return {index for index in range(len(self.slots)) if not live >> index & 1}

    @property
    def code(self) -> types.CodeType:
        return self.program.code

    @property
    def line(self) -> int:
        return self.program.position(self.pc)[0]

    @property
    def is_twin(self) -> bool:
        return self.program.is_twin

    def asserted_truth(self) -> bool | None:
        """If the instruction now running is a test of which just one outcome raises, as in `assert`: the other one."""
        instructions, branch = self.program.instructions, self.pc
        while instructions[branch][0] == "TRUTH":
            branch += 1
        if self.is_twin or branch == self.pc or instructions[branch][0] != "BRANCH":
            return None
        target, constant, expected = instructions[branch][1]
        raises = [self._leads_to_raise(pc) for pc in (target, branch + 1)]
        if constant is not True or raises[0] == raises[1]:
            return None
        return expected if raises[1] else not expected

    def _leads_to_raise(self, pc: int) -> bool:
        """Whether every path from an instruction goes forward to a `raise`."""
        reached = {pc}
        for index, (name, operands) in enumerate(self.program.instructions[pc:], pc):
            if index not in reached or name == "RAISE":
                continue
            if name in ("RETURN", "YIELD", "RERAISE", "EXIT_LOOP") or (name in _JUMPS and operands[0] <= index):
                return False
            reached.update([operands[0]] if name in _JUMPS else [], [] if name == "JUMP" else [index + 1])
        return True

    def __repr__(self) -> str:
        return f"<frame of {self.code.co_qualname} at {self.code.co_filename}:{self.line}>"


_DIRECT = Host()


def new_frame(
    host: Host, function: object, program: DecodedCode, args: tuple[object, ...], kwargs: dict[str, object]
) -> Any:
    """The frame for a call, or None if the arguments do not fit."""
    code = program.code
    reader = _DIRECT if program.is_twin else host
    if len(args) == code.co_argcount and not (kwargs or code.co_kwonlyargcount or code.co_flags & _STARRED):
        slots: Any = [*args, *[MISSING] * (program.first_free - len(args))]
    else:
        slots = _bind(host, reader, function, program, args, kwargs)
        if slots is None:
            return None
    if code.co_freevars:
        slots += reader.read_field(function, "__closure__")
    return Frame(program, slots, None if program.is_twin else host.read_field(function, "__globals__"))


def _bind(
    host: Host,
    reader: Host,
    function: object,
    program: DecodedCode,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> list[object] | None:
    code, names = program.code, program.slot_names
    positional = code.co_argcount
    named = rest = positional + code.co_kwonlyargcount
    slots = list(args[:positional])
    slots += [MISSING] * (program.first_free - len(slots))
    if code.co_flags & inspect.CO_VARARGS:
        slots[rest] = args[positional:]
        rest += 1
    elif len(args) > positional:
        return None
    others = {}
    for name, value in kwargs.items():
        if name in names[code.co_posonlyargcount : named]:
            index = names.index(name, code.co_posonlyargcount)
            if slots[index] is not MISSING:
                return None
            slots[index] = value
        else:
            others[name] = value
    if code.co_flags & inspect.CO_VARKEYWORDS:
        slots[rest] = host.made(others)
    elif others:
        return None
    defaults = keyword_defaults = None
    for index in range(min(len(args), positional), named):
        if slots[index] is not MISSING:
            continue
        if index < positional:
            defaults = defaults or reader.read_field(function, "__defaults__") or ()
            if positional - index > len(defaults):
                return None
            slots[index] = defaults[index - positional]
        else:
            if keyword_defaults is None:
                keyword_defaults = reader.read_field(function, "__kwdefaults__")
            slots[index] = MISSING if keyword_defaults is None else reader.read_name(keyword_defaults, names[index])
            if slots[index] is MISSING:
                return None
    return slots


def binding_error(host: Host, function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Thrown:
    """Python's own complaint about arguments that do not fit, got from a copy of the function that cannot run."""
    code = host.read_field(function, "__code__")
    cells = tuple(types.CellType() for _ in code.co_freevars)
    copy = types.FunctionType(code, {}, None, host.read_field(function, "__defaults__"), cells)
    keyword_defaults = host.read_field(function, "__kwdefaults__")
    copy.__kwdefaults__ = {} if keyword_defaults is None else dict(host.items(keyword_defaults))
    copy.__qualname__ = host.read_field(function, "__qualname__")
    try:
        copy(*args, **kwargs)
    except TypeError as error:
        return Thrown(error.with_traceback(None))
    raise RuntimeError(f"the arguments of {copy.__qualname__} fit after all")
