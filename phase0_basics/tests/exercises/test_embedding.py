"""`Embedding.forward` and `Embedding.logits`."""

import pytest
from torch.testing import assert_close

from ...stepllm.model.embedding import Embedding
from .seeded import random_tensor

VOCAB, HIDDEN = 7, 5


@pytest.fixture
def table():
    embedding = Embedding(VOCAB, HIDDEN).requires_grad_(False)
    embedding.weight.copy_(random_tensor(VOCAB, HIDDEN))
    return embedding


@pytest.mark.parametrize("shape", [(), (0,), (1,), (9,), (3, 4), (2, 1, 4)])
def test_ids_may_have_any_shape(table, shape):
    token_ids = (random_tensor(*shape, seed=1) * 100).long() % VOCAB
    vectors = table(token_ids)
    assert vectors.shape == (*shape, HIDDEN)
    for token_id, vector in zip(token_ids.flatten(), vectors.reshape(-1, HIDDEN), strict=True):
        assert_close(vector, table.weight[int(token_id)])


@pytest.mark.parametrize("shape", [(), (1,), (HIDDEN,), (3, 4), (2, 1, 4)])
def test_each_vector_gets_a_plain_dot_product_for_every_token(table, shape):
    x = random_tensor(*shape, HIDDEN, seed=1)
    logits = table.logits(x)
    assert logits.shape == (*shape, VOCAB)
    for vector, scores in zip(x.reshape(-1, HIDDEN), logits.reshape(-1, VOCAB), strict=True):
        assert scores.tolist() == pytest.approx(
            [float(vector.dot(row)) for row in table.weight], abs=1e-4
        )
