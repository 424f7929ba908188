"""Autograd numbers its nodes in the order in which a thread makes them."""

import torch

next_number = torch._C._autograd._get_sequence_nr


def running_number() -> int | None:
    """That of the node whose backward this thread is in."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())
