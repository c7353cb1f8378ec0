"""The model's operations and its cache, on the Triton kernels."""

import torch
from torch import Tensor

from ...loading.loader import Model
from ...model.batch import Batch, dummy_batch
from ...model.kv_cache import KVCache
from ...model.llama import Operations, SelfAttention
from ...model.rope import Rotation
from .flash_attention import flash_attention
from .fused_kernels import norm_and_rotate, rms_norm, swiglu, write_kv
from .grid import FEW_ROWS, SPLIT_TOKENS


class TritonKVCache(KVCache):
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        write_kv(k, v, *self.layers[layer], batch.slots)
        return flash_attention(q, *self.layers[layer], batch)


class TritonOperations(Operations):
    rms_norm, swiglu = staticmethod(rms_norm), staticmethod(swiglu)

    def attend(
        self, part: SelfAttention, qkv: Tensor, rotation: Rotation, batch: Batch, cache: KVCache
    ) -> Tensor:
        q, k, v = norm_and_rotate(qkv, part.num_kv_heads, part.qk_norms, part.eps, rotation)
        return cache.attend(part.layer, q, k, v, batch)


@torch.inference_mode()
def warm_up(model: Model, scratch: KVCache) -> None:
    """Run both sizes of attention tile now, split, so that no request waits for the compiler."""
    for num_tokens in 1, FEW_ROWS + 1:
        batch = dummy_batch(num_tokens, table_width=SPLIT_TOKENS + 1)
        model(batch.to(scratch.pool.device), scratch)
