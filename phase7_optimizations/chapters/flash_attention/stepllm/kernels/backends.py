"""Which kernels do the arithmetic. They differ in speed and memory, never in the answer."""

from dataclasses import dataclass

import torch

from ..common.device import CPU
from ..engine_config import EngineConfig
from ..model.kv_cache import KVCache
from .tiled_attention import TiledKVCache


@dataclass(frozen=True)
class Backend:
    """The defaults are the plain PyTorch path."""

    name: str = "reference"
    cache: type[KVCache] = KVCache  # its `attend` is the attention kernel


def pick_backend(config: EngineConfig, device: torch.device) -> Backend:
    name = config.attention_backend
    if name == "tiled" or (name == "auto" and device == CPU):
        return Backend("tiled", cache=TiledKVCache)
    return Backend()
