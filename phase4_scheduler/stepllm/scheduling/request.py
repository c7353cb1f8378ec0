"""One sequence on its way through the engine: the prompt, and what has been added to it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ..sampling_params import SamplingParams

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Logprob:
    """What the model thought of a token, before any penalty, temperature or filter."""

    logprob: float
    rank: int  # 1 for the likeliest token


@dataclass
class Sample:
    token_id: int
    logprobs: dict[int, Logprob] | None = None  # by token id, if the request asked for them


@dataclass(eq=False)
class Request:
    request_id: str
    params: SamplingParams
    prompt_token_ids: list[int]
    token_ids: list[int]  # the prompt, then the output
    stop_token_ids: frozenset[int]
    max_length: int  # of prompt and output together
    seed: int
    num_computed_tokens: int = 0  # how many of token_ids have their keys and values in the cache
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    history: Any = None  # the sampler's copy of token_ids, as a NumPy array
    streamed: bool = True  # whether anyone reads the answer before it is finished
    prompt: str | None = None  # its text, if it was given as text

    @property
    def output_token_ids(self) -> list[int]:
        return self.token_ids[len(self.prompt_token_ids) :]

    def append(self, sample: Sample) -> None:
        """Add a token, and set `finish_reason` if it is the last. A stop token beats the limit."""
        self.token_ids.append(sample.token_id)
        if sample.logprobs is not None:
            self.logprobs.append(sample.logprobs)
        if sample.token_id in self.stop_token_ids:
            self.finish_reason = "stop"
        elif len(self.token_ids) >= self.max_length:
            self.finish_reason = "length"

    def rewind(self, num_tokens: int) -> None:
        """Take the answer back to when it was unfinished, and the request had that many tokens."""
        del self.token_ids[num_tokens:], self.logprobs[num_tokens - len(self.prompt_token_ids) :]
        self.finish_reason = None
