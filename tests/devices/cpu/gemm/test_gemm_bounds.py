import pytest
import torch
import torch.nn.functional as F
from devices.cpu.gemm.gemm_support import match_here, node_for

import firesteel
from firesteel.core.ir import KernelLayout, Routine
from firesteel.devices.cpu import targets
from firesteel.devices.cpu.backend import CpuDevice
from firesteel.loops.device import Launch, Run
from firesteel.runtime.driver import load_run


def scaled(left, right):
    one = torch.ones(())
    left, right = (each.detach().to(torch.float8_e4m3fn) for each in (left, right))
    return torch._scaled_mm(left, right.t(), one, one, out_dtype=torch.float32)


def attention(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


CASES = {
    "linear": (F.linear, [(101, 77), (53, 77), (53,)]),
    "deep": (F.linear, [(70, 1601), (19, 1601)]),
    "few rows": (F.linear, [(3, 77), (130, 77)]),
    "swapped": (F.linear, [(11, 77), (130, 77)]),
    "batched": (torch.bmm, [(3, 17, 9), (3, 9, 21)]),
    "float8": (scaled, [(45, 80), (48, 80)]),
    "attention": (attention, [(2, 4, 37, 20), (2, 2, 37, 20), (2, 2, 37, 20)]),
    "convolution": (lambda image, weight: F.conv2d(image, weight, stride=2, padding=1), [(2, 5, 9, 11), (17, 5, 3, 3)]),
    "winograd": (lambda image, weight: F.conv2d(image, weight, padding=1), [(2, 32, 27, 30), (32, 32, 3, 3)]),
}


@pytest.mark.parametrize("name", CASES)
def test_gemms_stay_within_their_tensors(name):
    function, shapes = CASES[name]
    torch.manual_seed(0)
    inputs = [(torch.randn(shape) / 4).requires_grad_() for shape in shapes]
    compiled = firesteel.compile(function, fullgraph=True, options={"check_bounds": True})
    got, want = compiled(*inputs), function(*inputs)
    assert not firesteel.stats(compiled).library_ops
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    if want.requires_grad:
        gradients = [torch.autograd.grad(result, inputs, want.detach()) for result in (got, want)]
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("rows", [2, 21])
@pytest.mark.parametrize("short", [0, 1, 2])
def test_an_access_past_a_tensor_is_reported_and_skipped(rows, short):
    shapes = (rows, 13), (13, 19), (rows, 19)
    memory = [torch.ones(shape).view(-1) for shape in shapes]
    match = match_here(node_for(torch.ops.aten.mm.default, *map(torch.ones, shapes[:2])))
    layouts = tuple(KernelLayout("float32", shape, (shape[1], 1)) for shape in shapes)
    launch = Launch("mm", Routine("matmul", match.options, layouts[:2], layouts[2:]), ((0, 0), (1, 0), (2, 0)), ())
    run = load_run(*CpuDevice(targets.host(), load_run).generate([Run("cpu", 3, (), (launch,))], check_bounds=True))
    with pytest.raises(AssertionError, match="went outside a buffer"):
        run(*[tensor[:-1] if place == short else tensor for place, tensor in enumerate(memory)])
    assert short != 2 or memory[2][-1] == 1
    assert run(*memory) == 0 and memory[2].eq(13).all()
