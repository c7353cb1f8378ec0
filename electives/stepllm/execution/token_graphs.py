"""Graphs for every small step, whatever is in it.

A decode graph has one token for each request. A step that admits a prompt or checks drafts does not
fit, and launches its kernels one by one, though it is hardly more work for the GPU.

But only attention cares whose a token is, and it finds that out on the GPU, in `query_starts`. So
these graphs fix just the number of tokens. Each has room for as many requests as could share them.
One more request owns the padding, and any that are left over have no tokens at all.
"""

from functools import partial

import torch
from torch import Tensor

from ..engine_config import EngineConfig
from ..loading.loader import Model
from ..model.batch import Batch, dummy_batch
from ..model.kv_cache import KVCache
from .cuda_graph import DecodeGraphs, Recorder, bucket_sizes, decode, pick_bucket


def pad_into(target: Batch, batch: Batch, scratch_block: int, block_size: int) -> None:
    """Copy the batch into a larger one, in place, and make padding of all the rest."""
    for buffer, real, padding in (
        (target.token_ids, batch.token_ids, 0),
        (target.positions, batch.positions, 0),
        (target.slots, batch.slots, scratch_block * block_size),
        (target.query_starts, batch.query_starts, len(target.token_ids)),
        (target.seq_lens, batch.seq_lens, 1),
        (target.logit_rows, batch.logit_rows, 0),
    ):
        buffer[: len(real)].copy_(real)
        buffer[len(real) :].fill_(padding)
    requests, width = batch.block_tables.shape
    target.block_tables.fill_(scratch_block)
    target.block_tables[:requests, :width].copy_(batch.block_tables)


class TokenGraphs(DecodeGraphs):
    """The decode graphs, and for any other step a graph for each bucket of tokens."""

    @torch.inference_mode()
    def __init__(self, config: EngineConfig, model: Model, cache: KVCache) -> None:
        super().__init__(config, model, cache)
        self.config = config
        largest = min(config.max_cudagraph_capture_size, config.max_num_batched_tokens)
        self.token_buckets = bucket_sizes(largest)
        self.batches = {size: self._new_batch(size) for size in self.token_buckets}
        self.token_logits: Tensor = model(self.batches[largest], cache)
        record = Recorder() if cache.pool.is_cuda else lambda step: step
        self.token_replays = {
            size: record(partial(decode, model, b, cache, self.token_logits[: len(b.logit_rows)]))
            for size, b in reversed(self.batches.items())
        }

    def _new_batch(self, size: int) -> Batch:
        """The buffers of one graph. Logits are large, so there are rows only for those sampled."""
        requests = min(size, self.config.max_num_seqs) + 1
        logit_rows = min(size, self.config.max_num_seqs * (1 + self.config.max_drafts))
        new, tables = self.buffers.token_ids.new_empty, self.buffers.block_tables
        batch = Batch(
            token_ids=new(size),
            positions=new(size),
            query_starts=new(requests + 1),
            logit_rows=new(logit_rows),
            slots=new(size),
            seq_lens=new(requests),
            block_tables=tables.new_empty(requests, tables.shape[1]),
        )
        pad_into(batch, dummy_batch(), self.buffers.scratch_block, self.config.block_size)
        return batch

    def run(self, batch: Batch) -> Tensor | None:
        """The batch's logits, or None if it has too many tokens, or scores too many."""
        if (logits := super().run(batch)) is not None:
            return logits
        size, wanted = pick_bucket(self.token_buckets, len(batch.token_ids)), len(batch.logit_rows)
        if size is None or wanted > len(self.batches[size].logit_rows):
            return None
        pad_into(self.batches[size], batch, self.buffers.scratch_block, self.config.block_size)
        self.token_replays[size]()
        return self.token_logits[:wanted].clone()  # the next replay will overwrite them
