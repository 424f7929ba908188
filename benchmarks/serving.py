"""Inference beside the runtimes that people export a model to: ONNX Runtime and OpenVINO."""

import statistics
from functools import partial
from pathlib import Path

import torch
from torch import nn

from benchmarks import steps
from benchmarks.report import duration, table
from benchmarks.worker import EAGER, FROZEN_OURS, OURS, RUNTIMES
from benchmarks.workloads import Program, Workload, inference


class FirstResult(nn.Module):
    """A transformers model from one tensor to one tensor, which is all that the other runtimes can take."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, given: torch.Tensor) -> torch.Tensor:
        return self.model(given)[0]


def served(name: str, shape: tuple[int, ...], **settings: object) -> Program:
    import transformers

    kind = getattr(transformers, name)
    model = FirstResult(kind(kind.config_class(**settings)))
    given = torch.randn(shape) if len(shape) == 4 else torch.randint(1000, shape)
    with torch.no_grad():  # Random weights need batch norms that have seen their activations.
        for norm in filter(lambda module: isinstance(module, nn.BatchNorm2d), model.modules()):
            norm.momentum = None
        model(given)
    return inference(model, lambda run: run(given))


_MODELS = {
    "DistilBERT, 32 tokens": partial(served, "DistilBertModel", (1, 32)),
    "DistilBERT, 4 x 128 tokens": partial(served, "DistilBertModel", (4, 128)),
    "DeiT-tiny, 2 images": partial(
        served, "DeiTModel", (2, 3, 224, 224), hidden_size=192, num_attention_heads=3, intermediate_size=768
    ),
    "ResNet-50, 1 image": partial(served, "ResNetForImageClassification", (1, 3, 224, 224), num_labels=1000),
    "MobileNetV2, 1 image": partial(served, "MobileNetV2ForImageClassification", (1, 3, 224, 224), num_labels=1000),
}


def run(cache: Path) -> str:
    engines = [EAGER, *RUNTIMES, OURS, FROZEN_OURS]
    rows, leads = [], []
    for name, build in _MODELS.items():
        figures = steps.in_turns(Workload(build, inference=True), engines, cache)
        best = min(figures[runtime]["step"] for runtime in RUNTIMES)
        leads.append([best / figures[ours]["step"] for ours in (OURS, FROZEN_OURS)])
        rows.append([name, *(duration(figures[engine]["step"]) for engine in engines)])
        print(f"{name}:", ", ".join(map(" ".join, zip(engines, rows[-1][1:]))), flush=True)
    leads.append([*map(statistics.geometric_mean, zip(*leads))])
    rows.append(["geometric mean", *[""] * len(engines)])
    for row, lead in zip(rows, leads):
        row.append(" / ".join(f"{ratio:.2f}x" for ratio in lead))
    return table(["model", *engines, "lead over the faster runtime: default / frozen"], rows)
