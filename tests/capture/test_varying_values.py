"""A value that only changes costs no compilation for each new value, and is never taken for an earlier one."""

import types

import pytest
import torch
from capture.capture_support import agrees, compare


@agrees(compilations=2)
def test_strings_in_attributes_dicts_and_tuples(compile):
    state = types.SimpleNamespace()
    f = compile(lambda batch: {**batch, "x": batch["x"] + 1, "source": f"{state.run}/{batch['ids'][0].upper()}"})
    results = []
    for index in range(10):
        state.run = f"run-{index}"
        results.append(f({"x": torch.ones(2), "ids": (f"a{index}", f"b{index}")}))
    return results


@agrees(compilations=3)
def test_a_test_of_a_varying_string_is_a_guard(compile):
    f = compile(lambda x, name: x + len(name.split("/")[1]) if name.startswith("train") else -x)
    return [f(torch.ones(2), f"{part}/{'x' * index}") for index in range(6) for part in ("train", "train2", "test")]


@agrees(compilations=3)
def test_a_varying_name_among_constants_and_keys(compile):
    table = {f"name{index}": torch.randn(2) for index in range(8)}
    f = compile(lambda x, name: x * table[name] if name in table.keys() and name not in {"a", "b"} else x + 1)
    return [f(torch.ones(2), name) for name in (*table, "a", "other", "name3")]


@agrees(compilations=1)
def test_a_slot_that_moves_on_with_each_call(compile):
    ring = types.SimpleNamespace(slots=[torch.zeros(2) for _ in range(5)], position=0)

    def fn(x):
        oldest, ring.slots[ring.position] = ring.slots[ring.position], x.sin()
        ring.position = (ring.position + 1) % len(ring.slots)
        return x + oldest

    f = compile(fn)
    return [[f(torch.randn(2)) for _ in range(12)], ring.slots, ring.position]


@agrees(compilations=1)
def test_a_cache_that_grows(compile):
    cache = types.SimpleNamespace(keys=torch.zeros(3, 2))

    def fn(x):
        cache.keys = torch.cat([cache.keys, x])
        return cache.keys.sum(0)

    f = compile(fn)
    return [f(torch.randn(1, 2)) for _ in range(5)]


@pytest.mark.parametrize("kind", ["float32", "float64", "int64"])
def test_numpy_scalars_keep_their_types(kind):
    numpy = pytest.importorskip("numpy")

    def scenario(compile):
        f = compile(lambda x, weight: (x * weight, repr(numpy.sqrt(weight + 1)), torch.tensor(weight)))
        return [f(torch.ones(2), weight) for weight in numpy.arange(2, 12).astype(kind)]

    compare(scenario, compilations=2, backend="eager")


@pytest.mark.parametrize("kind", ["float32", "float64", "int32"])
@pytest.mark.parametrize(
    "make",
    [
        lambda number: torch.tensor([number, number]),
        lambda number: torch.as_tensor([[number], [0.5]]),
        lambda number: torch.asarray(number),
        lambda number: torch.tensor((True, number)),
        lambda number: torch.ones(1, dtype=torch.float64).new_tensor(number),
    ],
)
def test_varying_numpy_scalars_give_a_new_tensor_their_dtype(make, kind):
    numpy = pytest.importorskip("numpy")

    def scenario(compile):
        f = compile(make)
        return [f(number) for number in numpy.arange(2.1, 8).astype(kind)]

    compare(scenario, compilations=2, backend="eager")


@agrees(compilations=2)
def test_the_rate_of_a_fused_optimizer(compile):
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = torch.optim.AdamW([weight], fused=True)
    step = compile(optimizer.step)
    for index in range(10):
        weight.grad, optimizer.param_groups[0]["lr"] = torch.randn(4), 0.1 * 0.9**index
        step()
    return weight


@agrees(compilations=4)
def test_entries_that_are_read_after_a_write_at_a_varying_key(compile):
    slots, seen = [torch.zeros(2) for _ in range(6)], {"a": torch.ones(2)}

    def fn(x, index, name):
        slots[index], seen[name] = x.sin(), x.cos()
        return slots[index - 6] + slots[index - 1] * slots[0], seen[name] - seen["a"], "b" in seen, len(slots)

    f = compile(fn)
    calls = [(1, "c"), (2, "d"), (3, "e"), (4, "f"), (5, "g"), (0, "h"), (2, "a"), (3, "a")]
    return [f(torch.randn(2), *call) for call in calls], slots, seen


@agrees(compilations=2)
def test_the_end_of_a_list_that_grows(compile):
    history = [torch.zeros(2)]

    def fn(x):
        history.append(x.sin())
        return (history[-1] - history[-2] + history[0]) / len(history)

    f = compile(fn)
    return [f(torch.randn(2)) for _ in range(10)], history


@agrees(compilations=2)
def test_varying_values_are_compared_inside_sequences(compile):
    f = compile(lambda x, name, step: x + (name in ["a", "b"]) + ((step, 1) == (-1, 1)))
    return [f(torch.ones(2), f"name{step}", step) for step in range(10)]


def test_an_attribute_by_a_varying_name():
    def scenario(compile):
        weights = torch.nn.ParameterDict({f"w{index}": torch.randn(2) for index in range(9)})
        weights.own = 3.0
        f = compile(lambda x, name: x * getattr(weights, name, 2.0) + hasattr(weights, name))
        return [f(torch.ones(2), name) for name in (*weights, "own", "absent", "other", "training", "dump_patches")]

    compare(scenario, backend="eager")


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.GRU(3, 4, batch_first=True),
        lambda: torch.nn.LSTM(3, 4, 2, bidirectional=True, dropout=0.3).double(),
        lambda: torch.nn.RNN(3, 4, bias=False, nonlinearity="relu"),
    ],
)
def test_a_recurrent_layer_over_varying_lengths(make):
    def scenario(compile):
        layer, results = make(), []
        f = compile(layer)
        for length in range(3, 8):
            shape = (2, length, 3) if layer.batch_first else (length, 2, 3)
            x = torch.randn(shape, dtype=layer.weight_ih_l0.dtype, requires_grad=True)
            y, states = f(x)
            gradients = torch.autograd.grad(y.sin().sum() + states[0].sum(), [x, *layer.parameters()])
            results += [y, y.stride(), states, gradients]
        return results

    compare(scenario, compilations=2, backend="native")


def test_the_second_derivative_of_a_recurrent_layer():
    def scenario(compile):
        f, x = compile(torch.nn.GRU(3, 4)), torch.randn(5, 2, 3, requires_grad=True)
        (gradient,) = torch.autograd.grad(f(x)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    compare(scenario, backend="aot_eager", dynamic=True)
