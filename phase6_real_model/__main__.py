"""Ask a real model: python -m phase6_real_model [--model NAME_OR_FOLDER] ["a prompt"]"""

import argparse
import io
import os
import sys
from dataclasses import replace

from .stepllm import LLM, Tokenizer
from .stepllm.loading.checkpoint import read_checkpoint
from .stepllm.loading.hub import find_model
from .stepllm.model.kv_cache import KVCache
from .stepllm.model.model_config import ModelConfig
from .stepllm.text.detokenizer import Detokenizer
from .streaming import stream


def checkpoint(llm: LLM, name: str) -> None:
    stored, model = read_checkpoint(find_model(name)), llm.engine.runner.model
    print("\n1. The checkpoint's weights:")
    for place, tensors in ("on disk", [*stored.values()]), ("in memory", [*model.parameters()]):
        size = sum(tensor.nbytes for tensor in tensors) / 2**20
        print(f"   {place:>14}: {len(tensors)} tensors, {size:,.1f} MiB")


def grouped_queries(config: ModelConfig) -> None:
    print("\n2. KV cache for one token in float32, without and with shared KV heads:")
    qwen3 = replace(config, num_layers=28, num_heads=16, num_kv_heads=8, head_dim=128)
    for name, shape in ("this model", config), ("Qwen3-0.6B", qwen3):
        sizes = []
        for heads in shape.num_heads, shape.num_kv_heads:
            cache = KVCache(replace(shape, num_kv_heads=heads), 1, 1, 0)  # one block of one token
            sizes.append(f"{cache.pool.nbytes / 1024:g} KiB with {heads} heads")
        print(f"   {name:>14}: {', '.join(sizes)}")


def split_characters(tokenizer: Tokenizer) -> None:
    token_ids = tokenizer.encode("A llama is 羊驼 🦙", add_special_tokens=False)
    detokenizer = Detokenizer(tokenizer, [], stop=[])
    for token_id in token_ids:
        detokenizer.add(token_id)
    print(f"\n3. From {len(token_ids)} tokens back to text:")
    print(f"   each by itself: {''.join(tokenizer.decode([i]) for i in token_ids)}")
    print(f"    incrementally: {detokenizer.text}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Stream a model's answer to a prompt.")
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
        llm = LLM(args.model, max_num_seqs=1)
        stream(llm, args.prompt, args.max_tokens)
        checkpoint(llm, args.model)
        grouped_queries(llm.engine.model_config)
        split_characters(llm.tokenizer)
    except ValueError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # the reader, such as `head`, has left; the flush at exit must not fail
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # for a pipe on Windows
    main()
