"""The one control-flow operator that PyTorch lacks. Only a backward graph holds it, so it is never exported."""

from typing import NoReturn


class WhileLoopBackward:
    """`while_loop_backward(step, back, count, first, gradients, others)` gives the gradients of a finished loop.

    It finds each round's state again by `step(*state, *others)`, starting from `first`. Then it goes through the
    `count` states in reverse, and `back(*gradients, *state, *others)` gives the gradients before each.
    """

    namespace = "higher_order"
    __name__ = "while_loop_backward"

    def name(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return self.__name__

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, *args: object) -> NoReturn:
        raise TypeError("a back end runs this operator itself")


while_loop_backward = WhileLoopBackward()
