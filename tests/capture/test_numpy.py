"""NumPy inside compiled code: values, dtypes, classes and shared memory are NumPy's own."""

import math

import numpy as np
import pytest
import torch
from capture.capture_support import compare

import firesteel


def observed(value):
    if isinstance(value, np.ndarray | np.generic):
        return type(value).__name__, str(value.dtype), torch.from_numpy(np.array(value))
    return [*map(observed, value)] if isinstance(value, list | tuple) else value


def arguments(rows=4):
    floats, counts = torch.randn(rows, 3).numpy(), torch.randint(-3, 4, (rows, 3), dtype=torch.int32).numpy()
    return floats, counts


def check(program, *lengths, backend="eager", **expectations):
    def scenario(compile):
        compiled = compile(program)
        return [observed((compiled(*(given := arguments(rows))), given)) for rows in lengths or (4, 4)]

    compare(scenario, backend=backend, **expectations)


def written(a, n):
    out = np.zeros((4, 3))
    row, tensor = out[1], torch.from_numpy(out)
    out[:, 0] = a[:, 1]
    row += 1
    tensor[2].add_(5)
    a[a < 0] = 0
    n[[0, 2], 1:] *= 2
    np.add(a, 1, out=a)
    return out, row, tensor, out.sum()


def quietly(a, n):
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.nan_to_num(np.log(n)), np.isclose(a, n)


def filled_in_a_loop(a, n):
    table = np.zeros((4, 3), dtype=np.float32)
    for row in range(4):
        for column in range(3):
            table[row, column] = np.cos(row / 2**column)
    return a * table[::-1] if table.max() > 0.5 else a, np.percentile(table, 30), np.hanning(4), table.tolist()


PROGRAMS = {
    "promotion": lambda a, n: (a + 1.5, a * n, n / 2, n + True, a + np.float64(1), 2**a, n**2, n > 0.5, -n, abs(a)),
    "division": lambda a, n: (5 // n, n % n[::-1], a // 0.3, a % -0.7, np.sign(a), np.sqrt(abs(n).astype(np.uint8))),
    "reductions": lambda a, n: (
        n.sum(),
        n.mean(0),
        a.std(1, ddof=1),
        np.max(a, axis=(0, 1)),
        n.prod(1),
        (n > 0).any(0),
    ),
    "positions": lambda a, n: (
        a.argmax(),
        np.argsort(a, 0),
        np.sort(a),
        n.cumsum(),
        np.nonzero(n),
        np.where(n > 0, a, 0),
    ),
    "indexing": lambda a, n: (a[1, 2], a[:, None, -1], a[n > 0], a[None][0, :, [0, 2]], a[2:0:-1, ::-2] * 1, a.take(n)),
    "shapes": lambda a, n: (a.T.reshape(2, -1), np.stack([a, n], 1), np.vstack([a, a[0]]), np.pad(a, 1), np.tile(n, 2)),
    "products": lambda a, n: (a @ a.T, np.dot(a[0], n[0]), np.outer(a[0], n), np.einsum("ij,ij->i", a, n), a.clip(0)),
    "libraries": lambda a, n: (np.linalg.norm(a, axis=1), np.fft.rfft(a).imag, np.diff(n), np.meshgrid(a[0], n[:, 0])),
    "scalars": lambda a, n: (float(a.max()) + len(a), math.exp(a[0, 0]), np.float32(n.sum()), np.array([a[0, 0], 2])),
    "classes": lambda a, n: (isinstance(a * 2, np.ndarray), isinstance(n.mean(), float), (a + 1).dtype == np.float32),
    "rows": lambda a, n: [row * np.finfo(row.dtype).eps for row in a + 1],
    "tensors": lambda a, n: (
        torch.tensor(n),
        torch.Tensor(n),
        torch.ones(4)[n[0]] * a.max(),
        np.asarray(torch.ones(2)),
    ),
    "operands": lambda a, n: (torch.ones(3) * n - a, np.exp(torch.ones(2)), torch.tensor([a[0], a[1]]), np.diag(a[0])),
    "methods": lambda a, n: (np.maximum.accumulate(a), np.add.reduce(n), np.trace(n), np.linalg.solve(a[:3], n[0])),
    "order statistics": lambda a, n: (
        np.median(a),
        np.median(n, 1, keepdims=True),
        np.median(np.log(a), 1),
        np.percentile(a, 30, axis=0),
        np.quantile(n, 0.9, keepdims=True),
    ),
    "counts": lambda a, n: (np.count_nonzero(n), np.count_nonzero(a > 0, axis=0), np.bincount(n[0] + 3, a[0], 7)),
    "gaps": lambda a, n: (np.interp(a, [-1, 0, 0.5], n[0]), np.interp(n, [-3, 0, 1], a[0]), np.nansum(np.log(a), 0)),
    "pads": lambda a, n: [np.pad(n, ((5, 1), (0, 7)), mode) for mode in ("edge", "wrap", "reflect", "symmetric")],
    "convolutions": lambda a, n: [np.convolve(n[:, 0], a.ravel(), mode) for mode in ("full", "same", "valid")],
    "pairs": lambda a, n: (np.subtract.outer(a[0], n), np.cross(a, n[0]), np.linalg.eigvalsh(a[:3])),
    "quietly": quietly,
    "writes": written,
    "constants": filled_in_a_loop,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:__array_wrap__", "ignore:Creating a tensor from a list")
def test_results_are_numpys(name):
    check(PROGRAMS[name], compilations=1, backend=None if name in ("division", "writes") else "eager")


def test_one_graph_serves_every_size():
    def program(a, n):
        angles = np.outer(np.arange(len(a)), 1 / np.power(100.0, np.linspace(0, 1, 3)))
        return np.concatenate([np.sin(angles), a - a.mean(0)], 1) * np.linspace(0, 1, len(a))[:, None] + np.ones(6)

    check(program, 4, 5, 7, 9, compilations=2, backend="native")


def test_a_number_that_is_computed_from_sizes_varies():
    def program(a, n):
        x = torch.from_numpy(a)
        return x.view(np.prod(x.shape)) / np.sqrt(len(a)), np.log2(len(a)), np.prod(a.shape)

    check(program, 4, 5, 7, 9, 14, compilations=2)


def test_results_share_memory_as_they_would():
    def scenario(compile):
        x, a = torch.zeros(3), np.zeros(3)
        array, tensor, view = compile(lambda x, a: (x.numpy(), torch.from_numpy(a), a[1:]))(x, a)
        array += 1
        tensor += 2
        view += 3
        return observed((x, a))

    compare(scenario)


def test_a_function_with_numpy_in_both_passes():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.as_tensor(np.exp(x.detach().numpy()))

        @staticmethod
        def backward(ctx, grad):
            return torch.from_numpy(grad.numpy() * np.exp(ctx.saved_tensors[0].numpy()))

    def scenario(compile):
        x = torch.randn(3, requires_grad=True)
        return torch.autograd.grad(compile(lambda x: Exp.apply(x * 2).sum())(x), x)

    compare(scenario, backend="eager")


def backwards_then_written(a, n):
    view = a[::-1]
    a[0] = 7
    return view * 2


@pytest.mark.parametrize(
    ("program", "breaks"),
    [
        (lambda a, n: np.unique(a + 1).max() * n, ["native-call"]),
        (lambda a, n: a * np.random.default_rng(0).random(3), ["native-call"]),
        (lambda a, n: a + 1 if a.sum() > 0 else n * 2, ["data-dependent-branch"]),
        (lambda a, n: (a * 2, np.array(["a", "b"]).tolist(), n.astype(np.uint8).sum()), ["native-call"]),
        (backwards_then_written, ["unsupported-operator", "unsupported-argument"]),
    ],
)
def test_what_is_not_known_is_a_break(program, breaks):
    check(program, breaks=breaks)


@pytest.mark.parametrize(
    ("program", "error"),
    [(lambda a, n: n.__iadd__(a), TypeError), (lambda a, n: a + a.T, ValueError), (lambda a, n: a[n + 9], IndexError)],
)
def test_errors_are_numpys(program, error):
    with pytest.raises(error):
        firesteel.compile(program, backend="eager")(*arguments())


def test_printing_shows_an_array_as_it_was(capsys):
    def program(a):
        print(b := a + 1, b.sum())
        b *= 2
        return b

    firesteel.compile(program, fullgraph=True, backend="eager")(np.ones(2))
    assert capsys.readouterr().out == "[2. 2.] 4.0\n"
