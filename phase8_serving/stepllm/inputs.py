"""The way in: a prompt is text or token ids, and is checked before it becomes a request."""

import reprlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from .common.checks import check_int
from .common.process import refuse_forked_process
from .model.model_config import ModelConfig
from .sampling_params import SamplingParams
from .scheduling.request import Request
from .text.detokenizer import Detokenizer
from .text.tokenizer import Tokenizer

Prompt = str | Sequence[int]


@dataclass
class Inputs:
    tokenizer: Tokenizer
    model_config: ModelConfig
    limits: dict[str, int]  # on prompt and answer together, by the option that sets each

    def new_request(self, request_id: str, prompt: Prompt, params: SamplingParams) -> Request:
        """Check a prompt and work out when its answer must end."""
        refuse_forked_process()
        if not isinstance(params, SamplingParams):
            raise ValueError(f"expected SamplingParams, got {params!r}")
        check_int("logprobs", params.logprobs or 0, 0, self.model_config.vocab_size)
        token_ids = self._encode(prompt)
        limit = min(self.limits.values())  # so it always fits once it has the cache to itself
        stop_token_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_token_ids |= self.model_config.eos_token_ids | self.tokenizer.eos_token_ids
        request, *forks = [
            Request(
                request_id=request_id,
                params=params,
                prompt=prompt if isinstance(prompt, str) else None,
                prompt_token_ids=token_ids,
                token_ids=list(token_ids),
                stop_token_ids=stop_token_ids,
                max_length=min(limit, len(token_ids) + (params.max_tokens or limit)),
                seed=secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64,
                detokenizer=Detokenizer(self.tokenizer, token_ids, params.stop or ()),
                index=index,
            )
            for index in range(params.n)
        ]
        request.forks = forks
        return request

    def _encode(self, prompt: Prompt) -> list[int]:
        token_ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        if not isinstance(token_ids, list | tuple | range):
            raise ValueError(f"a prompt is text or a list of token ids, got {reprlib.repr(prompt)}")
        if not token_ids:
            raise ValueError("the prompt is empty: it needs at least 1 token")
        for token_id in token_ids:
            check_int("a token id", token_id, 0, self.model_config.vocab_size - 1)
        for name, limit in self.limits.items():
            if len(token_ids) >= limit:
                problem = f"a prompt of {len(token_ids)} tokens leaves no room for an answer"
                raise ValueError(f"{problem}: {name} is {limit}")
        return [int(token_id) for token_id in token_ids]
