"""Attention in tiles: python -m phase7_optimizations [--model NAME_OR_FOLDER] ["a prompt"]"""

import argparse
import io
import math
import sys
from dataclasses import replace
from functools import partial
from timeit import repeat

import torch

from .counting import count
from .stepllm import LLM
from .stepllm.kernels.tiled_attention import TiledKVCache
from .stepllm.model.batch import Batch, indices
from .stepllm.model.kv_cache import KVCache
from .stepllm.model.model_config import ModelConfig
from .streaming import stream

LENGTH, CHUNK, BLOCK = 4000, 512, 16  # in tokens


def chunk_of_prompt(start: int, end: int) -> Batch:
    """Those positions of a lone request, whose blocks are in order."""
    positions = torch.arange(start, end)
    return Batch(
        token_ids=torch.zeros_like(positions),
        positions=positions,
        query_starts=indices([0, end - start]),
        logit_rows=indices([]),
        slots=positions,
        seq_lens=indices([end]),
        block_tables=torch.arange(math.ceil(end / BLOCK))[None],
    )


def prefill_cost(kind: type[KVCache], config: ModelConfig) -> tuple[int, float]:
    """One layer's attention on made-up numbers: the most bytes in any step, and the seconds."""
    cache = kind(replace(config, num_layers=1), BLOCK, math.ceil(LENGTH / BLOCK), 0)
    heads = config.num_heads, config.num_kv_heads, config.num_kv_heads
    most, seconds = 0, 0.0
    for start in range(0, LENGTH, CHUNK):
        end = min(start + CHUNK, LENGTH)
        q, k, v = (torch.randn(end - start, each, config.head_dim) for each in heads)
        step = partial(cache.attend, 0, q, k, v, chunk_of_prompt(start, end))
        most = max(most, count(step).peak)
        seconds += min(repeat(step, number=1, repeat=2))
    return most, seconds


def compare_attention(config: ModelConfig) -> None:
    print(f"\nOne layer's attention on this CPU, over {LENGTH:,} tokens in chunks of {CHUNK}:")
    whole, tiled = (prefill_cost(kind, config) for kind in (KVCache, TiledKVCache))
    for name, (size, seconds) in ("a whole table", whole), ("in tiles", tiled):
        print(f"   {name:>13}: {size / 2**20:6.1f} MiB of extra memory, {seconds * 1e3:5,.0f} ms")
    memory, time = tiled[0] / whole[0], tiled[1] / whole[1]
    print(f"   Tiles take {memory:.0%} of the memory and {time:.0%} of the time.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Stream an answer, then measure attention.")
    parser.add_argument("prompt", nargs="?", default="Tell me a story about a panda")
    parser.add_argument(
        "--model",
        default="tiny",
        metavar="NAME_OR_FOLDER",
        help="a name on the Hugging Face hub, or a folder (default: the bundled model)",
    )
    parser.add_argument(
        "--max-tokens", type=int, default=200, help="the longest answer (default: 200)"
    )
    args = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a console may lack some characters
    try:
        with LLM(args.model, max_num_seqs=1) as llm:
            stream(llm, args.prompt, args.max_tokens)
            compare_attention(llm.engine.model_config)
    except ValueError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # for a pipe on Windows
    main()
