"""`build_batch`: chunks laid end to end."""

import pytest
import torch

from ...stepllm.model.batch import build_batch
from ...stepllm.scheduling.plan import Chunk
from ..helpers import make_request, random_ids


def chunk(name, token_ids, start, end):
    """Of a request whose first token is its prompt, and the others its output."""
    request = make_request(token_ids[:1], output=token_ids[1:], request_id=name)
    request.num_computed_tokens = start
    return Chunk(request, start, token_ids[start:end])


def test_chunks_that_sample_and_chunks_that_do_not_may_come_in_any_order():
    text = random_ids(302)
    batch = build_batch(
        [
            chunk("z", [5, 0, 7, 8], 0, 2),
            chunk("b", text, 301, 302),
            chunk("y", [1, 2, 3, 4, 5, 6, 7], 3, 6),
            chunk("a", [9, 0, 0, 0, 0], 1, 5),
            chunk("m", [3], 0, 1),
            chunk("c", [4, 6, 8], 1, 2),
        ]
    )
    assert batch.token_ids.tolist() == [5, 0, text[301], 4, 5, 6, 0, 0, 0, 0, 3, 6]
    assert batch.positions.tolist() == [0, 1, 301, 3, 4, 5, 1, 2, 3, 4, 0, 1]
    assert batch.query_starts.tolist() == [0, 2, 3, 6, 10, 11, 12]
    assert batch.logit_rows.tolist() == [2, 9, 10]
    assert batch.request_ids == ["z", "b", "y", "a", "m", "c"]


@pytest.mark.parametrize(("end", "logit_rows"), [(1, []), (2, [1])])
def test_tensors_are_int64_even_when_no_logits_are_wanted(end, logit_rows):
    batch = build_batch([chunk("a", [4, 5], 0, end)])
    assert (batch.query_starts.tolist(), batch.logit_rows.tolist()) == ([0, end], logit_rows)
    for tensor in batch.token_ids, batch.positions, batch.query_starts, batch.logit_rows:
        assert tensor.dtype == torch.int64


def test_chunks_and_their_requests_are_left_as_they_were():
    chunks = [chunk("a", [1, 2, 3], 0, 2), chunk("b", [4, 5], 1, 2), chunk("c", [6], 0, 1)]
    build_batch(chunks)
    assert [c.token_ids for c in chunks] == [[1, 2], [5], [6]]
    assert [c.request.token_ids for c in chunks] == [[1, 2, 3], [4, 5], [6]]
    assert [c.request.num_computed_tokens for c in chunks] == [0, 1, 0]
