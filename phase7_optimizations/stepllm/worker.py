"""A model with its KV cache, on one device: a batch goes in and logits come out."""

from pathlib import Path

import torch
from torch import Tensor

from .backends import pick_backend
from .batch import Batch
from .device import pick_device, pick_dtype
from .engine_config import EngineConfig
from .kv_cache import KVCache
from .loader import Model, build_model, random_weights, real_weights
from .memory import count_blocks
from .model_config import ModelConfig, read_config
from .plan import BlockMoves


class Worker:
    def __init__(self, config: EngineConfig, folder: Path) -> None:
        self.config = config
        self.device = pick_device(config.device)
        self.dtype = pick_dtype(config.dtype, self.device, read_config(folder).dtype)
        self.backend = pick_backend(config, self.device, self.dtype)
        self.model = self._load(folder)
        self.backend.fuse(self.model)
        self.cache = self._new_cache(1, 0)  # enough to rehearse with, until we know what fits

    def _read(self, folder: Path) -> tuple[ModelConfig, dict[str, Tensor]]:
        return (random_weights if self.config.load_format == "dummy" else real_weights)(folder)

    def _load(self, folder: Path) -> Model:
        dtype = None if self.backend.widens_weights else self.dtype
        return build_model(*self._read(folder), self.device, dtype)

    def _new_cache(self, num_blocks: int, num_swap_blocks: int) -> KVCache:
        sizes = self.config.block_size, num_blocks, num_swap_blocks
        return self.backend.cache(self.model.config, *sizes, self.device, self.dtype)

    def count_blocks(self, draft_block_bytes: int = 0) -> int:
        """How many blocks the cache should have, if each needs that much more for a draft model."""
        return count_blocks(self.config, self.model, self.cache, draft_block_bytes)

    def allocate_cache(self, num_blocks: int) -> None:
        num_swap_blocks = self.config.swap_blocks(num_blocks * self.config.block_size)
        self.cache = self._new_cache(num_blocks, num_swap_blocks)

    @torch.inference_mode()
    def forward(self, batch: Batch, moves: BlockMoves) -> Tensor:
        """Move the blocks, then run the batch, which is still on the host: [logit rows, vocab]."""
        self.cache.move(moves)
        logits: Tensor = self.model(batch.to(self.device), self.cache)
        return logits

    def close(self) -> None:
        """Give the memory back."""
        del self.model, self.cache
