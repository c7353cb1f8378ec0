"""Ctrl-C at any line of a step changes no answer, and each is still returned exactly once."""

import os
import random
import sys
from collections import defaultdict
from contextlib import suppress

import pytest

from ..stepllm import TINY, SamplingParams
from .helpers import SEED, assert_no_memory_held, exactly, make_llm

ENGINE = str(TINY.parent)
TIGHT = {"max_num_seqs": 3, "max_num_batched_tokens": 8, "max_kv_tokens": 12, "block_size": 2}
REQUESTS = {
    "greedy": ("Once upon", exactly(3, logprobs=1, stop=" a tiger")),
    "short": ([5], exactly(1)),
    "sampled": ([1, 2, 3, 4, 5], SamplingParams(seed=1, top_k=1, max_tokens=3, n=2)),
}
TRIES = sys.maxsize if os.environ.get("STEPLLM_SLOW") == "1" else 1  # of the times a line runs


class Finger:
    """Notes each of the engine's lines as it is about to run, and presses Ctrl-C at one."""

    def __init__(self, press_at=None):
        self.lines, self.press_at = [], press_at

    @property
    def pressed(self):
        return len(self.lines) == self.press_at

    def __call__(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(ENGINE):
            return None
        if event == "line":
            self.lines.append((frame.f_code.co_filename, frame.f_lineno))
            if self.pressed:
                raise KeyboardInterrupt  # which also ends the tracing
        return self


def play(llm, finger):
    """Run the requests to their end. Return every answer that was handed out as finished."""
    llm.engine.scheduler.restart([])  # so that every run goes the same way
    for name, (prompt, params) in REQUESTS.items():
        llm.engine.add_request(name, prompt, params)
    results, tracer = [], sys.gettrace()
    while llm.engine.has_unfinished_requests():
        with suppress(KeyboardInterrupt):
            sys.settrace(None if finger.pressed else finger)
            try:
                results += llm.engine.step()
            finally:
                sys.settrace(tracer)
    assert_no_memory_held(llm)
    return sorted(
        (r.request_id, o.token_ids, o.text, o.finish_reason, len(o.logprobs or []))
        for r in results
        if r.finished
        for o in r.outputs
    )


@pytest.mark.parametrize(
    "options",
    [
        TIGHT | {"preemption_mode": "swap"},
        {"speculative_model": "tiny-draft"},
        TIGHT | {"async_scheduling": True, "max_kv_tokens": 10},
    ],
)
def test_interrupt_at_any_line_of_a_step_loses_and_repeats_nothing(options):
    llm, watcher, moments = make_llm(max_steps=10**7, **options), Finger(), defaultdict(list)
    play(llm, Finger())  # The tokenizer learns some tokens' texts, so this run goes another way.
    expected = play(llm, watcher)
    assert {name for name, *_ in expected} == set(REQUESTS)
    assert llm.stats.preemptions or llm.stats.accepted_tokens
    for moment, line in enumerate(watcher.lines, start=1):
        moments[line].append(moment)
    rng = random.Random(SEED)
    for line, choices in moments.items():
        for moment in rng.sample(choices, min(TRIES, len(choices))):
            finger = Finger(moment)
            assert play(llm, finger) == expected, line
            assert finger.pressed and finger.lines[-1] == line
