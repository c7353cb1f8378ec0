"""What masks cost: the workload `mixed`, with a JSON schema on every request and with none.

A machine's speed can drift by more than the cost itself. So two engines take turns, step by step.
"""

import argparse
import time
from statistics import median

from electives.stepllm import LLM, SamplingParams, StructuredOutputsParams
from electives.stepllm.bench.workloads import WORKLOADS

from . import CourseError

FIELDS = {
    "name": {"type": "string", "maxLength": 24},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "pet": {"enum": ["fox", "panda"]},
}
RECORD = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
# It cannot end early, so both engines make the same number of tokens.
ENDLESS = StructuredOutputsParams(json={"type": "array", "minItems": 1000, "items": RECORD})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7, help="after one to warm up (default: 7)")


def one_round(free: LLM, masked: LLM) -> tuple[float, float]:
    """The tokens per second of each."""
    jobs = WORKLOADS["mixed"].jobs(free.engine.model_config.vocab_size)
    seconds = {free: 0.0, masked: 0.0}
    for llm, wanted in (free, None), (masked, ENDLESS):
        llm.reset_prefix_cache()
        start = time.perf_counter()
        for number, job in enumerate(jobs):
            params = SamplingParams(
                temperature=0, max_tokens=job.max_tokens, ignore_eos=True, structured_outputs=wanted
            )
            llm.engine.add_request(str(number), job.prompt_token_ids, params)
        seconds[llm] += time.perf_counter() - start
    before = {llm: llm.stats.generated_tokens for llm in seconds}
    while any(llm.engine.has_unfinished_requests() for llm in seconds):
        for llm in seconds:
            start = time.perf_counter()
            llm.engine.step()
            seconds[llm] += time.perf_counter() - start
    speed = {llm: (llm.stats.generated_tokens - before[llm]) / seconds[llm] for llm in seconds}
    return speed[free], speed[masked]


def run(args: argparse.Namespace) -> int:
    if args.rounds < 1:
        raise CourseError("--rounds must be at least 1")
    try:
        engines = [LLM(args.model), LLM(args.model)]
    except ValueError as error:
        raise CourseError(str(error)) from None
    one_round(*engines)
    rounds = []
    for _ in range(args.rounds):
        engines.reverse()  # in case one engine's memory lies better than the other's
        rounds.append(one_round(*engines))
    free, masked = map(median, zip(*rounds, strict=True))
    costs = [1 - with_masks / without for without, with_masks in rounds]
    print(f"tokens a second: {free:.0f} free, {masked:.0f} with masks")
    print(f"cost: {median(costs):.1%}, from {min(costs):.1%} to {max(costs):.1%}")
    return 0
