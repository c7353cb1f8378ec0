"""A text can be scored over HTTP, with the logprobs that `transformers` gives it."""

import json

import pytest
import tokenizers

from ..stepllm import Tokenizer
from ..stepllm.protocol import responses
from ..stepllm.protocol.logprobs import prompt_logprobs, text_offsets
from ..stepllm.protocol.sse import Delta
from ..stepllm.scheduling.request import Logprob
from ..stepllm.text.spelling import Spelling
from .helpers import TIE, oracle_logits, random_ids, tokenizer
from .serving import TEXT, http, refusal

STORY = "Once upon a time, a small fox found a 龘 by the river. " * 3


@pytest.fixture(scope="module")
def complete(url):
    """Not through the SDK, whose strict mode refuses the nulls that OpenAI itself sends here."""
    with http(url) as web:
        yield lambda **body: web.post(TEXT, json={"temperature": 0, "echo": True} | body)


def assert_scores(columns, token_ids):
    expected = oracle_logits(token_ids[:1], token_ids[1:]).log_softmax(dim=-1)
    assert columns["token_logprobs"][0] is columns["top_logprobs"][0] is None
    own = expected[range(len(expected)), token_ids[1:]].tolist()
    assert columns["token_logprobs"][1:] == pytest.approx(own, abs=TIE)
    best = [max(row.values()) for row in columns["top_logprobs"][1:]]
    assert best == pytest.approx(expected.amax(dim=-1).tolist(), abs=TIE)


def test_the_first_token_of_a_prompt_is_listed_with_no_logprob():
    spelling, (a, b) = Spelling(tokenizer()), tokenizer().encode("a") + tokenizer().encode("b")
    prompt = Delta(0, "ab", [a, b], [{b: Logprob(-2.0, 2), a: Logprob(-1.0, 1)}], is_prompt=True)
    assert prompt_logprobs(prompt, spelling) == {
        "tokens": ["a", "b"],
        "token_logprobs": [None, -2.0],
        "top_logprobs": [None, {"a": -1.0, "b": -2.0}],
        "text_offset": [0, 1],
    }
    alone = prompt_logprobs(Delta(0, "a", [a], [], is_prompt=True), spelling)
    assert list(alone.values()) == [["a"], [None], [None], [0]]


def test_offsets_point_into_the_text_as_it_was_typed():
    library = tokenizers.Tokenizer(tokenizers.models.BPE({"▁Hi": 0, "▁you": 1}, []))
    library.add_special_tokens(["<s>"])
    spelling = Spelling(Tokenizer(library, {}))
    assert text_offsets("Hi you<s> Hi", [2, 0, 1, 2, 0], spelling) == [0, 0, 2, 6, 9]


def test_max_tokens_0_scores_the_prompt_and_adds_nothing(complete):
    token_ids = tokenizer().encode(STORY)
    for _ in range(2):  # the second time, its blocks are in the prefix cache
        reply = complete(prompt=STORY, max_tokens=0, logprobs=1).json()
        (choice,) = reply["choices"]
        assert (choice["text"], choice["finish_reason"]) == (STORY, "length")
        assert_scores(choice["logprobs"], token_ids)
        assert reply["usage"]["completion_tokens"] == 0
        assert reply["usage"]["total_tokens"] == len(token_ids)
    assert complete(prompt="A", max_tokens=0, echo=False).json()["choices"][0]["text"] == ""


def test_each_answer_follows_its_own_prompt(complete, llm):
    prompts = [random_ids(1), tokenizer().encode("<|im_start|>" + STORY)]
    request = {"prompt": prompts, "max_tokens": 3, "logprobs": 2, "n": 2, "ignore_eos": True}
    echoed, plain = (complete(**request, echo=echo).json() for echo in (True, False))
    assert echoed["usage"]["completion_tokens"] == plain["usage"]["completion_tokens"] == 12
    for choice, answer in zip(echoed["choices"], plain["choices"], strict=True):
        prompt, columns = prompts[choice["index"] // 2], choice["logprobs"]
        assert choice["text"] == tokenizer().decode(prompt, False) + answer["text"]
        assert columns["tokens"][len(prompt) :] == answer["logprobs"]["tokens"]
    assert_scores({name: column[: len(prompt)] for name, column in columns.items()}, prompt)
    for token, start in zip(columns["tokens"], columns["text_offset"], strict=True):
        assert token.startswith("bytes:") or choice["text"].startswith(token, start)


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("logprobs", [None, 0])
def test_a_stream_joins_up_to_the_whole_response(complete, max_tokens, logprobs):
    request = {"prompt": "Once upon", "max_tokens": max_tokens, "logprobs": logprobs}
    (whole,) = complete(**request).json()["choices"]
    *events, _, _ = complete(**request, stream=True).text.split("\n\n")
    parts = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert "".join(part["text"] for part in parts) == whole["text"]
    assert [part["finish_reason"] for part in parts if part["finish_reason"]] == ["length"]
    assert (whole["logprobs"] is None) == (logprobs is None)
    for name, column in (whole["logprobs"] or {}).items():
        assert [x for part in parts if part["logprobs"] for x in part["logprobs"][name]] == column


def test_echoed_logprobs_count_towards_the_limit(complete):
    request = {"prompt": [5] * 1000, "max_tokens": 0, "logprobs": 20, "n": 64}
    assert refusal(complete(**request)).param == "logprobs"
    assert refusal(complete(prompt="A", max_tokens=0, min_tokens=1)).param == "min_tokens"


def test_a_prompts_columns_are_written_once_for_all_of_its_answers(complete, monkeypatch):
    written = []
    monkeypatch.setattr(
        responses, "prompt_logprobs", lambda *a: written.append(a) or prompt_logprobs(*a)
    )
    choices = complete(prompt=[[5, 6], [7, 8, 9]], n=3, max_tokens=1, logprobs=0).json()["choices"]
    assert [len(choice["logprobs"]["tokens"]) for choice in choices] == [3, 3, 3, 4, 4, 4]
    assert len(written) == 2
