"""The state of PyTorch's default random generators, kept while a graph runs.

A graph that raises is run again by PyTorch, which has to draw the numbers that the graph drew and not the next ones.
"""

from collections.abc import Sequence

import torch

States = list[tuple[torch.device, torch.Tensor]]


def save(devices: Sequence[torch.device]) -> States:
    return [(device, _state(device)) for device in devices if not _is_capturing(device)]


def restore(states: States) -> None:
    for device, state in states:
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


def _state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.default_generator.get_state()
    return torch.get_device_module(device).get_rng_state(device)


def _is_capturing(device: torch.device) -> bool:
    """PyTorch may refuse to read a generator while the user captures a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
