"""`slots_of`: from positions in a request to slots in the pool."""

import random

import pytest

from ...stepllm.model.batch import slots_of
from ...stepllm.scheduling.plan import Chunk
from ..helpers import SEED, make_request


def slots(table, block_size, start, end):
    request = make_request([1] * (len(table) * block_size))
    request.blocks = list(table)
    result = slots_of(Chunk(request, start, request.token_ids[start:end]), block_size)
    assert request.blocks == table, "the table must stay as it was"
    return list(result)


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        (0, 1, [2700]),
        (0, 3, [2700, 2701, 2702]),
        (2, 4, [2702, 0]),
        (3, 6, [0, 1, 2]),
        (1, 11, [2701, 2702, 0, 1, 2, 120, 121, 122, 15, 16]),
        (11, 12, [17]),
        (4, 4, []),
    ],
)
def test_chunk_may_start_and_end_anywhere_in_a_scattered_table(start, end, expected):
    assert slots([900, 0, 40, 5], 3, start, end) == expected


def test_with_blocks_of_one_token_the_table_is_the_slots():
    table = random.Random(SEED).sample(range(1000), 9)
    assert slots(table, 1, 2, 8) == table[2:8]


@pytest.mark.parametrize("block_size", [2, 5, 16])
def test_request_that_holds_every_block_uses_every_slot_once(block_size):
    table = random.Random(SEED).sample(range(7), 7)
    assert sorted(slots(table, block_size, 0, 7 * block_size)) == list(range(7 * block_size))
