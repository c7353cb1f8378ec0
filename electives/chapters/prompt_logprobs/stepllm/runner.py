"""The tensor side of the engine: it turns a plan into one forward call, and logits into tokens."""

from pathlib import Path

import torch

from .engine_config import EngineConfig
from .execution.memory import fit_to_host
from .execution.worker import Worker
from .model.batch import build_batch
from .model.model_config import read_config
from .sampling.sampler import sample, with_forks
from .sampling.scoring import take_scores
from .scheduling.plan import Plan
from .scheduling.request import Results


class Runner:
    def __init__(self, config: EngineConfig, folder: Path) -> None:
        self.worker = start_worker(config, folder)
        self.num_warm = self.worker.count_blocks()
        kind = read_config(folder), self.worker.device, self.worker.dtype
        num_blocks = fit_to_host(config, *kind, self.num_warm)
        self.worker.allocate_cache(num_blocks)
        self.block_size = config.block_size
        self.max_kv_tokens = num_blocks * self.block_size

    @torch.inference_mode()
    def run(self, plan: Plan) -> Results:
        """Compute the chunks. Return any scores, then the next token of each that caught up."""
        batch = build_batch(plan.chunks, self.block_size, plan.scored)
        logits = self.worker.forward(batch, plan.moves)
        logits, scores = take_scores(logits, plan.scored)
        requests = [chunk.request for chunk in plan.chunks if chunk.samples]
        logits, requests = with_forks(logits, requests)
        return [*scores, *zip(requests, sample(logits, requests), strict=True)]

    def close(self) -> None:
        self.worker.close()


def start_worker(config: EngineConfig, folder: Path) -> Worker:
    """One worker, or the first of several that together behave like one."""
    if config.tensor_parallel_size == 1:
        return Worker(config, folder)
    from .tensor_parallel.launch import start_ranks  # not every PyTorch has torch.distributed

    return start_ranks(config, folder)
