"""What a program calls where inference tensors meet a graph that runs outside inference mode."""

from collections.abc import Callable

import torch

from firesteel.tracing.autodiff.support import snapshot


def in_mode(inference: bool, make: Callable[[], torch.Tensor]) -> torch.Tensor:
    with torch.inference_mode(inference), torch.no_grad():
        return make()


def copy(tensor: torch.Tensor, inference: bool) -> torch.Tensor:
    """A copy with the same strides and no history, as an inference tensor or an ordinary one."""
    return in_mode(inference, lambda: snapshot(tensor))
