"""The measurements of `firesteel profile`.

A compiler fuses a step's parts with each other, so no clock can split a compiled step. Instead the products and the
casts are each timed alone, on operands of the same shapes, and the rest is what remains of the whole step.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import firesteel
from firesteel import float8
from firesteel.float8.casts import ScaledMatrix, quantize
from firesteel.float8.config import CastPlan, Uses
from firesteel.float8.products import product
from firesteel.float8.stored_scales import StoredScale

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_WARM_UP_STEPS = 2


def time_and_show(arguments: argparse.Namespace) -> None:
    widths = [arguments.in_features] + [arguments.out_features] * arguments.layers
    print(f"Forward and backward of {arguments.tokens} tokens through {' > '.join(map(str, widths))} features,")
    print(
        f"on {torch.get_num_threads()} threads, in ms. Products and casts are timed alone; the rest is what remains.\n"
    )
    print(f"{'':28}{'step':>10}{'products':>10}{'casts':>10}{'rest':>10}{'GFLOP/s':>10}")
    shapes = list(itertools.pairwise(widths))
    operations = sum(6 * arguments.tokens * inputs * outputs for inputs, outputs in shapes)
    for name, compiled in itertools.product(arguments.only, (False, True)):
        torch.manual_seed(0)
        bench = _Bench(name, arguments.tokens, arguments.steps, compiled)
        step = bench.step_seconds(shapes)
        parts = {shape: bench.part_seconds(*shape) for shape in set(shapes)}
        products, casts = (sum(parts[shape][i] for shape in shapes) for i in (0, 1))
        cells = "".join(f"{1e3 * seconds:10.2f}" for seconds in (step, products, casts, step - products - casts))
        print(f"{name:19}{'compiled' if compiled else 'eager':9}{cells}{operations / step / 1e9:10.1f}", flush=True)


def _config_of(name: str) -> float8.Float8LinearConfig:
    if name != "static" and name not in _DTYPES:
        return float8.Float8LinearConfig.from_recipe_name(name)
    cast = float8.CastConfig(float8.ScalingType.DISABLED)
    if name == "static":
        cast = float8.CastConfig(float8.ScalingType.STATIC, static_scale=1.0)
    return float8.Float8LinearConfig(cast_config_input=cast, cast_config_weight=cast, cast_config_grad_output=cast)


class _Bench:
    def __init__(self, name: str, tokens: int, steps: int, compiled: bool) -> None:
        self.tokens, self.steps, self.compiled = tokens, steps, compiled
        self.is_float8, self.dtype = name not in _DTYPES, _DTYPES.get(name, torch.float32)
        self.config = _config_of(name)
        self.plan = CastPlan(self.config)

    def step_seconds(self, shapes: list[tuple[int, int]]) -> float:
        layers = [layer for shape in shapes for layer in (nn.Sigmoid(), nn.Linear(*shape, dtype=self.dtype))]
        model = nn.Sequential(*layers[1:])
        if self.is_float8:
            float8.convert_to_float8_training(model, config=self.config)
        call = self._prepared(model)
        x, grad = self._matrix(self.tokens, shapes[0][0]).requires_grad_(), self._matrix(self.tokens, shapes[-1][1])

        def step() -> None:
            torch.autograd.grad(call(x), [x, *model.parameters()], grad)
            if self.plan.delayed_roles:
                float8.sync_float8_amax_and_scale_history(model)

        return self._median(step)

    def part_seconds(self, inputs: int, outputs: int) -> tuple[float, float]:
        """The time of one layer's three products, and of its casts."""
        sizes = ((self.tokens, inputs), (outputs, inputs), (self.tokens, outputs))
        matrices = [self._matrix(*size) for size in sizes]
        stored = [StoredScale(torch.ones(1), torch.zeros(1) if self.plan.delayed_roles else None) for _ in sizes]
        arguments = list(zip(matrices, self.plan.roles.values(), stored))
        cast, multiply, operands = self._prepared(_casts), self._prepared(_products), _casts(arguments)
        products = self._median(lambda: multiply(operands, self.dtype))
        return products, self._median(lambda: cast(arguments)) if self.is_float8 else 0.0

    def _matrix(self, rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns, dtype=self.dtype)

    def _prepared(self, function: Any) -> Any:
        return firesteel.compile(function, fullgraph=True) if self.compiled else function

    def _median(self, work: Callable[[], Any]) -> float:
        seconds = []
        for _ in range(_WARM_UP_STEPS + self.steps):
            start = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds[_WARM_UP_STEPS:])


def _casts(arguments: list[tuple[Tensor, Uses, StoredScale]]) -> list[tuple[ScaledMatrix, ScaledMatrix]]:
    """The input, the weight and the gradient, each as an operand of its two products."""
    operands = []
    for matrix, uses, stored in arguments:
        first = stored.operand(matrix, uses.dtype) if uses.is_stored else quantize(matrix, uses.first)
        operands.append((first, first.transposed() if uses.is_shared else quantize(matrix.t(), uses.second)))
    return operands


def _products(operands: list[tuple[ScaledMatrix, ScaledMatrix]], dtype: torch.dtype) -> list[Tensor]:
    x, weight, grad = operands
    return [product(x[0], weight[0], dtype), product(grad[0], weight[1], dtype), product(grad[1], x[1], dtype)]
