"""What to send (a workload) and when to send it (a load).

Prompts are random token ids and answers have a set length, so every engine does the same work
whatever its model would have liked to say.
"""

import random
from dataclasses import dataclass

from ..common.checks import check_int, check_number


@dataclass(frozen=True)
class Job:
    prompt_token_ids: list[int]
    max_tokens: int


@dataclass(frozen=True)
class Workload:
    num_requests: int
    prompt_len: tuple[int, int]  # the least and the most, not counting the shared prefix
    output_len: tuple[int, int]
    shared_len: int = 0  # tokens that every prompt begins with
    temperature: float = 0.0
    name: str = "custom"

    def __post_init__(self) -> None:
        check_int("num_requests", self.num_requests, 1)
        for name in "prompt_len", "output_len":
            low, high = getattr(self, name)
            check_int(name, low, 1)
            check_int(f"the upper end of {name}", high, low)
        check_int("shared_len", self.shared_len, 0)
        check_number("temperature", self.temperature, 0, 1e6)

    def jobs(self, vocab_size: int, seed: int = 0) -> list[Job]:
        """The requests. Another seed gives the same lengths, with ids that no cache has seen."""
        check_int("vocab_size", vocab_size, 1)
        check_int("seed", seed, 0)
        rng, other = random.Random(0), random.Random(seed)

        def draw(count: int) -> list[int]:
            ids = [rng.randrange(vocab_size) for _ in range(count)]
            return [other.randrange(vocab_size) for _ in ids] if seed else ids

        prefix = draw(self.shared_len)
        return [
            Job(prefix + draw(rng.randint(*self.prompt_len)), rng.randint(*self.output_len))
            for _ in range(self.num_requests)
        ]


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload(1, (64, 64), (64, 64), name="single"),
        Workload(32, (12, 128), (12, 128), name="mixed"),
        Workload(16, (16, 16), (16, 16), shared_len=384, name="shared_prefix"),
        Workload(256, (100, 1024), (100, 1024), temperature=0.6, name="offline"),  # for a GPU
    ]
}


@dataclass(frozen=True)
class Load:
    """With no concurrency, every request is sent at once.

    A fixed concurrency is a closed loop: each client waits for its answer before it asks again, so
    a slow server is sent less.
    """

    concurrency: int | None = None

    def __post_init__(self) -> None:
        if self.concurrency is not None:
            check_int("concurrency", self.concurrency, 1)

    def __str__(self) -> str:
        return "all at once" if self.concurrency is None else f"{self.concurrency} at a time"


AT_ONCE = Load()
