"""The user's own Triton kernels in a graph. Triton's interpreter runs them here, on the CPU."""

import pytest
import torch
from capture.capture_support import agrees, compare

from firesteel.capture.triton_kernels import written_parameters

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
interpreter = pytest.importorskip("triton.runtime.interpreter")
jit = interpreter.InterpretedFunction


@jit
def scale(source, target, total, count, gain, BLOCK: tl.constexpr = 4, NEGATE: tl.constexpr = False):  # noqa: N803
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    addresses = target + places
    loaded = tl.load(source + places, mask=places < count, other=0) * gain
    tl.store(addresses, (-loaded if NEGATE else loaded).to(source.dtype.element_ty), mask=places < count)
    tl.atomic_add(total + places * 0, loaded)


def launch(kernel, x, out, gain, **options):
    total = x.new_ones(1)
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, total, x.numel(), gain, **options)
    return out, total


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return launch(scale, x, torch.empty_like(x), 2.0)[0]

    @staticmethod
    def backward(ctx, grad):
        return launch(scale, grad.contiguous(), torch.empty_like(grad), 3.0, NEGATE=True)[0]


def test_only_what_a_store_can_reach_counts_as_written():
    assert written_parameters(scale.fn) & {"source", "target", "total"} == {"target", "total"}


@agrees(compilations=2)
def test_a_kernel_writes_its_arguments_at_any_size(compile):
    f, seen = compile(lambda x, out, gain: launch(scale, x.sin(), out[1:], gain, BLOCK=8)[1] + out.sum()), []
    for size, gain in ((5, 2.0), (19, 0.5), (11, 3.0)):
        out = torch.zeros(size + 1)
        seen += [f(torch.randn(size), out, gain), out, out._version]
    return seen


@agrees(backend="native")
def test_a_kernel_in_both_passes_of_a_function(compile):
    x = torch.randn(2, 5, requires_grad=True)
    return torch.autograd.grad(compile(lambda x: Scale.apply(x.exp()).square().sum())(x), x)


def test_autotuners_and_heuristics():
    negating = triton.heuristics({"NEGATE": lambda arguments: arguments["count"] > 3})(scale)
    configs = [triton.Config({"BLOCK": block}) for block in (2, 8)]
    tuned = triton.autotune(configs, ["count"], do_bench=lambda *_, **__: [1.0] * 3)(scale)

    def scenario(compile):
        return compile(lambda x: [launch(kernel, x, x, 2.0, **o) for kernel, o in pairs])(torch.randn(9))

    pairs = (negating, {"BLOCK": 4}), (tuned, {})
    compare(scenario, backend="eager")


@agrees(backend="eager", breaks=["unsupported-operator"])
def test_overlapping_arguments_are_a_break(compile):
    return compile(lambda x: launch(scale, x[:8], x[4:], 2.0)[0] * 2)(torch.randn(12))
