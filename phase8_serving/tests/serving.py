"""What the server's tests share: a real server process, and an engine that can be held still."""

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
from prometheus_client.parser import text_string_to_metric_families

PANDA = [{"role": "user", "content": "Tell me a story about a panda"}]
PATIENCE = 120  # seconds; only a failing test waits this long


def skip_unless_required(name, reason):
    if name in os.environ.get("STEPLLM_REQUIRE", ""):
        pytest.fail(reason)
    pytest.skip(reason)


@contextmanager
def server_process(*arguments):
    """Run `stepllm serve` on a free port. Yield its URL and the process."""
    phase = __package__.rpartition(".")[0]
    root = Path(__file__).parents[__package__.count(".") + 1]
    command = [sys.executable, "-m", f"{phase}.stepllm".lstrip("."), "serve", *arguments]
    with subprocess.Popen(
        [*command, "--port", "0"], cwd=root, stdout=subprocess.PIPE, encoding="utf-8"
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


def metrics(client):
    """Each sample by its name, less the prefix, and with its label values after a colon."""
    return {
        ":".join([sample.name.removeprefix("stepllm_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
    }


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def streamed_text(chunks):
    return "".join(choice.delta.content for chunk in chunks for choice in chunk.choices)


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
