"""`delta_of`."""

import random

from ...stepllm import CompletionOutput
from ...stepllm.outputs import delta_of
from ..helpers import SEED, make_request


def test_the_deltas_add_up_to_the_answer_however_text_and_tokens_grow():
    rng, request, output = random.Random(SEED), make_request([1, 2, 3]), []
    request.index = 4
    for _ in range(30):
        text = rng.choice(["", "a", "aa", " 熊猫", "🐼\n"])
        token_ids = rng.choices([0, 1, 700], k=rng.randint(1, 4))
        request.detokenizer.text += text
        request.token_ids += token_ids
        output += token_ids
        assert delta_of(request) == CompletionOutput(text, token_ids, None, None, 4)
        assert (request.num_sent, request.detokenizer.text) == (len(output), "")
    assert request.token_ids == [1, 2, 3, *output], "the model still needs every token"


def test_an_answer_that_has_not_grown_gives_an_empty_delta_with_its_finish_reason():
    request = make_request([1, 2], output=[5])
    request.num_sent, request.finish_reason = 1, "stop"
    assert delta_of(request) == CompletionOutput("", [], "stop", None, 0)
    assert request.num_sent == 1
