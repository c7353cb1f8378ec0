"""What the server's tests share: clients, and an engine that can be held still."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import openai
import pytest
from openai.types import ErrorObject

from ..stepllm import SamplingParams

PANDA = [{"role": "user", "content": "Tell me a story about a panda"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"messages": PANDA, "max_tokens": 2}, TEXT: {"prompt": "Once", "max_tokens": 2}}
JSON = {"content-type": "application/json"}
LONG = {"prompt": "Once", "max_tokens": 500, "ignore_eos": True}
GREEDY = {"model": "tiny", "temperature": 0}
ENGINE = __package__.removesuffix("tests") + "stepllm"  # as another process imports it
PATIENCE = 120  # seconds; only a failing test waits this long


def skip_unless_required(name, reason):
    if name in os.environ.get("STEPLLM_REQUIRE", ""):
        pytest.fail(reason)
    pytest.skip(reason)


@contextmanager
def server_process(*arguments):
    """Run Python with arguments that make it serve. Yield the URL and the process."""
    root = Path(__file__).parents[__package__.count(".") + 1]
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=root, stdout=subprocess.PIPE, encoding="utf-8"
    ) as process:
        try:
            found = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())
            assert found, "the server did not start"
            yield found[0], process
        finally:
            process.kill()


def sdk(url, api_key="unused"):
    """The official client, made to refuse any response that does not fit its own types."""
    return openai.OpenAI(
        base_url=f"{url}/v1",
        api_key=api_key,
        max_retries=0,
        timeout=PATIENCE,
        http_client=httpx2.Client(trust_env=False),
        _strict_response_validation=True,
    )


def http(url):
    unlimited = httpx2.Limits(max_connections=None)
    return httpx2.Client(base_url=url, timeout=PATIENCE, limits=unlimited, trust_env=False)


def send_raw(url, body, receive_buffer=None):
    """Post a completion request on a bare socket, which reads nothing and can hang up at will."""
    connection, data = socket.socket(), json.dumps(body).encode()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.settimeout(PATIENCE)
    connection.connect(("127.0.0.1", httpx2.URL(url).port))
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def streamed_text(chunks):
    return "".join(choice.delta.content for chunk in chunks for choice in chunk.choices)


def refusal(response, status=400):
    assert response.status_code == status, response.text
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    return ErrorObject.model_validate(response.json()["error"])


def answer_alone(llm, request):
    params = SamplingParams(**{k: v for k, v in request.items() if k not in ("prompt", "stream")})
    return llm.generate(request["prompt"], params, use_tqdm=False)[0].outputs[0].text


def text_of(response):
    if response.headers["content-type"] == "application/json":
        return response.json()["choices"][0]["text"]
    *events, done, _ = (event.removeprefix("data: ") for event in response.text.split("\n\n"))
    assert done == "[DONE]"
    return "".join(json.loads(event)["choices"][0]["text"] for event in events)


def has_chinese_and_emoji(text):
    return any("\u4e00" <= c <= "\u9fff" for c in text) and max(text) >= "\U0001f000"


def blocks_in_use(llm):
    return len(llm.engine.scheduler.kv.pool.ref_counts)


def check_against_llm(client, llm, model, messages, max_tokens=None, **options):
    """The server's answer is the one that `llm` gives in this process. Return its text."""
    params = SamplingParams(max_tokens=max_tokens, **options)
    (expected,) = llm.chat(messages, params, use_tqdm=False)
    (answer,) = expected.outputs
    request = {"model": model, "messages": messages, "max_completion_tokens": max_tokens}
    whole = client.chat.completions.create(**request, extra_body=options)
    assert whole.choices[0].message.content == answer.text
    assert whole.choices[0].finish_reason == answer.finish_reason
    check_usage(whole.usage, expected)

    *chunks, last = client.chat.completions.create(
        **request, extra_body=options, stream=True, stream_options={"include_usage": True}
    )
    assert streamed_text(chunks) == answer.text
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(answer.token_ids) - 1) + [answer.finish_reason]
    assert last.choices == [] and all(chunk.usage is None for chunk in chunks)
    check_usage(last.usage, expected)
    return answer.text


def check_usage(usage, expected):
    assert usage.prompt_tokens == len(expected.prompt_token_ids)
    assert usage.completion_tokens == len(expected.outputs[0].token_ids)
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


class Gate:
    """Holds the engine still, so that a test does not have to race it. Orders are still obeyed."""

    def __init__(self, llm):
        self.step, llm.engine.step = llm.engine.step, self
        self.permits = threading.Semaphore(0)
        self.is_open = False

    def __call__(self):
        return self.step() if self.is_open or self.permits.acquire(timeout=0.005) else []

    def allow(self, steps):
        self.permits.release(steps)

    def open(self):
        self.is_open = True
