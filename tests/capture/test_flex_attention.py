"""`flex_attention` against eager, and its gradients against the same attention written out."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import firesteel

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
SLOPES, BIAS = (
    torch.tensor([0.5, 0.125, 0.25, 1.0]),
    torch.randn(2, 300, 300, generator=torch.Generator().manual_seed(0)),
)
DOCUMENTS = torch.arange(300, dtype=torch.int32) // 70

SCORES = {
    "plain": lambda s, b, h, i, j: s,
    "alibi": lambda s, b, h, i, j: s - SLOPES[h] * (i - j).abs() / 64,
    "capped": lambda s, b, h, i, j: 3 * torch.tanh(s / 3) + BIAS[b][i, j - 300],
    "gated": lambda s, b, h, i, j: torch.where((i + j) % 3 == 0, s.sigmoid() * s, -math.inf),
}
MASKS = {
    "window": lambda b, h, i, j: (j <= i) & (i - j < 40),
    "sinks": lambda b, h, i, j: (j < 3) | ((i - j).abs() < 8 * (h + 1)),
    "documents": lambda b, h, i, j: DOCUMENTS[i] == DOCUMENTS[j],
    "late": lambda b, h, i, j: (i > 50) & (j > 140 * b),
}


def written_out(q, k, v, score, mask):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[3])
    b, h, i, j = (torch.arange(size).view(-1, *[1] * (3 - dim)) for dim, size in enumerate(scores.shape))
    capped = 3 * torch.tanh(scores / 3) + BIAS[b, i, j] if score is SCORES["capped"] else score(scores, b, h, i, j)
    scores = capped.masked_fill(~mask(b, h, i, j), -math.inf)
    seen = scores.isfinite().any(-1, keepdim=True)
    scores = scores.masked_fill(~seen, 0)
    return scores.softmax(-1) * seen @ v, scores.logsumexp(-1).masked_fill(~seen[..., 0], -math.inf)


def tensors(queries, keys, width=24, **options):
    torch.manual_seed(0)
    query = torch.randn(2, queries, 4, width, **options).transpose(1, 2)
    return query, torch.randn(2, 2, keys, width, **options), torch.randn(2, 2, keys, width, **options)


def attend(q, k, v, score, mask):
    blocks = create_block_mask(mask, q.shape[0], q.shape[1], q.shape[2], k.shape[2], device="cpu")
    out, aux = flex_attention(q, k, v, score, blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
    return out, aux.lse


def is_fused(compiled):
    found = firesteel.stats(compiled)
    return not found.library_ops and not found.uncompiled_calls and found.compilations


def assert_as_written_out(compiled, given, score, mask, inputs=None):
    results = []
    for function in (compiled, written_out):
        out, lse = function(*given, score, mask)
        results.append((out, lse, torch.autograd.grad(out.sin().sum() + lse.sigmoid().sum(), inputs or given)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("score, mask", [*zip(SCORES.values(), MASKS.values())], ids=list(SCORES))
def test_values_and_gradients(score, mask):
    compiled = firesteel.compile(attend, fullgraph=True)
    assert_as_written_out(compiled, tensors(205, 291, requires_grad=True), score, mask)
    assert is_fused(compiled)


def test_another_back_end_runs_the_operators():
    compiled = firesteel.compile(attend, fullgraph=True, backend="aot_eager")
    assert_as_written_out(compiled, tensors(60, 35, requires_grad=True), SCORES["capped"], MASKS["late"])
    assert "firesteel.flex_attention_backward.default" in firesteel.stats(compiled).library_ops


def test_lengths_and_a_window_that_vary():
    def functions(window, ages):
        return lambda s, b, h, i, j: s - ages[b, j], lambda b, h, i, j: (i - j).abs() < window

    def windowed(q, k, v, window, ages):
        score, mask = functions(window, ages)
        blocks = create_block_mask(mask, None, None, q.shape[2], k.shape[2], device="cpu")
        return flex_attention(q, k, v, score, blocks, enable_gqa=True)

    compiled = firesteel.compile(windowed, fullgraph=True, dynamic=True)
    for queries, keys, window in ((150, 170, 20), (259, 133, 45)):
        given, ages = tensors(queries, keys), torch.rand(2, keys)
        want, _ = written_out(*given, *functions(window, ages))
        torch.testing.assert_close(compiled(*given, window, ages), want)
    assert is_fused(compiled) == 1


@pytest.mark.parametrize("autocast", [False, True])
def test_dtype_and_strides_are_eagers(autocast):
    compiled, given = firesteel.compile(flex_attention, fullgraph=True), tensors(9, 40)
    with torch.autocast("cpu", enabled=autocast):
        got, want = (function(*given, SCORES["alibi"], enable_gqa=True) for function in (compiled, flex_attention))
    torch.testing.assert_close(got, want, check_stride=True, **({"atol": 2e-2, "rtol": 0} if autocast else {}))
    assert is_fused(compiled)


@pytest.mark.parametrize("only_tables", [False, True])
def test_learned_tables_get_their_gradients(only_tables):
    given = tensors(12, 20, requires_grad=not only_tables)
    bias, gain = torch.randn(4, 20, requires_grad=True), torch.tensor(0.5, requires_grad=True)

    def score(s, b, h, i, j):
        return s * gain.exp() + bias[h, j - i] * gain + bias.detach()[h, i] * s

    compiled = firesteel.compile(attend, fullgraph=True)
    assert_as_written_out(compiled, given, score, MASKS["window"], (bias, gain, *([] if only_tables else given)))
    assert firesteel.stats(compiled).library_ops == ["firesteel.flex_attention_table_backward.default"]


class ClippedGradient(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 1)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: grad.clamp(-0.01, 0.01))


def test_a_score_function_with_a_backward_of_its_own():
    compiled, given = firesteel.compile(attend, fullgraph=True, backend="eager"), tensors(12, 20, requires_grad=True)
    assert_as_written_out(compiled, given, lambda s, b, h, i, j: ClippedGradient.apply(s), MASKS["window"])


def test_an_index_outside_a_table_raises():
    compiled = firesteel.compile(flex_attention, fullgraph=True)
    with pytest.raises(IndexError):
        compiled(*tensors(9, 40), lambda s, b, h, i, j: s + SLOPES[j], enable_gqa=True)


def test_an_export_holds_only_pytorchs_operators():
    def fn(q, k, v):
        return attend(q, k, v, SCORES["alibi"], MASKS["window"])

    given = tensors(12, 20)
    program = firesteel.export(fn, given)
    assert "firesteel" not in str(program.graph)
    torch.testing.assert_close(program.module()(*given), written_out(*given, SCORES["alibi"], MASKS["window"]))
