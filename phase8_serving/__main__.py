"""Serve a model, ask it something, then load it: python -m phase8_serving [--model M] [PROMPT]"""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2

from .stepllm import LLM
from .stepllm.cli.terminal import show
from .stepllm.server import background_server

REQUESTS, TOKENS = 8, 32


def stream_answer(http: httpx2.Client, prompt: str, chat: bool) -> None:
    """All that a client needs: one POST, and a line of JSON for each piece of the answer."""
    path = "/v1/chat/completions" if chat else "/v1/completions"
    asked = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
    body = {"stream": True, "temperature": 0, "max_tokens": 200, **asked}
    print(f"1. POST {http.base_url.join(path)} streams its answer to {prompt!r}:\n")
    with http.stream("POST", path, json=body) as response:
        if response.is_error:
            raise ValueError(json.loads(response.read())["error"]["message"])
        for event in httpx2.EventSource(response):
            if event.data != "[DONE]":
                chunk = json.loads(event.data)
                if "error" in chunk:
                    raise ValueError(chunk["error"]["message"])
                choice = chunk["choices"][0]
                show((choice["delta"].get("content") if chat else choice["text"]) or "")


def compare_loads(llm: LLM, http: httpx2.Client) -> None:
    def ask(first_token: int) -> None:
        body = {"prompt": [first_token], "temperature": 0, "max_tokens": TOKENS, "ignore_eos": True}
        response = http.post("/v1/completions", json=body)
        if response.is_error:
            raise ValueError(response.json()["error"]["message"])

    print(
        f"\n\n2. {REQUESTS} answers of {TOKENS} tokens over HTTP, in turn and then all at once:\n"
    )
    print("   clients  forward calls  tokens/s")
    speeds = []
    for clients in 1, REQUESTS:
        before, start = llm.stats.forward_calls, time.perf_counter()
        with ThreadPoolExecutor(clients) as callers:
            list(callers.map(ask, range(REQUESTS)))
        speeds.append(REQUESTS * TOKENS / (time.perf_counter() - start))
        print(f"   {clients:7}  {llm.stats.forward_calls - before:13}  {speeds[-1]:8.0f}")
    print(f"\n   Sharing forward calls gave {speeds[1] / speeds[0]:.1f}x the throughput.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Stream an answer from a server, then load it.")
    parser.add_argument("prompt", nargs="?", default="Tell me a story about a fox")
    parser.add_argument("--model", default="tiny", help="a folder, or a name on Hugging Face")
    args = parser.parse_args()
    try:
        with (
            LLM(args.model) as llm,
            background_server(llm) as url,
            httpx2.Client(base_url=url, timeout=None, trust_env=False) as http,
        ):
            stream_answer(http, args.prompt, chat=llm.engine.chat_template.source is not None)
            compare_loads(llm, http)
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # for a pipe on Windows
    main()
