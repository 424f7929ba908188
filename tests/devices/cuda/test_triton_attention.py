"""`flex_attention` through the CUDA back end, against the same attention written out."""

import math

import pytest
import torch
from devices.cuda.cuda_support import DEVICE, HAS_GPU, cuda_back_end, simulator, some
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import firesteel
from firesteel.core.code import GpuTarget
from firesteel.devices.cuda import attention_source

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
SMALLEST_SHARED_MEMORY = 99 * 1024  # of compute capabilities 8.6 and 8.9


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def tensors(queries, keys, width=24, batch=1, **options):
    """Two heads of queries for each head of keys, and the heads of the queries lie inside their positions."""
    torch.manual_seed(0)
    query = randn(batch, queries, 2, width, **options).transpose(1, 2)
    return [each.requires_grad_() for each in (query, *(randn(batch, 1, keys, width, **options) for _ in "kv"))]


def attend(q, k, v, score, mask):
    blocks = create_block_mask(mask, q.shape[0], q.shape[1], q.shape[2], k.shape[2], device=DEVICE)
    out, aux = flex_attention(q, k, v, score, blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
    return out, aux.lse


def written_out(q, k, v, score, mask):
    scores = q.float() @ k.float().mT / math.sqrt(q.shape[3])
    place = [torch.arange(n, device=DEVICE).view(-1, *[1] * (3 - dim)) for dim, n in enumerate(scores.shape)]
    scores = score(scores, *place).masked_fill(~mask(*place), -math.inf)
    seen = scores.isfinite().any(-1, keepdim=True)
    scores = scores.masked_fill(~seen, 0)
    logsumexp = scores.logsumexp(-1).masked_fill(~seen[..., 0], -math.inf)
    return (scores.softmax(-1) * seen @ v.float()).to(q.dtype), logsumexp


def with_gradients(function, given, score, mask, learned=()):
    out, logsumexp = function(*given, score, mask)
    return out, logsumexp, torch.autograd.grad(out.sin().sum() + logsumexp.sigmoid().sum(), [*given, *learned])


def assert_as_written_out(compiled, *case, rtol=1e-4, atol=2e-5):
    with cuda_back_end():
        got = with_gradients(compiled, *case)
    torch.testing.assert_close(got, with_gradients(written_out, *case), rtol=rtol, atol=atol)
    stats = firesteel.stats(compiled)
    assert stats.kernels and not stats.library_ops and not stats.uncompiled_calls


def unchanged(s, b, h, i, j):
    return s


def window(b, h, i, j):
    return (j <= i) & (i - j < 40)


def documents_with_sinks():
    documents = torch.arange(200, dtype=torch.int32, device=DEVICE) // 50
    return lambda b, h, i, j: (i > 4) & ((j < 2 * h) | (documents[i] == documents[j + 20 * b]))


def learned_tables():
    """A score function with tables of several ranks, one of them read twice and one computed from another."""
    relative, grid, gain = (randn(*shape, requires_grad=True) for shape in ((2, 400), (2, 200), ()))

    def score(s, b, h, i, j):
        return gain.exp() * torch.tanh(s) + relative[h, i - j] * gain + grid[h, i] * grid[0, j]

    return score, (relative, grid, gain)


@pytest.mark.parametrize("dynamic", some([False, True], False))
def test_hidden_blocks_and_rows(dynamic):
    compiled, mask = firesteel.compile(attend, fullgraph=True, dynamic=dynamic), documents_with_sinks()
    for queries, keys in [(140, 131), (161, 170)] if dynamic else [(70, 105)]:
        given = tensors(queries, keys, batch=1 + dynamic)
        assert_as_written_out(compiled, given, lambda s, b, h, i, j: s * s.sigmoid() - (i - j).abs() / 64, mask)


def test_tables_get_their_gradients():
    given, (score, learned) = tensors(40, 37, batch=2), learned_tables()
    assert_as_written_out(firesteel.compile(attend, fullgraph=True), given, score, window, learned)


@pytest.mark.parametrize("dtype", some([torch.bfloat16, torch.float16], torch.bfloat16))
def test_narrow_types_with_few_queries(dtype):
    given, tolerance = tensors(3, 70, 32, dtype=dtype), 4 * torch.finfo(dtype).eps
    compiled = firesteel.compile(attend, fullgraph=True)
    assert_as_written_out(compiled, given, unchanged, lambda b, h, i, j: j > i, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("wide", some([True]))
def test_addresses_of_64_bits(wide, monkeypatch):
    monkeypatch.setattr(attention_source, "fits_int32", lambda bounds: bounds[0] == bounds[1] != 0)
    assert_as_written_out(firesteel.compile(attend, fullgraph=True), tensors(40, 37), unchanged, window)


def test_a_hidden_block_is_not_read():
    """It lies between two visible ones, and a weight of zero would pass its NaNs on."""

    def ends(b, h, i, j):
        return (j < 32) | (j >= 64)

    q, k, v = (each.detach() for each in tensors(5, 80))
    want = written_out(q, k, v, unchanged, ends)
    v[:, :, 32:64] = math.nan
    with cuda_back_end():
        torch.testing.assert_close(firesteel.compile(attend, fullgraph=True)(q, k, v, unchanged, ends), want)


@pytest.mark.skipif(HAS_GPU, reason="a failed assertion on a GPU ends all later tests")
def test_an_index_outside_a_table_is_an_assertion():
    table, given = randn(7), [each.detach() for each in tensors(3, 8)]
    with cuda_back_end(), pytest.raises(IndexError):
        firesteel.compile(attend, fullgraph=True)(*given, lambda s, b, h, i, j: s + table[j], window)


HEADS = [("bfloat16", 24), ("bfloat16", 128), ("bfloat16", 256), ("float32", 128)]
BUILDS = [(capability, *head) for capability in (80, 90) for head in HEADS]


@pytest.mark.skipif(HAS_GPU, reason="the other tests build them there")
@pytest.mark.parametrize("capability, dtype, width", some(BUILDS))
def test_the_kernels_build(capability, dtype, width):
    given, (score, learned) = tensors(140, 131, width, dtype=getattr(torch, dtype)), learned_tables()
    with simulator(target=GpuTarget(capability, 132), run=False).installed() as machine:
        with_gradients(firesteel.compile(attend, fullgraph=True, dynamic=width == 24), given, score, window, learned)
    built = {source.name.rsplit("_", 1)[0]: binary for source, binary in machine.build().items()}
    kinds = ("forward", "grad_query", "grad_key", "clear", "grad_table")
    assert {f"firesteel_attention_{kind}" for kind in kinds} <= built.keys()
    assert all(binary.shared_bytes <= SMALLEST_SHARED_MEMORY for binary in built.values())
