"""`chat_chunk`."""

import json

from ...stepllm.protocol.sse import Delta, chat_chunk, event
from ..helpers import SEED


def payload(text):
    return json.loads(text.removeprefix("data: "))


def test_the_text_is_an_event_with_every_field_of_the_head_and_one_more():
    head = {"id": "a", "created": SEED, "usage": None, "anything": {"else": [0]}}
    text = chat_chunk(head, Delta(0, "é", [7]))
    chunk = payload(text)
    assert text == event(chunk)
    assert len(chunk.pop("choices")) == 1 and chunk == head


def test_an_answer_of_one_token_has_its_role_and_its_finish_reason_in_one_chunk():
    delta = Delta(3 + SEED, "", [0], finish_reason="length", first=True)
    (choice,) = payload(chat_chunk({}, delta))["choices"]
    assert choice.pop("delta") == {"role": "assistant", "content": ""}
    assert choice == {"index": 3 + SEED, "finish_reason": "length"}


def test_a_chunk_keeps_its_spaces_and_has_nothing_of_the_chunk_before():
    head = {"id": "a"}
    chat_chunk(head, Delta(1, "Hi", [7], finish_reason="stop", first=True))
    (choice,) = payload(chat_chunk(head, Delta(0, " a\n ", [7, 8, 9])))["choices"]
    message = choice.pop("delta")
    assert (message["content"], message.get("role")) == (" a\n ", None)
    assert choice == {"index": 0, "finish_reason": None}
