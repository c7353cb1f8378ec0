"""Attention in tiles gives the answer of plain attention, and never holds its table of scores."""

import pytest
import torch
from torch.testing import assert_close

from ..stepllm.kernels import tiled_attention
from ..stepllm.kernels.tiled_attention import Running, TiledKVCache, online_softmax
from ..stepllm.model.kv_cache import KVCache
from .helpers import (
    assert_greedy,
    batch_of,
    cache_of,
    exactly,
    make_llm,
    model,
    random_ids,
    random_tensor,
)


@pytest.fixture
def tiles(monkeypatch):
    """Small tiles that fit neither the blocks nor each other. Lists the scores' shapes."""
    shapes = []

    def noting(so_far, scores, v):
        shapes.append(scores.shape)
        return online_softmax(so_far, scores, v)

    monkeypatch.setattr(tiled_attention, "QUERY_TILE", 7)
    monkeypatch.setattr(tiled_attention, "KEY_TILE", 10)
    monkeypatch.setattr(tiled_attention, "online_softmax", noting)
    return shapes


def attend(cache_class, spans, dtype=torch.float32, spoil=None):
    """Each request computes its span of positions, on a pool whose unwritten slots hold NaN."""
    config, ends = model().config, [end for _, end in spans]
    cache = cache_class(config, 4, len(spans) * max(ends), 0, dtype=dtype)
    cache.pool.fill_(torch.nan)
    sequences = [[0] * end for end in ends]
    whole = batch_of(sequences, [0] * len(spans))
    batch = batch_of(sequences, [start for start, _ in spans])
    k, v = random_tensor(2, sum(ends), config.num_kv_heads, config.head_dim).to(dtype)
    if spoil is not None:
        v[spoil, 0, 0] = torch.inf
    cache.write(0, k, v, whole.slots)
    new = torch.isin(whole.slots, batch.slots)
    q = random_tensor(len(batch.slots), 2 * config.num_kv_heads, config.head_dim, seed=1).to(dtype)
    return cache.attend(0, q, k[new], v[new], batch)


@pytest.mark.parametrize("scale", [1, 200], ids=["mild scores", "scores that overflow exp"])
def test_online_softmax_over_tiles_equals_softmax_over_the_whole(scale):
    scores, v = scale * random_tensor(2, 3, 30), random_tensor(2, 30, 4, seed=1)
    so_far = Running(torch.full((2, 3, 1), -torch.inf), torch.zeros(2, 3, 1), torch.zeros(2, 3, 4))
    for tile in torch.arange(30).split(7):
        so_far = online_softmax(so_far, scores[..., tile], v[:, tile])
    assert_close(so_far.mixed / so_far.total, scores.softmax(dim=-1) @ v)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_a_ragged_batch_of_prefills_and_decodes_equals_plain_attention(tiles, dtype, tolerance):
    spans = [(0, 1), (0, 33), (40, 41), (19, 31), (9, 10), (10, 11), (44, 45), (9, 11)]
    expected = attend(KVCache, spans, dtype)
    assert_close(attend(TiledKVCache, spans, dtype), expected, atol=tolerance, rtol=0)


def test_no_table_is_larger_than_a_tile_and_the_future_is_skipped(tiles):
    attend(TiledKVCache, [(0, 140)])
    assert max(shape[-2:].numel() for shape in tiles) == 7 * 10
    assert sum(shape[-2:].numel() for shape in tiles) < 0.55 * 140**2


def test_decoding_requests_share_a_call_but_short_ones_are_not_padded_to_a_long_one(tiles):
    attend(TiledKVCache, [(3, 4), (39, 40), (5, 6), (8, 9)])
    assert sorted(shape[0] for shape in tiles) == [1, 1, 1, 1, 3]


def test_an_overflowing_value_spoils_its_own_token_and_later_ones_only(tiles):
    expected, out = (attend(TiledKVCache, [(0, 19)], spoil=token) for token in (None, 16))
    assert_close(out[:16], expected[:16])
    assert out[16:, 0].isnan().all()


def test_the_engine_gives_the_tokens_of_transformers():
    llm = make_llm(attention_backend="tiled", max_num_batched_tokens=300, max_kv_tokens=1024)
    prompts = [random_ids(length, length) for length in (600, 1, 17)]
    for result in llm.generate(prompts, exactly(8), use_tqdm=False):
        assert_greedy(result)


def test_a_cpu_gets_the_tiles_without_being_asked():
    assert isinstance(cache_of(make_llm()), TiledKVCache)
