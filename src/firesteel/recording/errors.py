"""What the recorder raises when a tensor program cannot be captured."""


class Unsupported(BaseException):
    """Not an `Exception`, so that no handler in the user's program or in PyTorch mistakes it for its own."""

    def __init__(self, id: str, reason: str) -> None:
        super().__init__(reason)
        self.id = id
        self.reason = reason
