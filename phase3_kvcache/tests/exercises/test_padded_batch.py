"""`build_batch`: the uncomputed tokens in a rectangle."""

import torch

from ...stepllm.model.batch import PAD, build_batch
from ..helpers import make_request, random_ids


def request_of(prompt, output=(), computed=0):
    request = make_request(prompt, output)
    request.num_computed_tokens = computed
    return request


def test_width_is_that_of_the_longest_uncomputed_part_wherever_it_stands():
    batch = build_batch(
        [
            request_of(random_ids(300), output=[7], computed=300),
            request_of([5, 6]),
            request_of([1, 2, 3], output=[4, 5, 6], computed=2),
            request_of([9, 8, 7, 6], computed=1),
        ]
    )
    assert batch.token_ids.tolist() == [
        [7, PAD, PAD, PAD],
        [5, 6, PAD, PAD],
        [3, 4, 5, 6],
        [8, 7, 6, PAD],
    ]
    assert batch.positions.tolist() == [
        [300, 301, 302, 303],
        [0, 1, 2, 3],
        [2, 3, 4, 5],
        [1, 2, 3, 4],
    ]
    assert batch.last_columns.tolist() == [0, 1, 3, 2]


def test_real_token_with_the_id_of_the_padding_still_counts():
    batch = build_batch([request_of([4, PAD]), request_of([PAD, 5, PAD]), request_of([PAD])])
    assert batch.token_ids.tolist() == [[4, PAD, PAD], [PAD, 5, PAD], [PAD, PAD, PAD]]
    assert batch.last_columns.tolist() == [1, 2, 0]


def test_lone_token_is_still_a_rectangle_of_int64():
    batch = build_batch([request_of([1, 2], output=[3], computed=2)])
    tensors = batch.token_ids, batch.positions, batch.last_columns
    assert [tensor.tolist() for tensor in tensors] == [[[3]], [[2]], [0]]
    assert {tensor.dtype for tensor in tensors} == {torch.int64}


def test_requests_are_left_as_they_were():
    requests = [request_of([1]), request_of([2, 3, 4, 5], computed=1)]
    build_batch(requests)
    assert [(r.token_ids, r.num_computed_tokens) for r in requests] == [([1], 0), ([2, 3, 4, 5], 1)]
