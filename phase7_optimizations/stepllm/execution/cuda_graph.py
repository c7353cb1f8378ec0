"""CUDA graphs: record a decode step's kernel launches once, then replay them with one call.

A decode step is hundreds of kernels, and most finish sooner than Python can launch the next. A
graph takes Python out of it, but it repeats exactly what it recorded: the same shapes, at the same
addresses. So we record one graph for each of a few batch sizes (buckets), copy every step's batch
into buffers that never move, and pad it up to the next bucket.

Only `Recorder` knows about CUDA. Everything else runs on any device.
"""

import gc
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..engine_config import EngineConfig
from ..model.batch import Batch
from ..model.kv_cache import KVCache
from ..model.llama import Llama

Step = Callable[[], None]


def bucket_sizes(largest: int) -> list[int]:
    """1, 2, 4, 8, then every multiple of 16, and always the largest batch itself."""
    return [size for size in (1, 2, 4, 8, *range(16, largest, 16)) if size < largest] + [largest]


def pick_bucket(buckets: list[int], count: int) -> int | None:
    """The smallest bucket that holds `count` requests, or None if there is none."""
    return min((size for size in buckets if size >= count), default=None)


class StaticBuffers:
    """The tensors that the graphs read: a batch with one token for each request.

    The model cannot tell padding from a request, and will write its key and value somewhere. So a
    padding row is a valid request, token 0 at position 0, in a block that belongs to nobody.
    """

    def __init__(
        self, rows: int, table_width: int, scratch_block: int, block_size: int, device: torch.device
    ) -> None:
        self.scratch_block, self.scratch_slot = scratch_block, scratch_block * block_size
        self.counting = torch.arange(rows + 1, device=device)
        self.token_ids = torch.zeros(rows, dtype=torch.int64, device=device)
        self.positions = torch.zeros_like(self.token_ids)
        self.slots = torch.full_like(self.token_ids, self.scratch_slot)
        self.seq_lens = torch.ones_like(self.token_ids)
        self.block_tables = self.slots.new_full(
            (rows, table_width), scratch_block, dtype=torch.int32
        )

    def view(self, size: int) -> Batch:
        """The first `size` rows, sharing the buffers' memory. Every row gets logits."""
        return Batch(
            token_ids=self.token_ids[:size],
            positions=self.positions[:size],
            query_starts=self.counting[: size + 1],
            logit_rows=self.counting[:size],
            slots=self.slots[:size],
            seq_lens=self.seq_lens[:size],
            block_tables=self.block_tables[:size],
        )

    def fill(self, batch: Batch, size: int) -> None:
        """Copy the batch in, in place, and pad it to `size` rows.

        Nothing of an earlier batch may be left in those rows. Table entries that this batch does
        not have, to the right of its own and below them, name the scratch block.
        """
        count, width = batch.block_tables.shape
        for buffer, real, padding in (
            (self.token_ids, batch.token_ids, 0),
            (self.positions, batch.positions, 0),
            (self.slots, batch.slots, self.scratch_slot),
            (self.seq_lens, batch.seq_lens, 1),
        ):
            buffer[:count].copy_(real)
            buffer[count:size].fill_(padding)
        self.block_tables[:size].fill_(self.scratch_block)
        self.block_tables[:count, :width].copy_(batch.block_tables)


class Recorder:
    """Turns a step into a graph, on the current GPU."""

    def __init__(self) -> None:
        gc.collect()  # an old engine's graphs must not be destroyed in the middle of a recording
        self.stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # Graphs never run at the same time, so their temporary tensors can share one pool.
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Step) -> Step:
        # Run it once first: compiling a kernel or setting up a library cannot be recorded.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            step()
        torch.cuda.current_stream().wait_stream(self.stream)
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets other threads go on using CUDA meanwhile, as NCCL's watchdog does.
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            step()
        return graph.replay


def decode(model: Llama, batch: Batch, cache: KVCache, logits: Tensor) -> None:
    logits.copy_(model(batch, cache))


class DecodeGraphs:
    """A graph for each bucket. The cache's last block must be one that no request is given."""

    @torch.inference_mode()
    def __init__(self, config: EngineConfig, model: Llama, cache: KVCache) -> None:
        self.model, self.cache = model, cache  # a graph holds only addresses: keep these alive
        device, scratch_block = cache.pool.device, cache.pool.shape[2] - 1
        largest = min(config.max_num_seqs, config.max_num_batched_tokens)
        width = math.ceil(config.length_limit(model.config.max_positions) / config.block_size)
        self.buckets = bucket_sizes(largest)
        self.buffers = StaticBuffers(largest, width, scratch_block, config.block_size, device)
        self.logits: Tensor = model(self.buffers.view(largest), cache)  # all graphs write here
        # Without a GPU there is nothing to record, and a replay is the step itself.
        record = Recorder() if device.type == "cuda" else lambda step: step
        self.replays = {
            size: record(partial(decode, model, self.buffers.view(size), cache, self.logits[:size]))
            for size in reversed(self.buckets)  # the smaller ones fit in the memory of the first
        }

    def run(self, batch: Batch) -> Tensor | None:
        """The batch's logits, or None if no graph fits: a chunk of several tokens, or too many."""
        size = pick_bucket(self.buckets, len(batch.seq_lens))
        if size is None or len(batch.token_ids) != len(batch.seq_lens):
            return None
        self.buffers.fill(batch, size)
        self.replays[size]()
        # This drops the padding and any piece of a prompt that needs no logits. It also makes a
        # copy, which the next replay cannot overwrite.
        return self.logits[batch.logit_rows]
