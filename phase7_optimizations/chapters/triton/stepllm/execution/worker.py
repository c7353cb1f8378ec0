"""A model with its KV cache, on one device: a batch goes in and logits come out."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from ..common.device import CPU, pick_device, pick_dtype
from ..engine_config import EngineConfig
from ..kernels.backends import pick_backend
from ..loading.loader import load_model
from ..model.batch import Batch
from ..model.kv_cache import KVCache
from ..model.model_config import read_config
from ..scheduling.plan import BlockMoves
from .memory import count_blocks


class Worker:
    def __init__(self, config: EngineConfig, folder: Path) -> None:
        self.config = config
        self.device = pick_device(config.device)
        model_config = read_config(folder)
        self.dtype = pick_dtype(config.dtype, self.device, model_config.dtype)
        self.backend = pick_backend(config, model_config, self.device, self.dtype)
        self.model = load_model(folder, self.device, self.dtype, config.load_format == "dummy")
        self.backend.fuse(self.model)
        self.cache = self._new_cache(1, 0)  # enough to rehearse with, until we know what fits

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton launches on the current GPU, wherever the tensors are."""
        return nullcontext() if self.device == CPU else torch.cuda.device(self.device)

    def _new_cache(self, num_blocks: int, num_swap_blocks: int) -> KVCache:
        sizes = self.config.block_size, num_blocks, num_swap_blocks
        return self.backend.cache(self.model.config, *sizes, self.device, self.dtype)

    def count_blocks(self) -> int:
        """How many blocks the cache should have."""
        with self._on_device():
            return count_blocks(self.config, self.model, self.cache)

    def allocate_cache(self, num_blocks: int) -> None:
        num_swap_blocks = self.config.swap_blocks(num_blocks * self.config.block_size)
        self.cache = self._new_cache(num_blocks, num_swap_blocks)

    @torch.inference_mode()
    def forward(self, batch: Batch, moves: BlockMoves) -> Tensor:
        """Move the blocks, then run the batch, which is still on the host: [logit rows, vocab]."""
        with self._on_device():
            self.cache.move(moves)
            logits: Tensor = self.model(batch.to(self.device), self.cache)
            return logits
