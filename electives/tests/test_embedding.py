"""One table turns ids into vectors, and vectors into logits."""

import pytest
import torch
from torch.testing import assert_close

from ..stepllm.model.embedding import Embedding
from .helpers import model, tokenizer


@pytest.fixture
def table():
    embedding = Embedding(3, 2).requires_grad_(False)
    embedding.weight.copy_(torch.tensor([[1.0, 0.0], [0.0, 2.0], [3.0, 4.0]]))
    return embedding


def test_each_id_picks_its_row(table):
    assert table(torch.tensor([2, 0, 2])).tolist() == [[3, 4], [1, 0], [3, 4]]


def test_lookup_keeps_the_shape_of_the_ids(table):
    assert table(torch.tensor([[0], [1]])).tolist() == [[[1, 0]], [[0, 2]]]


def test_logits_are_dot_products_with_every_row(table):
    x = torch.tensor([[1.0, 1.0], [2.0, -1.0]])
    assert_close(table.logits(x), torch.tensor([[1.0, 2.0, 7.0], [2.0, -2.0, 2.0]]))


@pytest.mark.parametrize(("word", "alike"), [(" red", " blue"), (" Mia", " Tom"), (" cat", " dog")])
def test_training_put_similar_words_near_each_other(word, alike):
    vectors = model().embed_tokens(torch.tensor(tokenizer().encode(f"{word}{alike} said and the")))
    to_alike, *to_others = torch.cosine_similarity(vectors[:1], vectors[1:])
    assert to_alike > max(to_others)
