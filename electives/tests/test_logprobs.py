"""Logprobs over HTTP are the engine's, and every token is spelled out, even half a character."""

import json

import openai
import pytest
import tokenizers

from ..stepllm import TINY, Logprob, SamplingParams, Tokenizer
from ..stepllm.outputs import delta_of
from ..stepllm.protocol.logprobs import Offset, completion_logprobs
from ..stepllm.protocol.sse import Delta, chat_chunk
from ..stepllm.scheduling.request import Sample
from ..stepllm.text.spelling import Spelling
from .helpers import make_request
from .models import piece_tokenizer
from .serving import (
    CHAT,
    GREEDY,
    PANDA,
    TEXT,
    VALID,
    http,
    refusal,
)

# The SDK marks its call for /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def test_a_byte_level_vocabulary_spells_the_bytes_of_its_text():
    tokenizer = Tokenizer.load(TINY)
    spelling, text = Spelling(tokenizer), "A fox\n\tran: ÿ 龘 🙈"
    spelled = [spelling[token_id] for token_id in tokenizer.encode(text)]
    assert b"".join(data for _, data in spelled) == text.encode()
    assert spelled[0] == ("A", b"A") and ("bytes:\\xbe", b"\xbe") in spelled


def test_a_special_token_adds_no_bytes_and_an_unknown_one_is_labelled_by_its_id():
    library = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    library.add_special_tokens(["<end>"])
    library.add_tokens(["<think>"])
    spelling = Spelling(Tokenizer(library, {}))
    assert [spelling[token_id] for token_id in (1, 2, 3)] == [
        ("<end>", b""),
        ("<think>", b"<think>"),
        ("token_id:3", b""),
    ]


def test_offsets_count_a_whole_character_once_and_a_broken_one_too():
    offset, pieces = Offset(), [b"\xe7", b"\x8b\x90", b"a", b"\xf0\x9f", b"b", b"c"]
    assert [offset.before(data) for data in pieces] == [0, 0, 1, 2, 3, 4]


def test_sentencepiece_tokens_are_spelled_out_too():
    vocab = {"\u2581fox": 0, "<0xE7>": 1, "é": 2}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    spelling = Spelling(Tokenizer(library, {}))
    assert [spelling[token_id][1] for token_id in range(4)] == [b" fox", b"\xe7", "é".encode(), b""]


def test_of_two_tokens_with_one_spelling_the_likelier_stands():
    pieces = piece_tokenizer()
    letter, byte = pieces.token_to_id("a"), pieces.token_to_id("<0x61>")
    delta = Delta(0, "a", [letter], [{letter: Logprob(-1.0, 1), byte: Logprob(-2.0, 2)}])
    logprobs = completion_logprobs(delta, Spelling(Tokenizer(pieces, {})), Offset())
    assert logprobs["top_logprobs"] == [{"a": -1.0}]


def test_deltas_hold_each_logprob_once_and_invent_none():
    request, rows = make_request([1], logprobs=0), [{token_id: None} for token_id in range(5, 9)]
    for start, end in (0, 1), (1, 2), (2, 4):
        for row in rows[start:end]:
            request.append(Sample(*row, row))
        assert delta_of(request).logprobs == rows[start:end]
    assert delta_of(make_request([1], [5])).logprobs is None


def test_a_chunk_carries_its_logprobs():
    logprobs = {"content": [{"token": "a", "logprob": -0.5, "bytes": [97], "top_logprobs": []}]}
    event = chat_chunk({}, Delta(0, "a", [7]), logprobs)
    assert json.loads(event.removeprefix("data: "))["choices"][0]["logprobs"] == logprobs


def test_chat_logprobs_are_the_engines_and_their_bytes_spell_the_answer(client, llm):
    params = SamplingParams(temperature=0, logprobs=3, max_tokens=None)
    (answer,) = llm.chat(PANDA, params, use_tqdm=False)[0].outputs
    request = {"messages": PANDA, "logprobs": True, "top_logprobs": 3, **GREEDY}
    whole = client.chat.completions.create(**request).choices[0].logprobs.content
    chunks = client.chat.completions.create(**request, stream=True)
    streamed = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    for entries in whole, streamed:
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == answer.text
        assert any(entry.token.startswith("bytes:\\x") for entry in entries)
        for entry, expected in zip(entries, answer.logprobs, strict=True):
            best = sorted((candidate.logprob for candidate in expected.values()), reverse=True)
            assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best, abs=1e-3)
            assert entry.logprob == entry.top_logprobs[0].logprob


def test_the_sdks_stream_helper_ends_with_one_entry_for_each_token_of_each_answer(client):
    request = {"messages": PANDA, "logprobs": True, "n": 3, "max_tokens": 4, **GREEDY}
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    choices = state.current_completion_snapshot.choices
    assert [len(choice.logprobs.content) for choice in choices] == [4, 4, 4]


def test_completion_logprobs_say_where_each_token_is_in_the_text(client, llm):
    (choice,) = client.completions.create(
        prompt=llm.encode_chat(PANDA), max_tokens=500, logprobs=2, **GREEDY
    ).choices
    table = choice.logprobs
    rows = zip(
        table.tokens, table.text_offset, table.token_logprobs, table.top_logprobs, strict=True
    )
    for token, offset, logprob, top in list(rows)[:-1]:  # the last is EOS, which has no text
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)
        assert len(top) == 2 and top[token] == logprob


def test_content_parts_and_the_developer_role_mean_what_strings_and_system_mean(client):
    def first_token(role, content):
        messages = [{"role": role, "content": "Be kind."}, {"role": "user", "content": content}]
        reply = client.chat.completions.create(
            messages=messages, max_tokens=1, logprobs=True, **GREEDY
        )
        return reply.usage.prompt_tokens, reply.choices[0].logprobs.content[0].logprob

    parts = [{"type": "text", "text": "A fox"}]
    assert first_token("developer", parts) == pytest.approx(
        first_token("system", "A fox"), abs=1e-4
    )


@pytest.mark.parametrize(
    ("path", "param", "value", "words"),
    [(CHAT, "top_logprobs", 2, "needs logprobs"), (TEXT, "logprobs", 21, "20")],
)
def test_alternatives_that_cannot_be_given_are_refused(url, path, param, value, words):
    with http(url) as plain:
        error = refusal(plain.post(path, json=VALID[path] | {param: value}))
    assert error.param == param and words in error.message
