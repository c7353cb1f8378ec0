"""One layer's attention over whole prompts: both Triton kernels beside PyTorch's own."""

import math
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .stepllm.model.batch import Batch
from .stepllm.model.model_config import ModelConfig

BLOCK_SIZE = 16


def best_seconds(work: Callable[[], Tensor], repeats: int) -> float:
    times = []
    for _ in range(4):  # the first also compiles
        started = time.perf_counter()
        results = [work() for _ in range(repeats)]
        results[-1][0, 0, 0].cpu()  # waits for the GPU
        times.append((time.perf_counter() - started) / repeats)
    return min(times)


def time_prefill(
    config: ModelConfig, prompts: int, length: int, like: Tensor, repeats: int = 20
) -> dict[str, float]:
    """Microseconds for each kernel, on the device of `like` and in its dtype."""
    from .stepllm.kernels.gpu.flash_attention import flash_attention
    from .stepllm.kernels.gpu.prefill_attention import prefill_attention

    count = partial(torch.arange, device=like.device)
    blocks = math.ceil(length / BLOCK_SIZE)
    q = like.new_empty(prompts * length, config.num_heads, config.head_dim).normal_()
    pool = like.new_empty(2, prompts * blocks, BLOCK_SIZE, config.num_kv_heads, config.head_dim)
    keys, values = pool.normal_()
    unused = count(0)
    batch = Batch(
        token_ids=unused,
        positions=count(length).repeat(prompts),
        query_starts=count(prompts + 1) * length,
        logit_rows=unused,
        slots=unused,
        seq_lens=unused,
        block_tables=count(prompts * blocks).int().view(prompts, blocks),
    )
    unpaged = [  # each [prompts, heads, length, head_dim]
        x.reshape(prompts, -1, *x.shape[-2:])[:, :length].transpose(1, 2) for x in (q, keys, values)
    ]
    kernels: dict[str, Callable[[], Tensor]] = {
        "sdpa": lambda: scaled_dot_product_attention(
            unpaged[0], unpaged[1], unpaged[2], is_causal=True, enable_gqa=True
        ),
        "triton": partial(flash_attention, q, keys, values, batch),
        "triton_fused": partial(prefill_attention, q, keys, values, batch),
    }
    return {name: best_seconds(kernel, repeats) * 1e6 for name, kernel in kernels.items()}
