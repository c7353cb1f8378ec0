"""What the benchmark's tests share."""

from ..stepllm.bench import Timing, Workload

SMALL = Workload(num_requests=6, prompt_len=(4, 12), output_len=(3, 9))
SHARED = Workload(num_requests=4, prompt_len=(8, 8), output_len=(4, 4), shared_len=32)


def known_timings():
    """Two answers, and one that ended early."""
    return [
        Timing(10, 3, 0, chunk_times=[1, 2, 5], finished=5, output_tokens=3, cached_tokens=0),
        Timing(30, 5, 1, chunk_times=[4, 8], finished=8, output_tokens=5, cached_tokens=10),
        Timing(10, 9, 0, chunk_times=[0.1, 10], finished=10, output_tokens=2),
    ]
