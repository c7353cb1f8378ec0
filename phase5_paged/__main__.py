"""Keep the KV cache in blocks: python -m phase5_paged ["Once upon a time"]"""

import argparse
import io
import sys
from typing import Any

from .stepllm import LLM, SamplingParams
from .stepllm.inputs import Prompt
from .stepllm.scheduling.stats import Stats


def run(
    prompts: list[Prompt], length: int, n: int = 1, **options: Any
) -> tuple[Stats, list[list[int]]]:
    """What a fresh engine counted, and its greedy answers. Prefix caching is off unless asked."""
    llm = LLM(**{"enable_prefix_caching": False, **options})
    params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, n=n)
    results = llm.generate(prompts, params)
    return llm.stats, [output.token_ids for result in results for output in result.outputs]


def compare(columns: str, **runs: tuple[Stats, list[list[int]]]) -> None:
    """Print a line for each run. `columns` is a format string in which `s` is the run's stats."""
    for name, (stats, _) in runs.items():
        print(f"   {name:>9}: {columns.format(s=stats)}")
    before, after = (answers for _, answers in runs.values())
    print(f"   The same tokens: {before == after}")


def measure(story: list[int]) -> None:
    """Each idea, off and then on. The prompts are cut from the story's tokens."""
    tokens = story * 64  # long enough, however short the story is

    print("\n1. Paging: 16 requests, and a cache of 1,024 tokens.")
    prompts: list[Prompt] = [tokens[: 16 + 3 * i] for i in range(16)]
    compare(
        "{s.kv_utilization:.0%} of the reserved cache in use, {s.forward_calls} forward calls",
        # One block as long as the longest allowed request is a reservation.
        reserved=run(prompts, 24, max_kv_tokens=1024, max_model_len=256, block_size=256),
        paged=run(prompts, 24, max_kv_tokens=1024, max_model_len=256),
    )

    print("\n2. Prefix cache: 30 prompts of 48 shared tokens and 16 of their own.")
    prompts = [tokens[:48] + [i] + tokens[:15] for i in range(30)]
    compare(
        "{s.computed_tokens:5,} tokens computed, {s.cached_tokens:,} taken from the cache",
        off=run(prompts, 4),
        on=run(prompts, 4, enable_prefix_caching=True),
    )

    print("\n3. Copy-on-write: 8 answers to one prompt of 56 tokens.")
    compare(
        "{s.computed_tokens} tokens computed, at most {s.peak_kv_tokens} tokens of cache",
        separate=run([tokens[:56]] * 8, 8),
        forked=run([tokens[:56]], 8, n=8),
    )

    print("\n4. Swap: 6 requests outgrow a cache of 256 tokens.")
    prompts = [tokens[i : i + 32] for i in range(6)]
    compare(
        "{s.computed_tokens} tokens computed, {s.preemptions} preemptions, {s.swap_outs} swapped",
        recompute=run(prompts, 48, max_kv_tokens=256),
        swap=run(prompts, 48, max_kv_tokens=256, preemption_mode="swap"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure what a paged KV cache saves.")
    parser.add_argument("prompt", nargs="?", default="Once upon a time")
    prompt = parser.parse_args().prompt
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a console may lack some characters
    try:
        (story,) = LLM().generate(prompt, SamplingParams(temperature=0, max_tokens=200))
        print(prompt + story.outputs[0].text)
        measure(story.prompt_token_ids + story.outputs[0].token_ids)
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # for a pipe on Windows
    main()
