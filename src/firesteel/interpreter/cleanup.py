"""Whether closing a generator would do anything, found by closing a copy under a host that refuses to."""

from typing import Any

from .errors import Thrown
from .frames import Frame
from .host import Host, Suspend
from .machine import Machine
from .twins.generator import SUSPENDED, Generator

_LONGEST_IDLE_UNWINDING = 200


class _ReadOnly(Host):
    def call_native(self, function: object, args: tuple[Any, ...], kwargs: dict[str, object]) -> Any:
        if function is not type.__subclasscheck__:
            raise Suspend
        return function(*args)

    def _refuse(self, *args: object) -> object:
        raise Suspend

    intercept = write_attribute = write_name = write_cell = _refuse  # type: ignore[assignment]


def has_cleanup(generator: Generator) -> bool:
    status, _, shape, values = generator.state
    if status != SUSPENDED:
        return False
    frame = Frame.from_values(shape, values)
    if any(type(value) is Generator and has_cleanup(value) for value in frame.stack):
        return True
    if frame.pc not in frame.program.handlers:
        return False
    machine = Machine(_ReadOnly(), [frame])
    machine.pending = Thrown(GeneratorExit())
    try:
        error = machine.run_to_error(_LONGEST_IDLE_UNWINDING)
    except Suspend:
        return True
    return not machine.finished or not (error is None or isinstance(error, GeneratorExit))
