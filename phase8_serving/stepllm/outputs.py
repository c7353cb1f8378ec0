"""What the engine hands back. The names are vLLM's."""

from dataclasses import dataclass

from .scheduling.request import FinishReason, Logprob, Request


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

    @property
    def error(self) -> str | None:
        """Why an answer ended with "error", if one did."""
        if any(output.finish_reason == "error" for output in self.outputs):
            return (
                "the model's logits are NaN or infinite. Either float16 has overflowed, and "
                "bfloat16 or float32 as the dtype will help, or the weights are damaged"
            )
        return None


def output_of(samples: list[Request]) -> RequestOutput:
    first = samples[0]
    completions = list(map(delta_of if first.deltas else completion_of, samples))
    return RequestOutput(
        first.request_id, first.prompt_token_ids, completions, first.num_cached_tokens, first.prompt
    )


def completion_of(request: Request) -> CompletionOutput:
    text, token_ids = request.detokenizer.text, request.output_token_ids
    logprobs = None if request.params.logprobs is None else list(request.logprobs)
    return CompletionOutput(text, token_ids, request.finish_reason, logprobs, request.index)


def delta_of(request: Request) -> CompletionOutput:
    """Take what the answer has gained since the last call. This is no slower for a long one."""
    text, request.detokenizer.text = request.detokenizer.text, ""
    token_ids = request.token_ids[len(request.prompt_token_ids) + request.num_sent :]
    request.num_sent += len(token_ids)
    return CompletionOutput(text, token_ids, request.finish_reason, None, request.index)
