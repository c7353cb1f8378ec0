"""One engine's way through one scenario, and the rules that it must keep.

A unit of time is what one token costs in the model, and a forward call costs CALL units besides:
with few tokens in it, a step mostly waits for the weights to be read.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import Foul
from .contestant import Contestant
from .model import Model
from .progress import bar
from .scenario import MEMORY, TARGETS, Request, Scenario

CALL = 32
PATIENCE = 4  # every answer must be complete by this many times the last deadline
WEIGH_EVERY = 250  # steps
# Room for rounding, an 8-bit cache's included: a few tokens may lose a close contest.
MOST_SHORTFALL, MOST_NOT_GREEDY = 0.2, 0.01


@dataclass
class Answer:
    request: Request
    prompt: list[int]
    handed_over: float  # when the engine was given it
    token_ids: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # the end of each step that gave it tokens
    late: bool = False

    @property
    def complete(self) -> bool:
        return len(self.token_ids) == self.request.max_tokens


@dataclass
class Step:
    calls: list[tuple[Tensor, Tensor]]  # the token ids and the positions of each forward call
    duration: float = 0
    end: float = 0

    @cached_property
    def pieces(self) -> list[tuple[int, list[int]]]:
        """Each stretch of two or more consecutive positions: the first of them, and the ids."""
        found = []
        for token_ids, positions in self.calls:
            cuts = np.flatnonzero(np.diff(positions.numpy()) != 1) + 1
            for start, stop in pairwise([0, *cuts, len(positions)]):
                if stop - start > 1:
                    found.append((int(positions[start]), token_ids[start:stop].tolist()))
        return found

    def has_piece_of(self, prompt: list[int]) -> bool:
        """A batch does not say whose tokens it holds. A shared prefix is everyone's who has it."""
        return any(prompt[start : start + len(ids)] == ids for start, ids in self.pieces)


class Run:
    def __init__(self, engine: Contestant, scenario: Scenario, model: Model) -> None:
        """The engine must use `model`, whose work moves the clock."""
        self.engine, self.scenario, self.model = engine, scenario, model
        self.coming = list(scenario.requests)
        self.answers: dict[str, Answer] = {}
        self.open: set[str] = set()
        self.now: float = 0
        self.steps: list[Step] = []
        self.seconds = 0.0  # that they really took
        self.forward_calls = self.computed_tokens = 0
        self.last_deadline = max(request.last_token_due for request in scenario.requests)
        engine.call("start", MEMORY)

    @property
    def work(self) -> int:
        return CALL * self.forward_calls + self.computed_tokens

    @property
    def over(self) -> bool:
        return not (self.coming or self.open) or self.now > PATIENCE * self.last_deadline

    @property
    def served(self) -> int:
        return len(self.answers) - len(self.open)

    def step(self) -> None:
        if len(self.steps) % WEIGH_EVERY == 0:
            self._weigh()
        if not self.open:
            self.now = max(self.now, self.coming[0].sent)
        self.steps.append(step := Step(calls=[]))
        jobs, work, started = self._arrivals(), self.work, time.perf_counter()
        new = self.engine.call("step", self.now, jobs, forward=self._forward)
        self.seconds += time.perf_counter() - started
        step.duration = max(CALL, self.work - work)
        self.now = step.end = self.now + step.duration
        for name, token_ids in new.items():
            if token_ids:
                self._take(name, token_ids)

    def play(self, progress: bool = False) -> "Run":
        with bar("Served", len(self.scenario.requests), progress) as served:
            while not self.over:
                self.step()
                served.update(self.served - served.n)
        return self

    def on_time(self, kind: str | None = None) -> int:
        answers = [a for a in self.answers.values() if kind in (None, a.request.kind)]
        return sum(answer.complete and not answer.late for answer in answers)

    def on_time_by_kind(self) -> dict[str, int]:
        return {kind: self.on_time(kind) for kind in TARGETS}

    def check(self, progress: bool = False) -> None:
        """Once it is over: raise `Foul` unless the run counts."""
        self._check_complete()
        with bar("Checked", len(self.answers), progress) as checked:
            self._check_greedy(checked.update)
        self._weigh()
        self._check_counters()

    def _arrivals(self) -> list[dict[str, Any]]:
        """A chat's next turn waits for the answer before it, but its deadlines do not."""
        jobs, held = [], []
        while self.coming and self.coming[0].sent <= self.now:
            request = self.coming.pop(0)
            before = self.answers.get(request.follows or "")
            if request.follows and not (before and before.complete):
                held.append(request)
                continue
            prompt = before.prompt + before.token_ids if before else []
            prompt += [self.model.id_of[token_id] for token_id in request.text]
            self.answers[request.name] = Answer(request, prompt, self.now)
            self.open.add(request.name)
            told = "name", "kind", "max_tokens", "first_token_due", "last_token_due"
            jobs.append({name: getattr(request, name) for name in told} | {"prompt": prompt})
        self.coming[:0] = held
        return jobs

    def _forward(self, *inputs: Any) -> None:
        token_ids, positions, rows = map(torch.from_numpy, inputs)
        self.steps[-1].calls.append((token_ids, positions))
        self.forward_calls += 1
        self.computed_tokens += len(token_ids)
        try:
            logits = self.model.logits(token_ids, positions, rows, self._attend)
        except (IndexError, RuntimeError, TypeError) as error:
            raise Foul(f"the model cannot use the engine's batch or attention: {error}") from None
        self.engine.send((None, logits.numpy()))

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.engine.send((layer, torch.stack([q, k, v]).numpy()))
        return torch.from_numpy(self.engine.receive()[1])

    def _take(self, name: str, token_ids: list[int]) -> None:
        if name not in self.answers:
            raise Foul(f"the engine answered {name!r}, which nobody has asked")
        answer, request = self.answers[name], self.answers[name].request
        answer.late |= self.now > (
            request.last_token_due if answer.token_ids else request.first_token_due
        )
        answer.token_ids += token_ids
        answer.times.append(self.now)
        if len(answer.token_ids) > request.max_tokens:
            raise Foul(f"{name} asked for {request.max_tokens} tokens, and was given more")
        if not all(0 <= token_id < len(self.model.id_of) for token_id in token_ids):
            raise Foul(f"the answer to {name} has a token that is not in the vocabulary")
        if answer.complete:
            self.open.remove(name)

    def _weigh(self) -> None:
        self.engine.check_process()
        held = self.engine.call("memory") + self.model.nbytes
        if held > MEMORY:
            raise Foul(
                f"weights, cache and other arrays take {held:,} bytes, of {MEMORY:,} allowed"
            )

    def _check_complete(self) -> None:
        if short := [answer for answer in self.answers.values() if not answer.complete]:
            first = short[0]
            raise Foul(
                f"requests were dropped or cut short ({len(short)} of them): {first.request.name} "
                f"got {len(first.token_ids)} of its {first.request.max_tokens} tokens"
            )

    def _check_greedy(self, tick: Callable[[], object]) -> None:
        everything = []
        for name, answer in self.answers.items():
            tick()
            if answer.token_ids:
                shortfalls = self.model.shortfalls(answer.prompt, answer.token_ids)
                everything += shortfalls
                if (worst := max(shortfalls)) > MOST_SHORTFALL:
                    raise Foul(
                        f"the answer to {name} is wrong: the logit of token "
                        f"{shortfalls.index(worst) + 1} is {worst:.2f} below the best"
                    )
        if (count := sum(map(bool, everything))) > MOST_NOT_GREEDY * len(everything):
            raise Foul(f"{count} of the {len(everything)} tokens are not the model's first choice")

    def _check_counters(self) -> None:
        counted = {
            "forward_calls": self.forward_calls,
            "computed_tokens": self.computed_tokens,
            "generated_tokens": sum(len(answer.token_ids) for answer in self.answers.values()),
        }
        for name, claimed in self.engine.call("counters").items():
            if claimed != counted[name]:
                raise Foul(f"stats.{name} says {claimed}, but the referee counted {counted[name]}")

    def summary(self) -> str:
        kinds = [request.kind for request in self.scenario.requests]
        each = ", ".join(f"{k} {self.on_time(k)} of {kinds.count(k)}" for k in sorted(set(kinds)))
        return (
            f"{self.on_time()} of {len(kinds)} requests on time ({each}), "
            f"with {self.computed_tokens:,} tokens in {self.forward_calls:,} forward calls"
        )
