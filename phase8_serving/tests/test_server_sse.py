"""The events of a chat stream, with no server and no model."""

import json

from openai.types.chat import ChatCompletionChunk

from ..stepllm.outputs import CompletionOutput
from ..stepllm.server.job import Cursor, Delta
from ..stepllm.server.sse import chat_chunk

HEAD = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "tiny"}


def parse(event):
    assert event.startswith("data: ") and event.endswith("\n\n")
    return ChatCompletionChunk.model_validate(json.loads(event.removeprefix("data: ")))


def so_far(text, token_ids, logprobs=None, finish_reason=None):
    return CompletionOutput(
        index=0, text=text, token_ids=token_ids, logprobs=logprobs, finish_reason=finish_reason
    )


def test_a_cursor_passes_on_each_character_token_and_logprob_once():
    cursor, (a, b, c, d) = Cursor(3, 0.0), ({token_id: None} for token_id in (5, 6, 7, 8))
    assert cursor.advance(so_far("", [5], [a]), 1.0) == Delta(3, "", [5], [a], first=True)
    assert cursor.advance(so_far("熊", [5, 6], [a, b]), 2.0) == Delta(3, "熊", [6], [b])
    whole = so_far("熊 ran.", [5, 6, 7, 8], [a, b, c, d], "length")
    assert cursor.advance(whole, 3.0) == Delta(3, " ran.", [7, 8], [c, d], "length")


def test_a_cursor_notes_how_far_it_is_and_invents_no_logprobs():
    cursor = Cursor(0, 0.0)
    assert cursor.advance(so_far("A fox", [5, 6]), 1.5).logprobs is None
    assert (cursor.num_chars, cursor.num_tokens, cursor.time) == (5, 2, 1.5)


def test_a_chunk_has_the_head_and_one_choice_with_the_new_text():
    head = dict(HEAD)
    chunk = parse(chat_chunk(head, Delta(2, " fox", [7])))
    (choice,) = chunk.choices
    assert (chunk.id, chunk.model, head) == ("chatcmpl-1", "tiny", HEAD)
    assert (choice.index, choice.delta.content, choice.finish_reason) == (2, " fox", None)


def test_only_the_first_chunk_of_an_answer_has_the_role():
    first, later = (parse(chat_chunk(HEAD, Delta(0, "a", [7], first=f))) for f in (True, False))
    assert (first.choices[0].delta.role, later.choices[0].delta.role) == ("assistant", None)


def test_the_last_chunk_has_the_finish_reason_even_with_no_text():
    (choice,) = parse(chat_chunk(HEAD, Delta(0, "", [7], finish_reason="stop"))).choices
    assert (choice.delta.content, choice.finish_reason) == ("", "stop")


def test_a_chunk_carries_its_logprobs():
    entry = {"token": "a", "logprob": -0.5, "bytes": [97], "top_logprobs": []}
    (choice,) = parse(chat_chunk(HEAD, Delta(0, "a", [7]), {"content": [entry]})).choices
    assert choice.logprobs.content[0].logprob == -0.5


def test_no_text_can_break_out_of_its_event():
    text = '熊猫🐼"\r\n\ndata: [DONE]\n\n\u2028\x85'
    event = chat_chunk(HEAD, Delta(0, text, [7]))
    assert len(event.strip().splitlines()) == 1
    assert parse(event).choices[0].delta.content == text
