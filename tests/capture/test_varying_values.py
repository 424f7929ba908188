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


@agrees(compilations=2)
def test_the_rate_of_a_fused_optimizer(compile):
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = torch.optim.AdamW([weight], fused=True)
    step = compile(optimizer.step)
    for index in range(10):
        weight.grad, optimizer.param_groups[0]["lr"] = torch.randn(4), 0.1 * 0.9**index
        step()
    return weight
