"""What the engine hands back. The names are vLLM's."""

from dataclasses import dataclass

from .scheduling.request import FinishReason, Logprob, Request
from .text.tokenizer import Tokenizer


@dataclass
class CompletionOutput:
    text: str
    token_ids: list[int]  # includes a final end-of-sequence token, which `text` leaves out
    finish_reason: FinishReason | None  # None while it is still running
    logprobs: list[dict[int, Logprob]] | None  # for each token: token id -> Logprob


@dataclass
class RequestOutput:
    request_id: str
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt: str | None = None  # None if it was given as token ids

    @property
    def finished(self) -> bool:
        return all(output.finish_reason is not None for output in self.outputs)


def output_of(request: Request, tokenizer: Tokenizer) -> RequestOutput:
    text, token_ids = tokenizer.decode(request.output_token_ids), request.output_token_ids
    logprobs = None if request.params.logprobs is None else list(request.logprobs)
    completion = CompletionOutput(text, token_ids, request.finish_reason, logprobs)
    return RequestOutput(request.request_id, request.prompt_token_ids, [completion], request.prompt)
