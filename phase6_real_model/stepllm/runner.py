"""The tensor side of the engine: it turns a plan into one forward call, and logits into tokens."""

from pathlib import Path

import torch

from .common.device import pick_device, pick_dtype
from .engine_config import EngineConfig
from .execution.memory import count_blocks
from .loading.loader import load_model
from .model.batch import build_batch
from .model.kv_cache import KVCache
from .model.model_config import read_config
from .sampling.sampler import sample, with_forks
from .scheduling.plan import Plan
from .scheduling.request import Request, Sample


class Runner:
    def __init__(self, config: EngineConfig, folder: Path) -> None:
        self.device = pick_device(config.device)
        dtype = pick_dtype(config.dtype, self.device, read_config(folder).dtype)
        self.model = load_model(folder, self.device, dtype, config.load_format == "dummy")
        self.block_size = config.block_size
        num_blocks = count_blocks(config, self.model, self.device, dtype)
        self.max_kv_tokens = num_blocks * self.block_size
        num_swap_blocks = config.swap_blocks(self.max_kv_tokens)
        self.cache = KVCache(
            self.model.config, self.block_size, num_blocks, num_swap_blocks, self.device, dtype
        )

    @torch.inference_mode()
    def run(self, plan: Plan) -> list[tuple[Request, Sample]]:
        """Compute the plan's chunks, and return the next token of each request that caught up."""
        self.cache.move(plan.moves)
        logits = self.model(build_batch(plan.chunks, self.block_size).to(self.device), self.cache)
        requests = [chunk.request for chunk in plan.chunks if chunk.samples]
        logits, requests = with_forks(logits, requests)
        return list(zip(requests, sample(logits, requests), strict=True))
