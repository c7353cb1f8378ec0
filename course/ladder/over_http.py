"""The last rung: the same prompts, sent to a real server."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx2

from phase8_serving.stepllm.server import background_server

from .rungs import Answer


@contextmanager
def through_a_server(llm: Any) -> Iterator[Answer]:
    """The API returns text, so the token ids are noted as they leave the engine."""
    step, finished = llm.engine.step, {}

    def noting_step() -> Any:
        outputs = step()
        finished.update({tuple(o.prompt_token_ids): o.outputs[0] for o in outputs if o.finished})
        return outputs

    def answer(prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        body = {"prompt": prompts, "max_tokens": max_tokens, "temperature": 0}
        reply = client.post("/v1/completions", json=body | {"repetition_penalty": 1})
        if reply.is_error:
            raise ValueError(f"the server refused the workload: {reply.text}")
        outputs = [finished[tuple(prompt)] for prompt in prompts]
        if [choice["text"] for choice in reply.json()["choices"]] != [o.text for o in outputs]:
            raise ValueError("the server's text is not the engine's")
        return [output.token_ids for output in outputs]

    llm.engine.step = noting_step
    with (
        background_server(llm) as url,
        httpx2.Client(base_url=url, timeout=None, trust_env=False) as client,
    ):
        yield answer
