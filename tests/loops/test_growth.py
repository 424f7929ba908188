"""`grow_in_place` appends to a cache without copying it, and no tensor that exists ever changes."""

import pytest
import torch
import torch.nn.functional as F

import firesteel


def step(keys, query):
    keys = torch.cat([keys, query.cos()], 2)
    return keys, F.scaled_dot_product_attention(query, keys, keys) + keys.reshape(2, -1).sum()


@pytest.fixture(scope="module")
def compiled():
    return firesteel.compile(step, fullgraph=True, options={"grow_in_place": True})


def advance(compiled, keys):
    query = torch.randn(2, 3, 1, 8)
    got, want = compiled(keys, query), step(keys, query)
    torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-5)
    return got[0]


def test_a_cache_moves_only_when_its_room_runs_out(compiled):
    history = [torch.randn(2, 3, 5, 8)]
    for _ in range(150):
        history.append(advance(compiled, history[-1]))
    assert len({keys.data_ptr() for keys in history}) <= 5
    assert all(torch.equal(keys, history[-1][:, :, : keys.shape[2]]) for keys in history)
    assert firesteel.stats(compiled).compilations == 3 and not firesteel.stats(compiled).uncompiled_calls


def test_two_continuations_of_one_cache_stay_apart(compiled):
    keys = torch.randn(2, 3, 5, 8)
    for _ in range(3):
        keys = advance(compiled, keys)
    first = advance(compiled, keys)
    before = first.clone()
    for start in (keys, first[:, :, :-1], first[:, :, 1:]):
        assert advance(compiled, start).data_ptr() != first.data_ptr()
    assert torch.equal(first, before)


def test_without_the_option_a_result_is_eager_s():
    keys, plain = torch.randn(2, 3, 5, 8), firesteel.compile(step, fullgraph=True, dynamic=True)
    for _ in range(2):
        keys, old = advance(plain, keys), keys
        assert keys.is_contiguous() and keys.data_ptr() != old.data_ptr()
