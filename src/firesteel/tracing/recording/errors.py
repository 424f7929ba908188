"""What the recorder raises when a tensor program cannot be captured."""


class Unsupported(BaseException):
    """Not an `Exception`, so that no handler in the user's program or in PyTorch mistakes it for its own."""

    def __init__(self, id: str, reason: str) -> None:
        super().__init__(reason)
        self.id = id
        self.reason = reason


GUESS = "the compiled graph covers only the usual case of an operator that branches on data"


def is_wrong_guess(error: BaseException) -> bool:
    """Whether a graph raised only because it does not cover this call's data, which is no fault of anyone's."""
    return GUESS in str(error)
