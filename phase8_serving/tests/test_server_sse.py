"""The events of a chat stream, with no server and no model."""

import json

from openai.types.chat import ChatCompletionChunk

from ..stepllm.server.job import Delta
from ..stepllm.server.sse import chat_chunk

HEAD = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "tiny"}


def parse(event):
    assert event.startswith("data: ") and event.endswith("\n\n")
    return ChatCompletionChunk.model_validate(json.loads(event.removeprefix("data: ")))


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
