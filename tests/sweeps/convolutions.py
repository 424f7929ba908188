"""Compiles random chains of convolutions and compares them, with their gradients, with eager in float64.

    PYTHONPATH=tests python -m sweeps.convolutions [--first SEED] [--programs N] [--check-bounds]

A chain has one to three dimensions, ragged sizes, and padding, norms, activations and residuals between its layers.
It runs at two sizes, the second of them symbolic, and is either trained or served with frozen weights.
"""

import argparse
import copy
import random
import sys
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import firesteel
from firesteel.loops import chains


class Layer(nn.Module):
    def __init__(self, draw, rank, channels, kinds):
        super().__init__()

        def each_axis(*choices):
            return tuple(draw.choice(choices) for _ in range(rank))

        kind = draw.choice(kinds)
        self.filters, groups = draw.choice([4, 7, 16, 24, 32, 50, 64, 144]), 1
        window, stride, padding, dilation = (
            each_axis(1, 2, 3, 3, 5),
            each_axis(1, 1, 2, 3),
            each_axis(0, 1, 2),
            each_axis(1, 1, 2),
        )
        if kind == "depthwise":
            self.filters = groups = channels
        elif kind == "any" and channels % 4 == 0 and channels >= 16:
            self.filters, groups = max(self.filters, 16) // 4 * 4, draw.choice([1, 2, 4])
        elif kind != "any":
            window, stride, padding, dilation = (1, 1, 0, 1) if kind == "pointwise" else (3, 1, 1, 1)
        transposed = kind != "pointwise" and draw.random() < 0.2
        make = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
        self.convolution = make(
            channels, self.filters, window, stride, padding, dilation=dilation, groups=groups, bias=draw.random() < 0.5
        )
        self.pads = draw.choice([(), (), each_axis(0, 1) + each_axis(0, 2)])
        norms = [
            nn.Identity(),
            getattr(nn, f"BatchNorm{rank}d")(self.filters),
            nn.GroupNorm(2 - self.filters % 2, self.filters),
        ]
        self.norm, self.activation = draw.choice(norms), draw.choice([nn.Identity(), nn.Tanh(), nn.SiLU()])
        self.residual = kind in ("pointwise", "square") and self.filters == channels and not self.pads

    def forward(self, x):
        y = self.activation(self.norm(self.convolution(F.pad(x, self.pads) if self.pads else x)))
        return x + y if self.residual else y


def _results(function, model, x, training):
    x = x.detach().requires_grad_(training)
    with torch.set_grad_enabled(training):
        y = function(x)
    if not training:
        return [y]
    weights = [x, *(parameter for parameter in model.parameters() if parameter.dim() > 1)]
    return [y, *torch.autograd.grad(y, weights, y.detach().sin() + y.detach().square())]


def _input_for(draw, model, rank, channels):
    """One for which every layer has several outputs, or None."""
    longest = {1: 300, 2: 40, 3: 12}[rank]
    for _ in range(20):
        x = torch.randn(draw.randint(2, 3), channels, *(draw.randint(3, longest) for _ in range(rank)))
        y, counts = x.to("meta"), []
        try:
            for layer in copy.deepcopy(model).to("meta"):
                y = layer(y)
                counts.append(y[0, 0].numel() if min(y.shape[2:]) > 1 else 0)
        except (RuntimeError, ValueError):
            continue
        if 8 <= min(counts) and max(counts) <= 4000:
            return x
    return None


@mock.patch.object(chains, "_SMALLEST_BAND", 0)
def compare(seed, check_bounds=False):
    """Returns the number of calls that it compared."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rank, channels, training = draw.choice([1, 2, 2, 2, 3]), draw.choice([4, 5, 16, 32]), draw.random() < 0.5
    kinds = [["pointwise", "depthwise", "square", "any", "any"]] * draw.randint(1, 4)
    if rank == 2 and not training and draw.random() < 0.6:
        kinds = [["pointwise", "any"], ["depthwise"], ["pointwise"], ["depthwise"]][
            draw.randint(0, 1) : draw.randint(3, 4)
        ]
    layers = [Layer(draw, rank, channels, kinds[0])]
    for choices in kinds[1:]:
        layers.append(Layer(draw, rank, layers[-1].filters, choices))
    model = nn.Sequential(*layers).train(training)
    exact = copy.deepcopy(model).double()
    options = {"freeze": not training and draw.random() < 0.7, "check_bounds": check_bounds}
    compiled = firesteel.compile(model, fullgraph=True, options=options)
    inputs = [x for _ in range(2) if (x := _input_for(draw, model, rank, channels)) is not None]
    for x in inputs:
        got, want = _results(compiled, model, x, training), _results(exact, exact, x.double(), training)
        for own, theirs, eager in zip(got, want, _results(copy.deepcopy(model), None, x, False) + got[1:], strict=True):
            assert own.stride() == eager.stride(), f"the strides differ\n{model}"
            error = float((own - theirs).abs().max().detach())
            assert error <= 1e-4 * max(float(theirs.detach().abs().max()), 1), f"an error of {error}\n{model}"
    left = [name for name in firesteel.stats(compiled).library_ops if "convolution" in name]
    assert not left, f"{left} ran in PyTorch\n{model}"
    return len(inputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--programs", type=int, default=500)
    parser.add_argument("--check-bounds", action="store_true")
    arguments, calls, failures = parser.parse_args(), 0, 0
    for seed in range(arguments.first, arguments.first + arguments.programs):
        try:
            calls += compare(seed, arguments.check_bounds)
        except AssertionError as error:
            failures += 1
            print(f"seed {seed}: {error}", flush=True)
    print(f"{calls} calls agreed, and {failures} programs failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
