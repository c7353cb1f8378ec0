"""The generation loop: run the model, pick a token, append it, and go round again.

Requests run in static batches. The first call (prefill) computes the prompts, and every later one
(decode) a single token per request, on top of the cache. Nobody joins or leaves a batch, so a
request that finishes early keeps its row until the slowest is done.
"""

import time
from collections.abc import Iterator

import torch

from .common.process import refuse_forked_process
from .engine_config import EngineConfig
from .inputs import Inputs
from .loading.loader import find_model, load_model
from .model.batch import build_batch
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
        """Answer the requests in batches of `max_num_seqs`, each batch to its end."""
        size = self.config.max_num_seqs
        for first in range(0, len(requests), size):
            group = requests[first : first + size]
            cache = KVCache(self.model_config, len(group), self.max_model_len)
            while any(request.finish_reason is None for request in group):
                self._step(group, cache)
            yield from (output_of(request, self.tokenizer) for request in group)

    @torch.inference_mode()
    def _step(self, group: list[Request], cache: KVCache) -> None:
        """Give every unfinished request one more token, in one forward call."""
        started = time.perf_counter()
        batch = build_batch(group)
        samples = sample(self.model(batch, cache), group)
        generated = {}
        for request, next_token in zip(group, samples, strict=True):
            # A finished request stands still: its row computes its last token again, for nothing.
            if request.finish_reason is None:
                request.num_computed_tokens = len(request.token_ids)
                request.append(next_token)
                generated[request.request_id] = 1
        self._record(
            StepTrace(
                seconds=time.perf_counter() - started,
                computed={request.request_id: batch.token_ids.shape[1] for request in group},
                generated=generated,
                kv_used=sum(request.num_computed_tokens for request in group),
                kv_reserved=len(group) * self.max_model_len,
            )
        )

    def _record(self, step: StepTrace) -> None:
        self.stats.add_step(step)
        if self.config.trace:
            self.trace.append(step)
