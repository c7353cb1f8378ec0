"""An answer that comes piece by piece is the whole answer, with every part of it once."""

import itertools
import json
from contextlib import suppress

import pytest
from openai.types.chat import ChatCompletionChunk

from ..stepllm import LLM, SamplingParams
from ..stepllm.outputs import CompletionOutput, delta_of
from ..stepllm.protocol.sse import Delta, chat_chunk
from ..stepllm.server import background_server
from ..stepllm.server.job import Job
from .helpers import PROMPTS, append, exactly, make_llm, make_request, tokenizer
from .serving import (
    GREEDY,
    PANDA,
    check_against_llm,
    sdk,
)

# The SDK marks its call for /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HEAD = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "tiny"}


def parse(event):
    assert event.startswith("data: ") and event.endswith("\n\n")
    return ChatCompletionChunk.model_validate(json.loads(event.removeprefix("data: ")))


def test_deltas_hold_each_character_and_token_once():
    request = make_request("Once", max_tokens=4, stop="a fox")
    deltas = []
    for word in "a", " cat", "a", " dog":
        append(request, *tokenizer().encode(word))
        deltas.append(delta_of(request))
    assert [delta.text for delta in deltas] == ["", "a cat", "", "a dog"]
    assert [delta.token_ids for delta in deltas] == [[i] for i in request.output_token_ids]
    assert [delta.finish_reason for delta in deltas] == [None, None, None, "length"]


def test_a_step_that_is_undone_loses_and_repeats_no_delta():
    llm = make_llm()
    (whole,) = llm.generate(PROMPTS[0], exactly(6, n=2), use_tqdm=False)
    request = llm.engine.new_request("a", PROMPTS[0], exactly(6, n=2))
    request.deltas = True
    llm.engine.enqueue(request)
    update, calls, outputs = llm.engine._update, itertools.count(), []

    def interrupted(*arguments):
        made = update(*arguments)
        if next(calls) % 2 == 0:
            raise KeyboardInterrupt
        return made

    llm.engine._update = interrupted
    while llm.engine.has_unfinished_requests():
        with suppress(KeyboardInterrupt):
            outputs += llm.engine.step()
    for index, answer in enumerate(whole.outputs):
        deltas = [output.outputs[index] for output in outputs]
        assert "".join(delta.text for delta in deltas) == answer.text
        assert [i for delta in deltas for i in delta.token_ids] == answer.token_ids


def test_only_the_first_delta_of_each_answer_is_marked_so():
    job = Job(num_answers=2, stream=True)
    for index in 1, 1, 0:
        job.post(index, CompletionOutput("", [5], None, None, 0))
    assert [(delta.index, delta.first) for delta in job.mailbox] == [
        (1, True),
        (1, False),
        (0, True),
    ]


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


def test_no_text_can_break_out_of_its_event():
    text = '熊猫🐼"\r\n\ndata: [DONE]\n\n\u2028\x85'
    event = chat_chunk(HEAD, Delta(0, text, [7]))
    assert len(event.strip().splitlines()) == 1
    assert parse(event).choices[0].delta.content == text


def test_stop_strings_cut_the_stream_and_the_whole_answer_alike(client, llm):
    text = check_against_llm(client, llm, "tiny", PANDA, temperature=0)
    for stop in text[22:35], max(text), ["never said", text[41:47]]:
        cut = text.index(stop if isinstance(stop, str) else stop[1])
        assert check_against_llm(client, llm, "tiny", PANDA, temperature=0, stop=stop) == text[:cut]


def test_the_sdks_stream_helper_rebuilds_n_answers_that_can_be_sent_back(client, llm):
    options = {"n": 3, "seed": 5, "temperature": 1}
    (expected,) = llm.chat(PANDA, SamplingParams(max_tokens=None, **options), use_tqdm=False)
    with client.chat.completions.stream(model="tiny", messages=PANDA, **options) as stream:
        messages = [choice.message for choice in stream.get_final_completion().choices]
    assert [(m.role, m.content) for m in messages] == [
        ("assistant", answer.text) for answer in expected.outputs
    ]
    history = [*PANDA, messages[0].model_dump(), *PANDA]
    reply = client.chat.completions.create(messages=history, max_tokens=1, **GREEDY)
    assert reply.usage.prompt_tokens == len(llm.encode_chat(history))


@pytest.mark.parametrize("prompt", ["Once", ["Once", "The fox"], [40, 41], [[40, 41], [42]]])
def test_the_index_of_a_chunk_says_which_answer_it_belongs_to(client, prompt):
    request = {"model": "tiny", "prompt": prompt, "n": 2, "seed": 3}
    expected = [choice.text for choice in client.completions.create(**request).choices]
    # The SDK's type leaves no room for a chunk's null finish_reason, which OpenAI sends too.
    lenient = client.copy(_extra_kwargs={"_strict_response_validation": False})
    texts = [""] * len(expected)
    for chunk in lenient.completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


def test_the_sdk_gets_the_usage_in_a_last_chunk_only_if_it_asks():
    request = {
        "model": "tiny",
        "messages": PANDA,
        "max_tokens": 3,
        "temperature": 0,
        "stream": True,
    }
    with background_server(LLM(attention_backend="reference")) as url, sdk(url) as client:
        create = client.chat.completions.create
        *chunks, last = create(**request, stream_options={"include_usage": True})
        assert last.choices == [] and last.usage.completion_tokens == len(chunks) == 3
        assert [chunk.usage for chunk in create(**request)] == [None] * 3
