"""How much each layer loses to float8."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from firesteel.float8.casts import FORMAT_MAX, quantize
from firesteel.float8.config import USES
from firesteel.float8.float8_tensor import dequantize
from firesteel.float8.module import Float8Module


@dataclass
class Loss:
    """What was lost from one tensor of a layer, summed over the calls that were watched."""

    signal: float = 0.0
    noise: float = 0.0
    values: int = 0
    clipped_values: int = 0
    flushed_values: int = 0

    @property
    def db(self) -> float:
        """The ratio of signal to noise. A healthy e4m3 cast has about 31 dB, an e5m2 one 25."""
        if self.noise == 0:
            return math.inf
        return 10 * (math.log10(self.signal) - math.log10(self.noise)) if self.signal else -math.inf

    @property
    def clipped(self) -> float:
        """The share of values that were too large for the format, at their scale."""
        return self.clipped_values / max(self.values, 1)

    @property
    def flushed(self) -> float:
        """The share of values that were not zero and became zero."""
        return self.flushed_values / max(self.values, 1)

    def add(self, exact: Tensor, rounded: Tensor) -> None:
        self.signal += float(exact.double().square().sum())
        self.noise += float((exact.double() - rounded).square().sum())
        self.values += exact.numel()


@dataclass
class Diagnosis:
    """`layers[name]` maps "input", "weight", "grad_output" and "output" to a `Loss`, if the layer ran."""

    layers: dict[str, dict[str, Loss]] = field(default_factory=dict)

    def __repr__(self) -> str:
        width = max(map(len, ["(model)", *self.layers]))
        lines = [
            f"{'':{width}}  output" + "".join(f"  {role:^23}" for role in USES),
            f"{'layer':{width}}      dB" + "       dB clipped flushed" * len(USES),
        ]
        for name, losses in self.layers.items():
            cells = [f"{losses['output'].db:6.1f}" if losses else "never called"]
            for loss in map(losses.get, USES):
                cells.append(" " * 23 if loss is None else f"{loss.db:7.1f} {loss.clipped:7.2%} {loss.flushed:7.2%}")
            lines.append(f"{name or '(model)':{width}}  {'  '.join(cells)}")
        return "\n".join(line.rstrip() for line in lines)


@contextlib.contextmanager
def diagnose(model: nn.Module) -> Iterator[Diagnosis]:
    """Watch the float8 layers of an uncompiled model during the block. Watching changes no result."""
    diagnosis = Diagnosis()
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Float8Module)}
    for name, layer in layers.items():
        layer._observer = partial(_observe, diagnosis.layers.setdefault(name, {}))
    try:
        yield diagnosis
    finally:
        for layer in layers.values():
            layer._observer = None


def _observe(losses: dict[str, Loss], layer: Float8Module, x: Tensor, weight: Tensor, output: Tensor) -> None:
    if output.requires_grad:
        output.register_hook(partial(_measure_cast, losses, layer, "grad_output"))
    _measure_cast(losses, layer, "input", x)
    _measure_cast(losses, layer, "weight", weight)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        losses.setdefault("output", Loss()).add(dequantize(x).float() @ dequantize(weight).float().t(), output)


@torch.no_grad()
def _measure_cast(losses: dict[str, Loss], layer: Float8Module, role: str, matrix: Tensor) -> None:
    uses = layer._plan.roles[role]
    if uses.first is None or not matrix.numel():
        return
    exact = dequantize(matrix).float()
    if uses.is_stored:
        operand = layer.stored_scale(role, recording=False).operand(exact, uses.dtype)
    else:
        operand = quantize(exact, uses.first)
    factor, data = operand.factor_per_value(), operand.data.float()
    loss = losses.setdefault(role, Loss())
    loss.add(exact, data * factor)
    # The largest value lands on the limit only up to the rounding of its scale.
    loss.clipped_values += int((exact.abs() / factor > FORMAT_MAX[uses.dtype] * (1 + 2.0**-20)).sum())
    loss.flushed_values += int(((data == 0) & (exact != 0)).sum())
