"""`make soak` runs these at full length."""

import gc
import os
import sys
import weakref

import pytest
import torch
from api.api_support import assert_native, small_model

import firesteel
from firesteel import graph_break
from firesteel.tracing.recording import inference

SOAK = bool(os.environ.get("FIRESTEEL_TEST_SOAK"))
CALLS, MODELS = (100_000, 200) if SOAK else (1_500, 4)


def usage():
    """Live Python allocations, and resident MiB where the system tells."""
    inference._STATIC_RESULTS.clear()  # a table with a bound of its own, which these runs do not reach
    gc.collect()
    gc.collect()  # for the cycles that autograd's C++ objects held until the first one
    if not os.path.exists("/proc/self/statm"):
        return sys.getallocatedblocks(), 0
    with open("/proc/self/statm") as pages:
        return sys.getallocatedblocks(), int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def assert_flat(repeat, warm_up, count, blocks):
    for index in range(warm_up):
        repeat(index)
    before = usage()
    for index in range(warm_up, warm_up + count):
        repeat(index)
    grown = [after - earlier for after, earlier in zip(usage(), before)]
    print(f"{count} repeats: {grown[0]:+} Python allocations, {grown[1]:+.1f} MiB resident")
    assert grown[0] < blocks and grown[1] < 16, grown


def test_memory_is_flat_over_many_calls():
    model = small_model()

    @firesteel.compile
    def step(x):
        hidden = model(x)
        graph_break()
        return hidden.square().mean()

    x = torch.randn(4, 8)
    assert_flat(lambda _: step(x).backward(), warm_up=1_100, count=CALLS, blocks=500)
    assert firesteel.stats(step).compilations == 2


def test_memory_is_flat_over_many_models():
    def compile_and_drop(index):
        rows, width = 4 + index // 100, 8 + index % 100  # all different, and too small for the pools to keep
        compiled = firesteel.compile(small_model(width), fullgraph=True)
        compiled(torch.randn(rows, width)).sum().backward()
        assert_native(compiled)

    assert_flat(compile_and_drop, warm_up=MODELS // 2, count=MODELS, blocks=100 * MODELS + 1000)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "closure"])
def test_dropping_a_model_frees_its_weights(wrap):
    class Branching(torch.nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return hidden.tanh() if hidden.sum() > 0 else hidden

    model = Branching(8, 8)
    compiled = firesteel.compile(wrap(model))
    compiled(torch.randn(4, 8)).sum().backward()
    assert firesteel.stats(compiled).compilations
    references = [weakref.ref(held) for held in (model, model.weight, model.weight.grad)]
    del model, compiled
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_compiled_function_does_not_keep_its_arguments():
    @firesteel.compile
    def step(model, x):
        hidden = model(x)
        graph_break()
        return hidden.sum()

    model, x = small_model(), torch.randn(4, 8)
    step(model, x).backward()
    references = [weakref.ref(held) for held in (model, model[0].weight, x, x.untyped_storage())]
    del model, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    assert firesteel.stats(step).compilations == 2
