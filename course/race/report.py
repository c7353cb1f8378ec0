"""The race's results as a table."""

from statistics import median

from .entrants import OURS
from .limit import Rates

Speeds = dict[str, dict[str, list[float]]]  # workload -> entrant -> tokens a second in each round


def spread(rounds: list[float]) -> str:
    return f"{min(rounds):,.1f} to {max(rounds):,.1f}"


def table(
    speeds: Speeds, limits: dict[str, float], each_round: dict[str, list[float]], rates: Rates
) -> str:
    """An entrant counts by its median round, and the machine's limit by its best."""
    lines = [
        f"This machine reads {rates.bytes_per_second / 1e9:.1f} GB/s and multiplies matrices at "
        f"{rates.flops_per_second / 1e9:.0f} GFLOP/s in float32."
    ]
    for workload, entrants in speeds.items():
        ours = median(entrants[OURS])
        lines.append(f"\n{workload:24}{'tokens/s':>10}{'range':>20}{f'{OURS} is':>13}")
        for name, rounds in entrants.items():
            ratio = "" if name == OURS else f"{ours / median(rounds):.2f}x"
            lines.append(f"  {name:22}{median(rounds):>10,.1f}{spread(rounds):>20}{ratio:>13}")
        limit, label = limits[workload], "the machine's limit"
        limit_range = spread(each_round[workload])
        lines.append(f"  {label:22}{limit:>10,.1f}{limit_range:>20}{ours / limit:>13.0%}")
    return "\n".join(lines)
