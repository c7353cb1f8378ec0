"""The engine counts its own work. Counts are the same on every machine, which seconds are not."""

from dataclasses import dataclass

from .plan import BlockMoves


@dataclass
class Stats:
    """Totals since the engine was built."""

    forward_calls: int = 0
    computed_tokens: int = 0  # rows that went through the model, wasted ones included
    generated_tokens: int = 0
    preemptions: int = 0
    swap_outs: int = 0  # preemptions that kept their cache
    cached_tokens: int = 0  # taken from the prefix cache instead of being computed
    peak_kv_tokens: int = 0  # the most cache that was reserved at once
    kv_used_sum: int = 0  # these two add up over steps
    kv_reserved_sum: int = 0

    @property
    def kv_utilization(self) -> float:
        """The share of reserved cache that held a real token, across all steps."""
        return self.kv_used_sum / max(self.kv_reserved_sum, 1)

    def add_step(self, step: "StepTrace") -> None:
        self.forward_calls += 1
        self.computed_tokens += sum(step.computed.values())
        self.generated_tokens += sum(step.generated.values())
        self.preemptions += len(step.preempted)
        self.swap_outs += len(step.swapped_out)
        self.cached_tokens += step.cached_tokens
        self.peak_kv_tokens = max(self.peak_kv_tokens, step.kv_reserved)
        self.kv_used_sum += step.kv_used
        self.kv_reserved_sum += step.kv_reserved


@dataclass
class StepTrace:
    """One forward call, as `LLM(trace=True)` records it. Keys are `Request.name`."""

    seconds: float
    computed: dict[str, int]  # how many of each request's tokens went through the model
    generated: dict[str, int]  # how many tokens each gained
    kv_used: int  # tokens in the cache
    kv_reserved: int  # tokens it had set room aside for
    preempted: list[str]
    swapped_out: list[str]
    cached_tokens: int
    moves: BlockMoves
    block_tables: dict[str, list[int]]  # of every running request
