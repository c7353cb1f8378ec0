import pytest
import torch

from ...stepllm.execution.cuda_graph import pad_into
from ...stepllm.model.batch import Batch, indices

SCRATCH, BLOCK_SIZE = 11, 2
STEP = {  # a decoding request, a new prompt of three tokens, and a token with its draft
    "token_ids": [50, 0, 61, 62, 70, 71],
    "positions": [5, 0, 1, 2, 1, 2],
    "query_starts": [0, 1, 4, 6],
    "logit_rows": [0, 3, 4, 5],
    "slots": [9, 0, 1, 14, 11, 12],
    "seq_lens": [6, 3, 3],
    "block_tables": [[2, 3, 4, 8], [0, 7, 0, 0], [5, 6, 0, 0]],
}


def padded(step, tokens, requests, logit_rows, width):
    """What a graph of that size reads afterwards. Its buffers held 77 before."""
    shapes = [tokens], [tokens], [requests + 1], [logit_rows], [tokens], [requests]
    target = Batch(*(torch.full(shape, 77) for shape in (*shapes, [requests, width])))
    recorded = dict(vars(target))
    batch = Batch(**{name: indices(values) for name, values in step.items()})
    addresses = [tensor.data_ptr() for tensor in recorded.values()]
    pad_into(target, batch, SCRATCH, BLOCK_SIZE)
    assert [tensor.data_ptr() for tensor in recorded.values()] == addresses
    return {name: tensor.tolist() for name, tensor in recorded.items()}


def test_each_spare_request_gets_one_spare_token():
    assert padded(STEP, tokens=9, requests=6, logit_rows=7, width=6) == {
        "token_ids": STEP["token_ids"] + [0, 0, 0],
        "positions": STEP["positions"] + [0, 0, 0],
        "query_starts": [0, 1, 4, 6, 7, 8, 9],
        "logit_rows": STEP["logit_rows"] + [0, 0, 0],
        "slots": STEP["slots"] + [22, 22, 22],
        "seq_lens": STEP["seq_lens"] + [1, 1, 1],
        "block_tables": [t + [SCRATCH] * 2 for t in STEP["block_tables"]] + [[SCRATCH] * 6] * 3,
    }


@pytest.mark.parametrize(
    ("tokens", "requests", "spare_ends"),
    [(12, 6, [10, 11, 12]), (12, 4, [12]), (8, 7, [6, 6, 7, 8]), (6, 3, [])],
)
def test_the_first_spare_requests_get_more_tokens_or_none(tokens, requests, spare_ends):
    result = padded(STEP, tokens, requests, logit_rows=4, width=4)
    assert result["query_starts"] == STEP["query_starts"] + spare_ends


def test_a_step_that_fills_its_bucket_gains_only_an_empty_request():
    assert padded(STEP, tokens=6, requests=4, logit_rows=4, width=4) == STEP | {
        "query_starts": [0, 1, 4, 6, 6],
        "seq_lens": [6, 3, 3, 1],
        "block_tables": STEP["block_tables"] + [[SCRATCH] * 4],
    }


def test_a_step_may_want_no_logits():
    result = padded(STEP | {"logit_rows": []}, tokens=8, requests=4, logit_rows=2, width=4)
    assert result["logit_rows"] == [0, 0]
