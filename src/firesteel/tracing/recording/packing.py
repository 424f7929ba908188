"""Packed sequences. PyTorch's own functions loop over the batch sizes in C++, so a graph holds these in their place.

A packed tensor has the rows of step 0, then those of step 1, and so on. `batch_sizes` counts the rows of each step.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.nn.functional as F

from firesteel.core.cells import CELLS, ON_TENSORS, CellState
from firesteel.core.size import TracedSize
from firesteel.tracing.recording.errors import GUESS, Unsupported
from firesteel.tracing.recording.memory import has_value
from firesteel.tracing.recording.natives import handles

if TYPE_CHECKING:
    # A circle of types only: the recorder calls the handlers, and passes itself.
    from firesteel.tracing.recording.recorder import Recorder

Tensor = torch.Tensor


class _Grid:
    """Where the rows of a packed tensor lie among `steps` by `batch` places. Both may be more than are filled."""

    def __init__(self, sizes: Tensor, steps: TracedSize, batch: TracedSize, device: torch.device) -> None:
        step, column = (torch.arange(cast(int, count), device=device) for count in (steps, batch))
        sizes = sizes.to(device)
        sizes = torch.where(step < sizes.shape[0], sizes[step.clamp(max=sizes.shape[0] - 1)], 0)
        self.filled = column < sizes[:, None]
        self._rows = torch.where(self.filled, (sizes.cumsum(0) - sizes)[:, None] + column, 0)

    def padded(self, packed: Tensor, padding: float = 0) -> Tensor:
        filled = self.filled[(..., *[None] * (packed.dim() - 1))]
        return torch.where(filled, packed[self._rows], packed.new_full((), padding)).contiguous()

    def packed(self, padded: Tensor, rows: TracedSize) -> Tensor:
        places = torch.arange(self._rows.numel(), device=padded.device)
        # The empty places all go to one spare row.
        targets = torch.where(self.filled, self._rows, cast(int, rows)).flatten()
        sources = places.new_zeros(rows + 1).scatter(0, targets, places)[:rows]
        return padded.flatten(0, 1).index_select(0, sources)


def _count(rec: "Recorder", tensor: Tensor) -> Any:
    count = tensor.item()
    rec.check(count >= 1, GUESS)
    return count


def _full_sizes(rec: "Recorder", batch_sizes: Tensor, data: Tensor) -> Tensor:
    """The batch sizes, with zeros after them if that makes their number known before the graph runs."""
    node, sizes = vars(batch_sizes).get("_firesteel_full_sizes", (None, batch_sizes))
    if node is rec.dispatcher.read(batch_sizes):
        rec.check(sizes.sum() == data.shape[0], GUESS)
        return sizes
    if batch_sizes.dim() != 1 or batch_sizes.dtype != torch.int64 or not batch_sizes.is_cpu:
        raise RuntimeError("batch_sizes must be a vector of int64 on the CPU")
    is_sorted = (batch_sizes <= batch_sizes.cummin(0).values).all()
    rec.check(is_sorted & (batch_sizes > 0).all() & (batch_sizes.sum() == data.shape[0]), GUESS)
    return batch_sizes


@handles("_pack_padded_sequence")
def _pack(rec: "Recorder", function: Callable[..., Any], padded: Tensor, lengths: Tensor, batch_first: bool, /) -> Any:
    padded = padded.transpose(0, 1) if batch_first else padded
    steps, batch = padded.shape[:2]
    if not lengths.is_cpu or lengths.dtype != torch.int64 or lengths.shape != (batch,) or padded.numel() == 0:
        raise RuntimeError("the lengths must be a vector of int64 on the CPU, with one for each sequence")
    rec.check(((lengths > 0) & (lengths <= steps)).all() & (lengths[1:] <= lengths[:-1]).all(), GUESS)
    sizes = (torch.arange(steps, device="cpu")[:, None] < lengths).sum(1)
    data = _Grid(sizes, steps, batch, padded.device).packed(padded, _count(rec, lengths.sum()))
    batch_sizes = sizes[torch.arange(_count(rec, lengths[0]), device="cpu")]
    node = rec.dispatcher.read(batch_sizes)
    vars(batch_sizes)["_firesteel_full_sizes"] = node, sizes
    rec.tape.elements[node, 0] = batch
    return data, batch_sizes


@handles("_pad_packed_sequence")
def _pad(
    rec: "Recorder",
    function: Callable[..., Any],
    data: Tensor,
    batch_sizes: Tensor,
    batch_first: bool,
    padding: float,
    steps: TracedSize,
    /,
) -> tuple[Tensor, Tensor]:
    sizes, batch = _full_sizes(rec, batch_sizes, data), _count(rec, batch_sizes[0])
    rec.check(steps >= batch_sizes.shape[0], GUESS)
    grid = _Grid(sizes, steps, batch, data.device)
    padded = grid.padded(data, padding)
    return padded.transpose(0, 1) if batch_first else padded, grid.filled.sum(0).cpu()


def _round(name: str, weights: Sequence[Any], *operands: Tensor) -> list[Tensor]:
    """One step of one layer. A sequence that has ended, or going backwards has not begun, keeps its state."""
    (*state, projected, filled), (weight, bias, projection) = operands, weights
    cell = CELLS[name]
    inputs, products = (each.chunk(cell.gates, 1) for each in (projected, F.linear(state[0], weight, bias)))
    hidden, memory, _ = cell.step(ON_TENSORS, CellState(state[0], state[-1]), inputs, products)
    hidden = hidden if projection is None else F.linear(hidden, projection)
    return [*(torch.where(filled[:, None], new, old) for new, old in zip((hidden, memory), state)), hidden]


def recurrent_layers(rec: "Recorder", name: str, *args: Any) -> tuple[Tensor, ...]:
    """PyTorch's recurrent function `name`, in its form for packed sequences. Each layer and direction is a scan."""
    data, batch_sizes, first, parameters, has_biases, layers, dropout, training, bidirectional = args
    if not (has_value(data) and data.is_cpu) or torch.is_autocast_enabled("cpu"):
        raise Unsupported("unsupported-operator", "a recurrent layer has a packed sequence on a GPU or in autocast")
    directions = 1 + bidirectional
    first = first if name == "lstm" else [first]
    sizes, batch = _full_sizes(rec, batch_sizes, data), first[0].shape[1]
    rec.check(sizes[0] == batch, GUESS)
    grid, each, last = _Grid(sizes, sizes.shape[0], batch, data.device), len(parameters) // (layers * directions), []

    def one_way(index: int, data: Tensor) -> Tensor:
        inward, recurrent, *rest = parameters[index * each : (index + 1) * each]
        inward_bias, bias, projection = [*[None] * (2 * (not has_biases)), *rest, None][:3]
        sliced = [grid.padded(F.linear(data, inward, inward_bias)), grid.filled]
        *state, outputs = rec.scan(
            lambda *operands: rec.call(_round, (name, (recurrent, bias, projection), *operands), {}),
            [part[index] for part in first],
            [tensor.flip(0) for tensor in sliced] if index % directions else sliced,
        )
        last.append(state)
        return grid.packed(outputs.flip(0) if index % directions else outputs, data.shape[0])

    for layer in range(layers):
        data = F.dropout(data, dropout, training) if layer else data
        data = torch.cat([one_way(layer * directions + way, data) for way in range(directions)], 1)
    return data, *map(torch.stack, zip(*last))
