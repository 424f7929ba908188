"""How the program's exceptions are told apart from the interpreter's own."""

from .host import Suspend


class Thrown(BaseException):
    """Carries an exception of the interpreted program to the machine's loop.

    `fresh` says that it was just made. `chain` says that it takes the handled exception as its context, and `trace`
    that the current frame joins its traceback; a bare `raise` does neither.
    """

    def __init__(self, error: BaseException, *, fresh: bool = True, chain: bool = True, trace: bool = True) -> None:
        self.error = error
        self.fresh = fresh
        self.chain = chain
        self.trace = trace


class InterpreterFault(Suspend):
    """A bug in the interpreter or in a hook. Its cause is the original exception."""
