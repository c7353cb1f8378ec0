"""Showing an answer while it is being written."""

import re
import sys
from contextlib import closing

from ..llm import LLM
from ..outputs import CompletionOutput
from ..scheduling.request import Request


def show(text: str) -> None:
    """Print a model's text. A terminal would obey control characters, so there they are escaped."""
    if sys.stdout.isatty():
        text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda c: ascii(c[0])[1:-1], text)
    print(text, end="", flush=True)


def note(text: str) -> None:
    """Say something that is no part of the answer, and so must stay out of a pipe."""
    print(text, file=sys.stderr, flush=True)


def stream(llm: LLM, request: Request) -> CompletionOutput:
    """Run one request, and show its text as it grows."""
    shown = 0
    with closing(llm.engine.run([request])) as progress:
        for result in progress:
            answer = result.outputs[0]
            show(answer.text[shown:])
            shown = len(answer.text)
    show("\n")
    if result.error:
        raise ValueError(result.error)
    if answer.finish_reason == "length":
        limit = "--max-tokens" if len(answer.token_ids) == request.params.max_tokens else "context"
        note(f"[cut off after {len(answer.token_ids)} tokens: the {limit} limit]")
    return answer
