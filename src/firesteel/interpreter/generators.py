"""Suspending and resuming the frames of generators. A generator's whole state is one tuple, kept through the host."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from . import tracebacks
from .decoding import ITERATOR_SLOTS
from .errors import Thrown
from .frames import Frame
from .lookup import ENTERED
from .registry import resolves
from .twins.generator import CREATED, FINISHED, NEVER_FINALISED, RUNNING, SUSPENDED, Generator, resume
from .twins.primitives import EXHAUSTED
from .twins.statements import delegate_throw

if TYPE_CHECKING:
    from .machine import Machine  # a circle for types only: the machine calls this module, and passes itself


def _store(machine: Machine, generator: object, status: str, frame: Frame) -> None:
    shape = None
    values: tuple[object, ...] = ()
    if status in (CREATED, SUSPENDED):
        # A resting frame does not refer to its generator, so that dropping the generator finalises it at once.
        shape, values = (frame.code, frame.pc, False, len(frame.stack)), (*frame.values()[:-1], None)
    machine.host.write_attribute(generator, "state", (status, frame.code, shape, values))


def start_generator(machine: Machine, frame: Frame) -> Generator:
    generator = machine.host.made(object.__new__(Generator))
    if not machine.is_real:
        NEVER_FINALISED.add(id(generator))
    _store(machine, generator, CREATED, frame)
    return generator


def suspend_generator(machine: Machine, frame: Frame) -> None:
    _store(machine, frame.generator, SUSPENDED, frame)


def finish_generator(machine: Machine, frame: Frame, error: object) -> Any:
    """Mark a generator as finished. Returns the exception that its caller gets in place of `error`."""
    _store(machine, frame.generator, FINISHED, frame)
    if not isinstance(error, StopIteration) or frame.is_twin:
        return error
    replacement = machine.host.made(RuntimeError("generator raised StopIteration"))
    tracebacks.set_cause(replacement, error)
    tracebacks.set_context(replacement, error)
    return replacement


@resolves(resume, needs_frame=True)
def resume_generator(machine: Machine, generator: object, value: object, error: Any, in_loop: bool = False) -> object:
    """Push the generator's frame, and send it `value` or throw `error` into it."""
    status, _, shape, values = machine.host.read_attribute(generator, "state")
    if status == RUNNING:
        raise Thrown(ValueError("generator already executing"))
    if status == FINISHED:
        if error is not None:
            raise Thrown(error, fresh=False, chain=False)
        if in_loop:
            return EXHAUSTED
        raise Thrown(StopIteration())
    if status == CREATED and value is not None:
        raise Thrown(TypeError("can't send non-None value to a just-started generator"))
    frame = Frame.from_values(shape, values)
    frame.generator, frame.in_loop = generator, in_loop
    machine.enter(frame)
    try:
        _store(machine, generator, RUNNING, frame)
    except BaseException:
        machine.frames.pop()
        raise
    if error is None:
        frame.stack.append(value)
        frame.pc += 1
        return ENTERED
    delegation = frame.program.instructions[frame.pc][1]
    if delegation is None:
        machine.host.raising(error)
        tracebacks.chain(error, frame.handled)
        raise Thrown(error, fresh=False, chain=False)
    # In `yield from`, the throw takes the place of the next send.
    frame.pc = delegation
    result = machine.call(delegate_throw, (frame.stack[-ITERATOR_SLOTS], error, frame.handled is not None), {})
    if result is not ENTERED:
        frame.stack.append(result)
        frame.pc += 1
    return ENTERED
