"""The same prompts, sent to a real server."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import Any

from phase8_serving.stepllm.server.run import WebServer

Answer = Callable[[list[list[int]], int], list[list[int]]]  # prompts, max_tokens -> token ids


def complete(url: str, body: dict[str, Any]) -> list[str]:
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        reply = connection.getresponse()
        if reply.status != 200:
            raise ValueError(f"the server refused the workload: {reply.read().decode()}")
        return [choice["text"] for choice in json.load(reply)["choices"]]


@contextmanager
def through_a_server(llm: Any) -> Iterator[Answer]:
    """The API returns text, so the token ids are noted as they leave the engine."""
    step = llm.engine.step
    deltas: dict[str, list[Any]] = defaultdict(list)
    finished = {}

    def noting_step() -> Any:
        outputs = step()
        for output in outputs:
            deltas[output.request_id] += output.outputs
            if output.finished:
                finished[tuple(output.prompt_token_ids)] = deltas.pop(output.request_id)
        return outputs

    def answer(prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        body = {"prompt": prompts, "max_tokens": max_tokens, "temperature": 0}
        call = caller.submit(complete, web.url, body | {"repetition_penalty": 1})
        call.add_done_callback(lambda _: web.engine_loop.stop())
        # As in `stepllm serve`, the engine keeps the main thread. On another it would get a second
        # team of OpenMP workers, which competes with the first.
        web.engine_loop.run()
        texts = call.result()
        answers = [finished[tuple(prompt)] for prompt in prompts]
        if texts != ["".join(delta.text for delta in answer) for answer in answers]:
            raise ValueError("the server's text is not the engine's")
        return [[i for delta in answer for i in delta.token_ids] for answer in answers]

    llm.engine.step = noting_step
    with ThreadPoolExecutor(1) as caller, WebServer(llm, "127.0.0.1", 0).running() as web:
        yield answer
