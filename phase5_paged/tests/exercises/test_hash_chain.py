"""`block_hashes`: equal names mean equal prefixes."""

from unittest.mock import Mock

import pytest

from ...stepllm.scheduling import prefix_cache
from ...stepllm.scheduling.prefix_cache import block_hashes, hash_block
from ..helpers import make_request, random_ids


def names(token_ids, block_size):
    return block_hashes(make_request(token_ids), block_size)


def test_each_name_is_made_from_the_one_just_before_it():
    first, second, third, fourth = names([0, 0, 0, 4, 5, 6, 0, 0, 0, 9, 8, 7, 1, 2], 3)
    assert first == hash_block(bytes(32), [0, 0, 0])
    assert second == hash_block(first, [4, 5, 6])
    assert third == hash_block(second, [0, 0, 0])
    assert fourth == hash_block(third, [9, 8, 7])


@pytest.mark.parametrize(("position", "kept"), [(0, 0), (3, 0), (4, 1), (9, 2), (15, 3), (19, 4)])
def test_one_other_token_changes_the_name_of_its_block_and_of_all_later_ones(position, kept):
    prompt = random_ids(20)
    edited = list(prompt)
    edited[position] ^= 1
    same = [a == b for a, b in zip(names(prompt, 4), names(edited, 4), strict=True)]
    assert same == [True] * kept + [False] * (5 - kept)


@pytest.mark.parametrize(
    ("length", "block_size", "count"), [(1, 1, 1), (6, 1, 6), (15, 16, 0), (16, 16, 1), (47, 16, 2)]
)
def test_block_is_named_as_soon_as_it_is_full(length, block_size, count):
    assert len(names(random_ids(length), block_size)) == count


def test_output_tokens_extend_the_requests_own_list():
    token_ids = random_ids(23)
    request = make_request(token_ids[:2])
    kept = request.block_hashes
    for length in 2, 3, 3, 7, 8, 9, 20, 23:
        request.token_ids = token_ids[:length]
        assert block_hashes(request, 3) is request.block_hashes is kept
        assert kept == names(token_ids[:length], 3)


def test_block_that_has_a_name_is_not_hashed_again(monkeypatch):
    request = make_request(random_ids(13))
    block_hashes(request, 4)
    monkeypatch.setattr(prefix_cache, "hash_block", counted := Mock(wraps=hash_block))
    request.token_ids += [1, 2, 3]
    assert len(block_hashes(request, 4)) == len(block_hashes(request, 4)) == 4
    assert counted.call_count <= 1
