"""The tensor side of the engine: it turns a plan into one forward call, and logits into tokens."""

from pathlib import Path

import torch

from .batch import build_batch
from .engine_config import EngineConfig
from .kv_cache import KVCache
from .loader import load_model
from .plan import Plan
from .request import Request, Sample
from .sampler import sample


class Runner:
    def __init__(self, config: EngineConfig, folder: Path) -> None:
        self.model = load_model(folder)
        longest = config.length_limit(self.model.config.max_positions)
        self.max_kv_tokens = config.max_kv_tokens or config.max_num_seqs * longest
        self.cache = KVCache()

    @torch.inference_mode()
    def run(self, plan: Plan) -> list[tuple[Request, Sample]]:
        """Compute the plan's chunks, and return the next token of each request that caught up."""
        for request in plan.preempted:
            self.cache.drop(request.request_id)
        logits = self.model(build_batch(plan.chunks), self.cache)
        requests = [chunk.request for chunk in plan.chunks if chunk.samples]
        return list(zip(requests, sample(logits, requests), strict=True))
