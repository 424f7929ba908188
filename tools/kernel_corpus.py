"""A fixed set of programs that reaches every part of code generation, for `kernel_diff`.

Run as a script, it compiles them and writes what was generated into a folder, three files for each program. It uses
only the public API and the documented logs, so it runs on any revision of firesteel.
"""

import logging
import pathlib
import sys

import torch
import torch.nn.functional as F
from torch import nn

import firesteel
from firesteel import float8


def train(function, *inputs, **options):
    firesteel.compile(function, fullgraph=True, **options)(*inputs).float().square().mean().backward()


def infer(function, *inputs, **options):
    with torch.no_grad():
        firesteel.compile(function, fullgraph=True, **options)(*inputs)


def leaf(*sizes, dtype=torch.float32):
    return torch.randn(sizes, dtype=dtype, requires_grad=True)


class DecoderBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.first_norm, self.second_norm = nn.Embedding(50, 32), nn.RMSNorm(32), nn.LayerNorm(32)
        self.qkv, self.up, self.down = nn.Linear(32, 96, bias=False), nn.Linear(32, 128), nn.Linear(64, 32)

    def forward(self, ids):
        x = self.embedding(ids)
        q, k, v = self.qkv(self.first_norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        q = torch.cat([-q[..., 8:], q[..., :8]], -1)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        gate, value = self.up(self.second_norm(x)).chunk(2, -1)
        logits = F.linear(x + self.down(F.silu(gate) * value), self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())


def convolutional_network():
    stem = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    body = [nn.Conv2d(16, 32, 3), nn.GroupNorm(4, 32), nn.Hardswish(), nn.Conv2d(32, 32, 3, groups=32)]
    return nn.Sequential(*stem, *body, nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(1))


def transformer():
    train(DecoderBlock(), torch.randint(50, (2, 24)))


def transformer_with_symbolic_sizes():
    train(DecoderBlock(), torch.randint(50, (3, 24)), dynamic=True)


def transformer_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        infer(DecoderBlock(), torch.randint(50, (2, 24)))


def convolutions():
    train(convolutional_network(), torch.randn(2, 3, 24, 24))


def convolutions_with_symbolic_sizes():
    infer(convolutional_network().eval(), torch.randn(2, 3, 26, 30), dynamic=True)


def activations():
    def function(x):
        return F.gelu(x) + F.mish(x) * F.softplus(x) - F.elu(x).clamp(-1, 2) + x.sigmoid().log1p().atan()

    train(function, leaf(7, 33))


def reductions():
    def function(x):
        return x.softmax(0).amax(1) + x.var(1) + x.logsumexp(1) + x.argmax(1) + x.sum(0).norm() + x.cumsum(1)[:, -1]

    train(function, leaf(40, 300, dtype=torch.float64))


def movement():
    def function(x):
        y = F.pad(x.roll(1, 0).flip(1), (1, 2))[:, ::2].repeat(2, 1).t().reshape(-1)
        return y[1:] * torch.stack([x, x.tril()]).sum()

    train(function, leaf(6, 9))
    train(function, leaf(6, 9), dynamic=True)


def gathers():
    def function(x, index):
        picked = x[index] + x.gather(0, index[:, None].expand(-1, 8))
        return torch.zeros_like(x).index_add(0, index, picked)

    train(function, leaf(20, 8), torch.randint(20, (30,)))


def integers():
    infer(lambda a, b: (a // b + a % 7 << 2).to(torch.uint8) ^ 5, torch.arange(99), torch.arange(1, 100))


def writes():
    def function(cache, x, position):
        cache[:, position] = x
        x[::2].mul_(2)
        return cache.sum(1) + x

    infer(function, torch.zeros(8, 4096, 16), torch.randn(8, 16), 3)


def control_flow():
    infer(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + x[x > 0].sum(), torch.randn(30))


def optimizer_step():
    parameters = [nn.Parameter(torch.randn(size)) for size in ((16, 8), (16,))]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(parameters)
    optimizer.step()
    infer(optimizer.step)


def dropout():
    train(lambda x: F.dropout(x.tanh(), 0.25) + torch.rand_like(x), leaf(16, 64))


def float8_recipes():
    for recipe in ("tensorwise", "delayed", "rowwise", "mxfp8"):
        config = float8.Float8LinearConfig.from_recipe_name(recipe)
        train(float8.convert_to_float8_training(nn.Sequential(nn.Linear(64, 32)), config=config), leaf(32, 64))


PROGRAMS = (
    transformer,
    transformer_with_symbolic_sizes,
    transformer_under_autocast,
    convolutions,
    convolutions_with_symbolic_sizes,
    activations,
    reductions,
    movement,
    gathers,
    integers,
    writes,
    control_flow,
    optimizer_step,
    dropout,
    float8_recipes,
)


class Collector(logging.Handler):
    """Keeps the messages of one of firesteel's log topics."""

    def __init__(self, topic):
        super().__init__()
        self.messages = []
        logger = logging.getLogger(f"firesteel.{topic}")
        logger.setLevel(logging.DEBUG)
        logger.addHandler(self)

    def emit(self, record):
        self.messages.append(record.getMessage())


def generate(folder, names):
    kernels, llvm = Collector("kernels"), Collector("llvm")
    for program in PROGRAMS:
        if names and program.__name__ not in names:
            continue
        torch.manual_seed(0)
        program()
        texts = {
            "loops": [text for text in kernels.messages if not text.startswith("def ")],
            "launch": [text for text in kernels.messages if text.startswith("def ")],
            "llvm": sorted(llvm.messages),  # threads compile the modules in any order
        }
        for kind, parts in texts.items():
            pathlib.Path(folder, f"{program.__name__}.{kind}").write_text("".join(f"{part}\n\n" for part in parts))
        kernels.messages.clear()
        llvm.messages.clear()


if __name__ == "__main__":
    generate(sys.argv[1], sys.argv[2:])
