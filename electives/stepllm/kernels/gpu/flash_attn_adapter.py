"""Attention by the flash-attn package: the same algorithm, in CUDA written by its inventors.

Our pool already has the layout that it wants. Writing to the pool stays with our own kernel.
"""

import torch
from flash_attn import flash_attn_varlen_func
from torch import Tensor

from ...model.batch import Batch
from ...model.kv_cache import KVCache
from .fused_kernels import write_kv


class FlashAttnKVCache(KVCache):
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        keys, values = self.layers[layer]  # each [blocks, block_size, kv_heads, head_dim]
        requests, table_width = batch.block_tables.shape
        write_kv(k, v, keys, values, batch.slots)
        key_ends = batch.seq_lens.cumsum(0, dtype=torch.int32)
        out: Tensor = flash_attn_varlen_func(
            q,
            keys,
            values,
            cu_seqlens_q=batch.query_starts.int(),
            cu_seqlens_k=torch.nn.functional.pad(key_ends, (1, 0)),
            # Bounds will do, and these come from shapes: the true maxima are on the GPU. The first
            # is 1 exactly when every chunk is one token, which selects the package's decode path.
            max_seqlen_q=len(q) - requests + 1,
            max_seqlen_k=table_width * keys.shape[1],
            causal=True,  # it takes the queries to be the last of the keys, as they are
            block_table=batch.block_tables,
        )
        return out
