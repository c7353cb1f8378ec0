"""`python -m course host`: what a step costs when the model is too small to matter.

What remains is the host's own work: scheduling, building the batch, sampling, text and outputs.
A GPU waits for all of it, unless the steps overlap.
"""

import argparse
import json
import random
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from electives.stepllm import LLM, TINY, SamplingParams

from . import CourseError

REQUESTS, PROMPT, STEPS = 256, 8, 100
SPECK = {
    "model_type": "llama",
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "head_dim": 2,
    "max_position_embeddings": 128,
    "tie_word_embeddings": True,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vocab-size", type=int, default=128, metavar="N", help="default: 128")


def write_speck(folder: Path, **config: int) -> Path:
    (folder / "config.json").write_text(json.dumps(SPECK | config), encoding="utf-8")
    shutil.copy(TINY / "tokenizer.json", folder)
    return folder


def busy_engine(model: Path) -> Callable[[], object]:
    """The `step` of an engine whose requests all sample, with no seed."""
    options: dict[str, Any] = {
        "max_num_seqs": REQUESTS,
        "max_num_batched_tokens": REQUESTS * PROMPT,
    }
    engine = LLM(model, load_format="dummy", device="cpu", **options).engine
    params = SamplingParams(temperature=0.6, max_tokens=None, ignore_eos=True)
    rng = random.Random(0)
    for i in range(REQUESTS):
        prompt = rng.choices(range(engine.model_config.vocab_size), k=PROMPT)
        engine.add_request(str(i), prompt, params)
    step: Callable[[], object] = engine.step
    step()  # the prompts
    return step


def milliseconds(step: Callable[[], object]) -> float:
    started = time.perf_counter()
    step()
    return (time.perf_counter() - started) * 1e3


def run(args: argparse.Namespace) -> int:
    if args.vocab_size < 1:
        raise CourseError(f"--vocab-size must be at least 1, got {args.vocab_size}")
    with tempfile.TemporaryDirectory() as scratch:
        step = busy_engine(write_speck(Path(scratch), vocab_size=args.vocab_size))
        took = median(milliseconds(step) for _ in range(STEPS))
    print(f"A step of {REQUESTS} sampling requests takes {took:.1f} ms, the median of {STEPS}")
    return 0
