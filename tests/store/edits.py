"""Edits a program between processes that share one cache, and holds each process's results against eager's.

    make fuzz-edits ARGS="[PAIRS] [--seed N]"

The program is a template with a choice at each `$name`. Each process differs from the one before in a choice or two, or
returns to an earlier one. No choice moves a line, since that alone would be a miss. Processes are forked from one that
has imported torch and has never seen the program.
"""

import argparse
import contextlib
import json
import os
import random
import string
import sys
import tempfile
import traceback
import types

import torch

import firesteel

HELPERS = """
import collections, dataclasses, enum, functools, math, os, torch
GAIN, TABLE, ORDER = $gain, {"a": $entry, "b": 2.0}, $order
OFFSET = torch.full((4,), $offset)
Pair = collections.namedtuple("Pair", $fields)
class Level(enum.IntEnum):
    LOW, HIGH = $levels
@dataclasses.dataclass(frozen=True)
class Settings:
    width: float = $field
def squash(x, shift=$default, *, scale=$keyword):
    return $function(x + shift) * GAIN * scale
@functools.lru_cache
def cached(n):
    return n * $cached
def scaled(factor):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args):
            return function(*args) $wrapper factor
        return wrapper
    return decorate
def slope(x):
    return x * $slope
class Bend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()
    @staticmethod
    def backward(ctx, grad):
        return slope(grad) * ctx.saved_tensors[0].$derivative()
class Base(torch.nn.Module):
    def bias(self):
        return $inherited
class Other(torch.nn.Module):
    def bias(self):
        return 7.0
"""

MODEL = """
import contextlib, math, os, torch, helpers
from helpers import $imported as activation
class Model(helpers.$base):
    power = $attribute
    def __init__(self):
        super().__init__()
        self.linear, self.act, self.calls = torch.nn.Linear(4, 4, bias=$has_bias), torch.nn.$module(), 0
        self.extra, self.settings = $callable, helpers.Settings()
    @property
    def weight(self):
        return $property
    @$method
    def constant(*bound):
        return len(bound) + $static
    @helpers.scaled($closure)
    def inner(self, x):
        return [x + $nested for _ in range(1)][0]
    def forward(self, x):
        self.calls += $effect
        y = activation(self.act(self.linear(x))) * self.power + self.bias() * self.weight + helpers.OFFSET
        pair = helpers.Pair(y, self.inner(self.extra(y)) + self.constant())
        $graph_break
        for name in helpers.ORDER:
            y = y * helpers.TABLE[name] + pair.left
        y = helpers.Bend.apply(y / 9) * int(helpers.Level.HIGH) + helpers.cached(2) * self.settings.width
        y = y + abs($builtin) + float(os.environ.get("EDITED", 0)) + math.sqrt(4) + (3 if self.training else 0)
        return y, y.$reduction()
torch.manual_seed(1)
model, x = Model().train($training), torch.randn($rows, 4)
$patch
def step(call):
    model.zero_grad()
    model.calls = 0
    with $context:
        y, total = call(x)
    if y.requires_grad:
        ($loss).backward()
    return y, total, model.calls, [parameter.grad for parameter in model.parameters()]
"""

NUMBERS = ["0.5", "1.5", "1", "-0.25"]
CHOICES = {
    **dict.fromkeys("gain entry offset field default keyword cached slope inherited attribute".split(), NUMBERS),
    **dict.fromkeys("property static closure nested builtin".split(), NUMBERS),
    "order": ['["a", "b"]', '["b", "a"]', '("a",)'],
    "fields": ['"left right"', '"right left"'],
    "levels": ["1, 2", "1, 3"],
    "function": ["torch.tanh", "torch.sin", "torch.nn.functional.silu"],
    "wrapper": ["*", "+"],
    "derivative": ["cos", "sin", "exp"],
    "imported": ["squash", "slope"],
    "base": ["Base", "Other"],
    "has_bias": ["True", "False"],
    "module": ["ReLU", "Tanh", "Identity"],
    "callable": ["torch.cos", "torch.sin", "lambda x: x + 1", "lambda x: x + 2", "helpers.slope"]
    + ["helpers.functools.partial(torch.mul, other=2)", "helpers.functools.partial(torch.mul, other=3)"],
    "method": ["staticmethod", "classmethod"],
    "effect": ["1", "2"],
    "graph_break": ["pass", "if y.sum() > -1e9: y = y + 1", "if y.sum() > -1e9: y = y + 2"],
    "reduction": ["sum", "mean"],
    "training": ["True", "False"],
    "rows": ["3", "5"],
    "context": ["contextlib.nullcontext()", "contextlib.nullcontext()", "torch.no_grad()", "torch.inference_mode()"],
    "loss": ["total", "y.square().sum()", "total + y.sum()"],
    "patch": [
        "pass",
        "helpers.GAIN = 3.0",
        "helpers.squash.__defaults__ = (2.0,)",
        "helpers.squash.__kwdefaults__['scale'] = 2.0",
        "helpers.slope.__code__ = (lambda x: x * 5).__code__",
        "helpers.slope = lambda x: x * 4",
        "helpers.TABLE['b'] = -1.0",
        "helpers.Base.bias = lambda self: -2.0",
        "Model.power = 3",
        "model.power = 4",
        "Model.inner.__closure__[0].cell_contents = 6",
        "abs = lambda number: 11",
        "math.sqrt = lambda number: 5",
        "os.environ['EDITED'] = '2'",
        "torch.tanh = torch.cos",
        "torch.nn.functional.linear = lambda x, weight, bias: x @ weight",
        "torch.nn.Linear.forward = lambda self, x: x @ self.weight * 2",
        "torch.Tensor.sum = lambda self: self.amax()",
        "model.linear.register_forward_hook(lambda module, args, y: y.flip(0))",
        "model.linear.register_forward_hook(lambda module, args, y: y.flip(1))",
        "model.act.register_forward_pre_hook(lambda module, args: args[0] * 2)",
        "torch.nn.modules.module.register_module_forward_hook(lambda m, args, y: y * 2 if m is model.act else y)",
        "model.linear.weight.requires_grad_(False)",
        "model.linear.weight.register_hook(lambda grad: grad * 2)",
        "model.linear.weight = torch.nn.Parameter(model.linear.weight.t())",
        "model.double(); x = x.double()",
    ],
}


def load(name, template, chosen):
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(string.Template(template).substitute(chosen), f"{name}.py", "exec"), vars(module))
    return module


def run(chosen):
    """How many segments were traced, and how many compiled or loaded."""
    load("helpers", HELPERS, chosen)
    program = load("program", MODEL, chosen)
    compiled = firesteel.compile(program.model)
    got = program.step(compiled)
    torch.testing.assert_close(got, program.step(program.model), rtol=1e-3, atol=1e-3)
    stats = firesteel.stats(compiled)
    assert stats.compilations and not stats.uncompiled_calls, stats
    return stats.traces, stats.compilations


def in_a_process(function, *arguments):
    """What a forked process returns, or the text of its exception."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            try:
                result = function(*arguments)
            except BaseException:
                result = traceback.format_exc()
            os.write(writing, json.dumps(result).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    return json.loads(text) if text else "the process died"


def sweep(pairs, seed):
    """The failures, and how many processes traced nothing."""
    chance, failures, hits = random.Random(seed), [], 0
    recent = [{name: chance.choice(options) for name, options in CHOICES.items()}]
    weights = [len(options) if name == "patch" else 2 for name, options in CHOICES.items()]
    for _ in range(pairs + 1):
        chosen = dict(recent[-1] if chance.random() < 0.8 else chance.choice(recent[-4:]))
        if chosen == recent[-1]:
            for name in chance.choices([*CHOICES], weights, k=chance.choice([1, 1, 1, 2])):
                chosen[name] = chance.choice([other for other in CHOICES[name] if other != chosen[name]])
        if isinstance(result := in_a_process(run, chosen), str):
            edits = {name: (recent[-1][name], new) for name, new in chosen.items() if new != recent[-1][name]}
            failures.append(f"after the edits {edits}, in {chosen}:\n{result}")
        else:
            hits += result[0] == 0
        recent.append(chosen)
    return failures, hits


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", type=int, nargs="?", default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.update(FIRESTEEL_CACHE_DIR=folder, FIRESTEEL_STORE="1", FIRESTEEL_STRICT="1")
        warm = firesteel.compile(torch.nn.Linear(2, 2))(torch.ones(2, 2))  # so that no child has to import the compiler
        warm.sum().backward()
        torch.testing.assert_close(warm, warm)
        failures, hits = sweep(arguments.pairs, arguments.seed)
    print(*failures, f"{arguments.pairs} pairs: {len(failures)} failures; {hits} processes traced nothing", sep="\n")
    return bool(failures or not hits)


if __name__ == "__main__":
    sys.exit(main())
