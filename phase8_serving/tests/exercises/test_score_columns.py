"""`prompt_logprobs`, on a vocabulary of a few names."""

import pytest
import tokenizers

from ...stepllm import Logprob, Tokenizer
from ...stepllm.server.echo import prompt_logprobs
from ...stepllm.server.job import Delta
from ...stepllm.text.spelling import Spelling

A, FOX, C3, A9, BOS = range(5)


@pytest.fixture
def spelling():
    names = {"\u2581a": A, "\u2581fox": FOX, "<0xC3>": C3, "<0xA9>": A9}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(names, []))
    library.add_special_tokens(["<s>"])
    return Spelling(Tokenizer(library, {}))


def scored(text, token_ids):
    """Each token after the first is the only candidate in its place."""
    logprobs = [{token_id: Logprob(-1.0, 1)} for token_id in token_ids[1:]]
    return Delta(0, text, token_ids, logprobs, is_prompt=True)


def test_each_token_but_the_first_is_listed_with_its_own_logprob_and_rivals(spelling):
    logprobs = [
        {A: Logprob(0.0, 1)},
        {FOX: Logprob(-0.25, 1), A: Logprob(-40.0, 5)},
        {FOX: Logprob(-2.0, 2), BOS: Logprob(-0.5, 1)},
    ]
    prompt = Delta(2, " fox a a fox", [FOX, A, A, FOX], logprobs, is_prompt=True)
    assert prompt_logprobs(prompt, spelling) == {
        "tokens": [" fox", " a", " a", " fox"],
        "token_logprobs": [None, 0.0, -40.0, -2.0],
        "top_logprobs": [
            None,
            {" a": 0.0},
            {" fox": -0.25, " a": -40.0},
            {"<s>": -0.5, " fox": -2},
        ],
        "text_offset": [0, 4, 6, 8],
    }


def test_a_logprob_of_minus_infinity_gets_the_floor_as_in_an_answer(spelling):
    prompt = Delta(0, " a a", [A, A], [{A: Logprob(-float("inf"), 5)}], is_prompt=True)
    assert prompt_logprobs(prompt, spelling)["token_logprobs"] == [None, -9999.0]


def test_the_offsets_skip_a_bos_and_a_space_that_the_text_does_not_have(spelling):
    columns = prompt_logprobs(scored("a fox a", [BOS, A, FOX, A]), spelling)
    assert (columns["tokens"][0], columns["text_offset"]) == ("<s>", [0, 0, 1, 5])


def test_the_first_token_may_be_a_part_of_a_character(spelling):
    columns = prompt_logprobs(scored("é fox", [C3, A9, FOX]), spelling)
    assert columns["tokens"] == [r"bytes:\xc3", r"bytes:\xa9", " fox"]
    assert columns["text_offset"] == [0, 0, 1]


def test_the_prompt_is_left_whole(spelling):
    prompt = scored(" a fox a", [A, FOX, A])
    prompt_logprobs(prompt, spelling)
    assert prompt == scored(" a fox a", [A, FOX, A])
