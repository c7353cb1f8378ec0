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
    index: int  # which of the n samples


@dataclass
class RequestOutput:
    request_id: str
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int  # prompt tokens that came from the prefix cache
    prompt: str | None = None  # None if it was given as token ids

    @property
    def finished(self) -> bool:
        return all(output.finish_reason is not None for output in self.outputs)


def output_of(samples: list[Request], tokenizer: Tokenizer) -> RequestOutput:
    first, completions = samples[0], [completion_of(r, tokenizer) for r in samples]
    return RequestOutput(
        first.request_id, first.prompt_token_ids, completions, first.num_cached_tokens, first.prompt
    )


def completion_of(request: Request, tokenizer: Tokenizer) -> CompletionOutput:
    text, token_ids = tokenizer.decode(request.output_token_ids), request.output_token_ids
    logprobs = None if request.params.logprobs is None else list(request.logprobs)
    return CompletionOutput(text, token_ids, request.finish_reason, logprobs, request.index)
