"""The generation loop: run the model, pick a token, append it, and go round again.

A request's first call (prefill) computes its prompt, and every later one (decode) a single token,
on top of the cache.
"""

import time
from collections.abc import Iterator

import torch

from .common.process import refuse_forked_process
from .engine_config import EngineConfig
from .inputs import Inputs
from .loading.loader import find_model, load_model
from .model.kv_cache import KVCache
from .outputs import RequestOutput, output_of
from .sampling.sampler import sample
from .scheduling.request import Request
from .scheduling.stats import Stats, StepTrace
from .text.tokenizer import Tokenizer


class Engine:
    def __init__(self, config: EngineConfig) -> None:
        refuse_forked_process()
        folder = find_model(config.model)
        self.config = config
        self.tokenizer = Tokenizer.load(folder)
        self.model = load_model(folder)
        self.model_config = self.model.config
        self.max_model_len = config.length_limit(self.model_config.max_positions)
        self.new_request = Inputs(self.tokenizer, self.model_config, self.max_model_len).new_request
        self.stats = Stats()
        self.trace: list[StepTrace] = []

    def run(self, requests: list[Request]) -> Iterator[RequestOutput]:
        """Answer the requests one after another."""
        for request in requests:
            cache = KVCache(self.model_config, self.max_model_len)
            while request.finish_reason is None:
                self._step(request, cache)
            yield output_of(request, self.tokenizer)

    @torch.inference_mode()
    def _step(self, request: Request, cache: KVCache) -> None:
        """Give the request one more token. Only what is not in the cache yet is computed."""
        started = time.perf_counter()
        start, end = request.num_computed_tokens, len(request.token_ids)
        token_ids, positions = torch.tensor(request.token_ids[start:]), torch.arange(start, end)
        logits = self.model(token_ids, positions, cache)
        request.num_computed_tokens = end
        request.append(sample(logits, [request])[0])
        self._record(
            StepTrace(
                seconds=time.perf_counter() - started,
                computed={request.request_id: end - start},
                generated={request.request_id: 1},
                kv_used=end,
                kv_reserved=self.max_model_len,
            )
        )

    def _record(self, step: StepTrace) -> None:
        self.stats.add_step(step)
        if self.config.trace:
            self.trace.append(step)
