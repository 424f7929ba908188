"""Long random programs that regroup the same elements again and again, to stress fusion and in-place writes.

    PYTHONPATH=tests python -m loops.fusion_fuzz [FIRST [COUNT]]

The size thresholds of the scheduler are lowered, so that tiny tensors take the paths meant for large ones.
"""

import contextlib
import random
import sys
from unittest import mock

import torch
from loops.loop_support import as_tuple, copies, trace
from torch.fx.experimental.symbolic_shapes import eval_guards

from firesteel.api.native import NativeBackend
from firesteel.devices.cpu import kernels
from firesteel.devices.cpu.kernels import plan, unrolling
from firesteel.loops import groups, reuse

SHAPES = ("n, 4, 6", "n * 4, 6", "n, 24", "n, 2, 12", "4, n, 6", "6, 4 * n", "n, 4, 2, 3", "n * 24,")
STATEMENTS = [
    *["{x} + {y}.reshape({x}.shape)", "{x} * {y}.reshape({x}.shape)", "{x} * {x}.{reduce}({dims}, True)"] * 2,
    *["{x}.sin()", "{x} * 0.5 + 1", "{x}.reshape({shape})", "{x}.transpose({d}, {k})"] * 2,
    "{x} - {y}.reshape({x}.shape).{reduce}({dims}, True).cos()",
    "{x} + {y}.reshape({x}.shape).narrow({d}, 0, 1)",
    "{x}.flip({d})",
    "{x}.clone(memory_format=torch.contiguous_format)",
    "torch.cat({x}.reshape(n, 2, 12).chunk(2, {half})[::-1], {half})",
    "torch.cat({x}.reshape(n * 4, 6).split([1, 3, 2], 1)[::-1], 1)",
    "torch.nn.functional.pad({x}.reshape(n, 24)[:, 2:], (1, 1))",
    "{x}.reshape(n, 24).slice_scatter({y}.reshape(n, 24)[:, :12], 1, 12)",
    "{x}.reshape(n * 4, 6)[:, order]",
    "{x}.reshape(n * 4, 6).index_add(1, order, {y}.reshape(n * 4, 6))",
    "{x}.reshape(n * 6, 4) @ {y}.reshape(-1)[:16].reshape(4, 4) * 0.1",
    "{x}.cumsum({d}) * 0.1",
    "({x} * 0.1).cos().cumprod({d})",
    "{x}.cummax({d})[0]",
    "{x}.roll({shift}, {d})",
    "{x}.roll({shift})",
    "torch.cat([{x}.reshape(n, 24)[:, :1], {y}.reshape(n, 24)[:, 2:], {x}.reshape(n, 24)[:, -1:]], 1) * 2",
    "torch.nn.functional.pad({x}.reshape(n, 24)[:, 3:], (1, 2), mode={mode!r})",
]


def generate(choices):
    scope = {"torch": torch, "n": 2, **dict(zip(("a", "b", "order"), make_inputs(2)))}
    names, lines = ["a", "b"], ["n = a.shape[0]"]

    def draw(template):
        x, y = (choices.choice(names[-choices.choice((1, 2, 4, 99)) :]) for _ in range(2))
        dims = range(scope[x].dim())
        return template.format(
            x=x,
            y=y,
            d=choices.choice(dims),
            k=choices.choice(dims),
            dims=choices.choice([[dims[-1]], [0], list(dims), choices.sample(dims, choices.randint(1, len(dims)))]),
            shape=choices.choice(SHAPES),
            reduce=choices.choice(("mean", "amax")),
            shift=choices.choice((1, -1, 5)),
            mode=choices.choice(("reflect", "replicate")),
            half=choices.choice((1, 2)),
        )

    for number in range(choices.randint(4, 16)):
        lines.append(f"v{number} = {draw(choices.choice(STATEMENTS))}")
        exec(lines[-1], scope)
        names.append(f"v{number}")
    results = [draw(choices.choice(("{x} * 2", "{x}.{reduce}({dims})"))) for _ in range(choices.randint(1, 5))]
    lines.append(f"results = {', '.join(results)},")
    written = [name for name in "ab" if choices.random() < 0.3]
    lines += [f"new_{name} = {draw('{x}')}.reshape({name}.shape).clone()" for name in written]
    lines += [f"{name}.copy_(new_{name})" for name in written]
    return "\n    ".join(["def program(a, b, order):", *lines, "return results"])


def make_inputs(n):
    a, b = (torch.randn(sizes, dtype=torch.float64) for sizes in ((n, 4, 6), (6, n * 4)))
    return a, b.t(), torch.tensor([3, 0, 5, 5, 1, 2])


def check_seed(seed):
    choices = random.Random(seed)
    source = generate(choices)
    scope = {"torch": torch}
    exec(source, scope)
    symbolic = choices.random() < 0.15
    rows = choices.choice((8, 8, 17, 17, 47, 1))
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(reuse, "_SMALLEST", 0))
        if choices.random() < 0.7:
            small = {"_LONG_ROW": 16, "_LONG_COLUMN": 4, "_WORTH_A_REMAINDER": 0}
            small["_ROWS_IN_CHUNK"] = choices.choice([(4, 3, 2), (5,), (7, 2)])
            patches.enter_context(mock.patch.multiple(groups, **small))
        if choices.random() < 0.5:
            patches.enter_context(mock.patch.object(kernels, "_WORTH_UNROLLING", 0))
            patches.enter_context(mock.patch.object(unrolling, "_LONG_ENOUGH", 2))
            patches.enter_context(mock.patch.multiple(plan, _EDGE_COST=0, _MASKED_STORE_COST=0))
        graph = trace(scope["program"], *make_inputs(rows), symbolic=symbolic)
        compiled = NativeBackend(check_bounds=seed % 2 == 0)(graph)
    for n in (rows, 4) if symbolic and rows > 1 else (rows,):  # A size of 1 is never symbolic.
        ours = make_inputs(n)
        if symbolic and not eval_guards(graph, *ours):
            continue
        theirs = copies(ours)
        got, want = (*compiled.run(*ours), *ours), (*as_tuple(scope["program"](*theirs)), *theirs)
        torch.testing.assert_close(got, want, msg=lambda message: f"{message}\n{source}")


if __name__ == "__main__":
    first, count = (
        int(sys.argv[place]) if len(sys.argv) > place else default for place, default in ((1, 0), (2, 2000))
    )
    failures = 0
    for seed in range(first, first + count):
        try:
            check_seed(seed)
        except Exception as error:
            failures += 1
            print(f"FAIL seed {seed}: {type(error).__name__}: {error}", flush=True)
    print(f"{count} programs, {failures} failures")
    sys.exit(bool(failures))
