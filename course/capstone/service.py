"""What the referee talks to. Everything behind these few methods is yours to change."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from electives.stepllm.engine import Engine
from electives.stepllm.engine_config import EngineConfig
from electives.stepllm.model.batch import Batch
from electives.stepllm.model.kv_cache import KVCache
from electives.stepllm.sampling_params import SamplingParams

NOT_CACHE = 4 * 2**20  # bytes: the weights, even as float32, and a step's odds and ends
TOKEN_BYTES = 4 * 2 * 128 * 4  # layers, a key and a value, the numbers in each, float32


@dataclass(frozen=True)
class Job:
    """A request for exactly `max_tokens` greedy tokens. Times are on the referee's clock."""

    name: str
    kind: str  # "chat", "document" or "urgent"
    prompt: list[int]
    max_tokens: int
    first_token_due: float
    last_token_due: float


class Service:
    def __init__(self, memory: int, model: Callable[[Batch, KVCache], Tensor]) -> None:
        """All tensors and arrays together may take `memory` bytes.

        `model` is the referee's, which counts the work, and must be used in place of ours.
        """
        config = EngineConfig(device="cpu", max_kv_tokens=(memory - NOT_CACHE) // TOKEN_BYTES)
        self.engine = Engine(config)  # the referee reads `self.engine.stats`
        self.engine.runner.worker.model = model  # type: ignore[assignment]
        self.sent: dict[str, int] = {}  # how many tokens of each answer

    def add(self, job: Job) -> None:
        params = SamplingParams(temperature=0, max_tokens=job.max_tokens, ignore_eos=True)
        self.engine.add_request(job.name, job.prompt, params)

    def step(self, now: float) -> dict[str, list[int]]:
        """Do some work, and return the new tokens of each job that gained any."""
        new = {}
        for result in self.engine.step():
            name, token_ids = result.request_id, result.outputs[0].token_ids
            new[name] = token_ids[self.sent.get(name, 0) :]
            self.sent[name] = len(token_ids)
        return new
