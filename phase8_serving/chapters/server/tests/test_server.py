"""Over HTTP, the official SDK gets the answers that `LLM` gives, and clients share batches."""

import asyncio
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from ..stepllm import LLM, TINY, SamplingParams
from ..stepllm.protocol import ApiError
from ..stepllm.server import background_server, run
from ..stepllm.server.engine_loop import EngineLoop
from .helpers import model_of
from .serving import (
    CHAT,
    JSON,
    LONG,
    PANDA,
    TEXT,
    Gate,
    answer_alone,
    blocks_in_use,
    check_against_llm,
    has_chinese_and_emoji,
    http,
    refusal,
    sdk,
    send_raw,
    text_of,
    wait_until,
)

# The SDK marks its call for /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def plain():
    """A client with no checks of its own, and a server with a short context."""
    with background_server(LLM(max_model_len=48)) as url, http(url) as client:
        yield client


def drive_by_hand(llm, after_step):
    """Run a loop with no web server, on requests a and b. `after_step` may `ask` for more."""
    loop, step, params = EngineLoop(llm.engine), llm.engine.step, SamplingParams(ignore_eos=True)

    def ask(name):
        job = jobs.enter_context(loop.open_job(1))
        loop.submit(job, [llm.engine.new_request(name, "Once", params)])

    def step_and_deliver_nothing():
        step()
        after_step(loop, ask)
        return []

    async def main():
        with jobs:
            ask("a")
            ask("b")
            loop.run()

    jobs, llm.engine.step = ExitStack(), step_and_deliver_nothing
    asyncio.run(main())


def test_the_inbox_is_emptied_before_each_step_until_the_loop_is_stopped():
    llm = LLM(attention_backend="reference", trace=True)

    def after_step(loop, ask):
        if len(llm.trace) == 2:
            ask("c")
            ask("d")
        if len(llm.trace) == 4:
            loop.stop()

    drive_by_hand(llm, after_step)
    assert ["".join(sorted(step.computed)) for step in llm.trace] == ["ab", "ab", "abcd", "abcd"]


def test_the_loop_holds_the_engines_lock_while_it_steps():
    llm, was_free = LLM(attention_backend="reference"), []

    def after_step(loop, ask):
        with ThreadPoolExecutor(1) as other:
            was_free.append(other.submit(llm.engine.lock.acquire, blocking=False).result())
        loop.stop()

    drive_by_hand(llm, after_step)
    assert was_free == [False]


def test_clients_share_steps_and_each_gets_its_own_answer():
    llm = LLM(attention_backend="reference")
    requests = [LONG | {"max_tokens": 8, "seed": seed} for seed in range(6)]
    expected = [answer_alone(llm, request) for request in requests]
    gate, before = Gate(llm), llm.stats.forward_calls
    with background_server(llm) as url, http(url) as client, ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(client.post, TEXT, json=request) for request in requests]
        wait_until(lambda: len(llm.engine.requests) == 6)
        gate.open()
        assert [text_of(reply.result()) for reply in replies] == expected
    assert llm.stats.forward_calls - before == 8


def test_a_request_is_aborted_when_its_client_hangs_up():
    llm = LLM(attention_backend="reference")
    gate = Gate(llm)
    with background_server(llm) as url:
        with send_raw(url, LONG):
            gate.allow(2)
            wait_until(lambda: llm.stats.forward_calls == 2)
            assert blocks_in_use(llm) > 0
        wait_until(lambda: not llm.engine.has_unfinished_requests())
    assert blocks_in_use(llm) == 0


def test_a_client_that_has_gone_leaves_no_request_behind():
    llm = LLM(attention_backend="reference")
    loop = EngineLoop(llm.engine)

    async def hang_up():
        with pytest.raises(ApiError), loop.open_job(1) as job:
            loop.submit(job, [llm.engine.new_request("a", "Once", SamplingParams())])
            raise ApiError(499, "the client has gone")
        loop.stop()
        loop.run()

    asyncio.run(hang_up())
    assert not llm.engine.has_unfinished_requests()


def test_a_chat_with_no_limit_runs_to_its_end_with_its_characters_whole(client, llm):
    text = check_against_llm(client, llm, "tiny", PANDA, temperature=0)
    assert has_chinese_and_emoji(text) and "\ufffd" not in text


@pytest.mark.parametrize(
    "option",
    [
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.4},
        {"repetition_penalty": 0.1},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"stop_token_ids": list(range(256, 512))},
        {"seed": 2},
    ],
    ids=lambda option: next(iter(option)),
)
def test_each_sampling_field_reaches_the_engine(client, llm, option):
    base = {"max_tokens": 40, "temperature": 3, "seed": 1, "ignore_eos": True}
    plain = llm.chat(PANDA, SamplingParams(**base), use_tqdm=False)[0].outputs[0].text
    assert check_against_llm(client, llm, "tiny", PANDA, **base | option) != plain


@pytest.mark.parametrize("prompt", ["Once", ["Once", "The fox"], [40, 41], [[40, 41], [42]]])
def test_completions_take_text_or_ids_one_or_many(client, llm, prompt):
    prompts = [prompt] if isinstance(prompt[0], int) else prompt
    results = llm.generate(prompts, SamplingParams(n=2, seed=3), use_tqdm=False)
    expected = [answer.text for result in results for answer in result.outputs]
    request = {"model": "tiny", "prompt": prompt, "n": 2, "seed": 3}
    whole = client.completions.create(**request)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert whole.usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in results)


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == ["tiny"]


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ([], "empty"),
        (["fine", ""], "empty"),
        ([10**6], "token id"),
        ([1] * 48, "max_model_len is 48"),
    ],
)
def test_a_prompt_that_the_engine_cannot_take_is_a_400(plain, prompt, words):
    error = refusal(plain.post(TEXT, json={"prompt": prompt}))
    assert error.param == "prompt" and words in error.message


@pytest.mark.parametrize(
    "field", [{"top_p": 7}, {"n": 0}, {"seed": 2**64}, {"stop": [""]}, {"stop_token_ids": [-1]}]
)
def test_a_value_that_sampling_params_refuses_is_a_400_in_its_words(plain, field):
    with pytest.raises(ValueError) as caught:
        SamplingParams(**field)
    error = refusal(plain.post(TEXT, json={"prompt": "A", "model": "not looked at"} | field))
    assert [error.param] == list(field) and str(caught.value) in error.message


@pytest.mark.parametrize("field", [{"top_k": "5"}, {"top_p": True}, {"ignore_eos": 1}])
def test_a_value_of_another_type_is_not_converted(plain, field):
    assert [refusal(plain.post(TEXT, json={"prompt": "A"} | field)).param] == list(field)


def test_an_unknown_field_is_refused_and_not_ignored(plain):
    assert "temprature" in refusal(plain.post(TEXT, json={"prompt": "A", "temprature": 0})).message


def test_a_model_brings_its_own_sampling_defaults_and_template_switches(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 9, "top_k": 5}', "utf-8")
    template = "{{ messages[0].content }}{% if enable_thinking is false %} Once{% endif %}"
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    llm = LLM(folder)
    cases = [
        ({}, {"temperature": 9, "top_k": 5}, {}),
        ({"top_k": 0}, {"temperature": 9}, {}),
        ({"top_k": 0}, {"temperature": 9}, {"enable_thinking": False}),
    ]
    expected = [
        llm.chat(PANDA, SamplingParams(seed=1, **params), False, switches)[0]
        for _, params, switches in cases
    ]
    assert len({(len(e.prompt_token_ids), e.outputs[0].text) for e in expected}) == 3
    with background_server(llm) as url, sdk(url) as api:
        for (fields, _, switches), result in zip(cases, expected, strict=True):
            fields |= {"seed": 1, "max_tokens": 16, "chat_template_kwargs": switches}
            reply = api.chat.completions.create(
                model=str(folder), messages=PANDA, extra_body=fields
            )
            assert reply.choices[0].message.content == result.outputs[0].text
            assert reply.usage.prompt_tokens == len(result.prompt_token_ids)


def test_a_call_of_generate_takes_its_turn_with_the_servers_clients():
    llm, request = LLM(attention_backend="reference"), LONG | {"max_tokens": 60, "temperature": 0}
    expected = answer_alone(llm, request)
    with background_server(llm) as url, http(url) as client, ThreadPoolExecutor(1) as pool:
        served = pool.submit(client.post, "/v1/completions", json=request)
        wait_until(lambda: llm.stats.forward_calls > 60)
        assert answer_alone(llm, request) == text_of(served.result()) == expected


def test_the_engine_is_handed_back_clean_when_the_server_stops():
    llm = LLM()
    gate = Gate(llm)
    with ExitStack() as outliving, background_server(llm) as url:
        outliving.enter_context(send_raw(url, LONG))
        gate.allow(2)
        wait_until(lambda: llm.stats.forward_calls == 2)
    gate.open()
    request = {"prompt": "Once", "temperature": 0}
    with background_server(llm) as url, http(url) as client:
        served = text_of(client.post("/v1/completions", json=request))
    assert served == answer_alone(llm, request)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OSError, match=f"cannot listen on 127.0.0.1 port {port}"):
            run.listen("127.0.0.1", port)


@pytest.mark.parametrize("path", ["/v1/models", "/openapi.json"])
def test_a_request_that_was_addressed_to_some_site_is_refused(url, path):
    ours = ["localhost", "LocalHost.:80", "app.localhost", "127.0.0.1:1", "[::1]:1", "10.0.0.7"]
    theirs = ["site.example", "localhost.site.example", "127.0.0.1.site.example:80", "xlocalhost"]
    with http(url) as web:
        for host in ours:
            assert web.get(path, headers={"Host": host}).status_code == 200
        for host in theirs:
            assert refusal(web.get(path, headers={"Host": host}), 403).code == "host_not_allowed"


def test_nulls_and_text_parts_give_the_answer_of_a_plain_request(plain):
    def choices(message, **fields):
        request = {"messages": [message], "seed": 1, "max_tokens": 4} | fields
        return plain.post(CHAT, json=request).json()["choices"]

    parts = {"role": "developer", "content": [{"type": "text", "text": "Hi"}], "refusal": None}
    expected = choices({"role": "system", "content": "Hi"})
    assert choices(parts, n=None, stop=None, tools=None) == expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"logprobs": True}, "logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(plain, change, cause):
    assert cause in refusal(plain.post(CHAT, json={"messages": PANDA} | change)).message


def test_one_request_cannot_take_all_the_memory(plain):
    body = b'{"prompt": "' + b"a" * 2**22 + b'"}'
    for content in body, iter([body]):  # the second does not say how long it is
        assert "larger" in refusal(plain.post(TEXT, content=content, headers=JSON), 413).message
    assert refusal(plain.post(TEXT, json={"prompt": ["a"] * 100, "n": 100})).param == "n"


@pytest.mark.parametrize(
    ("fault", "cause"), [(lambda x: x / 0, "NaN"), (lambda x: 1 / 0, "engine has failed")]
)
def test_a_step_that_fails_gives_an_error_and_holds_no_block(fault, cause):
    llm = LLM(attention_backend="reference")
    with background_server(llm) as url, http(url) as client:
        with model_of(llm).norm.register_forward_hook(lambda module, inputs, x: fault(x)):
            assert cause in refusal(client.post(TEXT, json=LONG), 500).message
        wait_until(lambda: blocks_in_use(llm) == 0)
        assert text_of(client.post(TEXT, json={"prompt": "Once", "temperature": 0}))
