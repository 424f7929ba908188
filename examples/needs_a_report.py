"""A training loop with graph breaks and recompilations. Find them with `firesteel report needs_a_report.py`."""

import sys

import torch
from torch import nn

import firesteel
from firesteel import float8


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))
        self.pooling = "mean"

    def forward(self, x):
        if x.isnan().any():
            x = x.nan_to_num()
        hidden = self.body(x).square()
        sys.stdout.flush()
        return hidden.mean() if self.pooling == "mean" else hidden.amax()


model = float8.convert_to_float8_training(Model(), config=float8.Float8LinearConfig.from_recipe_name("delayed"))
compiled = firesteel.compile(model)
for step in range(20):
    if step == 10:
        model.pooling = "max"
    compiled(torch.randn(64, 128)).backward()
    float8.sync_float8_amax_and_scale_history(model)
