"""`race --scaling`: how time and memory grow with the work. Each measurement names its model."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from os import environ
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from torch.nn.functional import scaled_dot_product_attention

from phase8_serving.stepllm import LLM, TINY, SamplingParams
from phase8_serving.stepllm.batch import Batch
from phase8_serving.stepllm.bench import WORKLOADS, HttpDriver, Load, Workload
from phase8_serving.stepllm.cpu.layers import NumbaKVCache
from phase8_serving.stepllm.kv_cache import KVCache
from phase8_serving.stepllm.model_config import read_config
from phase8_serving.stepllm.request import Sample

from ..phases import ROOT
from .entrants import our_server
from .isolate import in_fresh_process, thread_settings
from .limit import fastest
from .shapes import write_qwen3_shape

Figures = dict[str, float]
MIB = 2**20


def step_times(llm: LLM, steps: int) -> tuple[float, float]:
    """The median seconds of a step inside the model, and outside it."""
    inside: list[float] = []
    worker: Any = llm.engine.runner.worker
    forward = worker.forward

    def timed(*args: Any) -> Any:
        start = time.perf_counter()
        logits = forward(*args)
        inside.append(time.perf_counter() - start)
        return logits

    worker.forward = timed
    outside = [fastest(llm.engine.step, 1) - inside[-1] for _ in range(steps)]
    worker.forward = forward
    return median(inside), median(outside)


def queue(folder: Path, threads: int) -> Figures:
    """time per step outside the model, on the bundled model with 8 slots"""
    figures = {}
    for length in 100, 1_000, 10_000:
        llm = LLM(max_num_seqs=8, device="cpu")
        for i, job in enumerate(Workload(length, (8, 40), (20, 60)).jobs(256)):
            params = SamplingParams(temperature=0, max_tokens=job.max_tokens, ignore_eos=True)
            llm.engine.add_request(str(i), job.prompt_token_ids, params)
        figures[f"{length:,} queued, microseconds"] = step_times(llm, 300)[1] * 1e6
    return figures


def prefill_attention(folder: Path, threads: int) -> Figures:
    """one layer's attention over a whole prompt"""
    figures = {}
    for length in 400, 4_000:
        for name in "reference", "numba", "sdpa":
            seconds, extra = in_fresh_process(threads, attend_once, folder, name, length)
            figures[f"{length:,} tokens, {name}, ms"] = seconds * 1e3
            figures[f"{length:,} tokens, {name}, extra MiB"] = extra / MIB
    return figures


def attend_once(folder: Path, name: str, length: int) -> tuple[float, int]:
    config = read_config(folder)
    cache = (NumbaKVCache if name == "numba" else KVCache)(config, 16, length // 16, 0)
    cache.pool[0].zero_()  # the cache itself is not extra

    def work(count: int) -> Callable[[], object]:
        q = torch.randn(count, config.num_heads, config.head_dim)
        k, v = torch.randn(2, count, config.num_kv_heads, config.head_dim)
        if name == "sdpa":
            q, k, v = (x.transpose(0, 1).contiguous()[None] for x in (q, k, v))
            return lambda: scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        rows, ends = torch.arange(count), torch.tensor([0, count])
        table = torch.arange(count // 16, dtype=torch.int32)[None]
        return lambda: cache.attend(
            0, q, k, v, Batch(rows, rows, ends, rows, rows, ends[1:], table)
        )

    work(32)()
    attend, before = work(length), reset_peak_memory()
    attend()
    extra = peak_memory() - before
    return fastest(attend, 5 if length > 1000 else 50), extra


def peak_memory() -> int:
    """The most resident memory that this process has had, in bytes."""
    status = Path("/proc/self/status")
    if not status.exists():
        raise ValueError("measuring peak memory needs Linux")
    return int(status.read_text(encoding="utf-8").partition("VmHWM:")[2].split()[0]) * 1024


def reset_peak_memory() -> int:
    peak_memory()
    Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")
    return peak_memory()


def text(folder: Path, threads: int) -> Figures:
    """cost per token with stop strings and penalties"""
    llm, figures = LLM(folder, device="cpu"), {}
    story = llm.tokenizer.encode("The panda said 你好 🐼 and went home to sleep.\n" * 200)
    stop = ["The end.", "\n\nUser:", "sleep.\nThe fox"]
    params = SamplingParams(max_tokens=None, stop=stop, repetition_penalty=1.1, presence_penalty=1)

    def append(length: int) -> None:
        request = llm.engine.new_request("a", story[:1], params)
        for token_id in story[:length]:
            request.append(Sample(token_id))

    for length in 100, 1_000:
        seconds = fastest(lambda length=length: append(length), 20)  # type: ignore[misc]
        figures[f"{length:,} tokens, decoding and stops, microseconds"] = seconds / length * 1e6
    return figures


def top_p(folder: Path, threads: int) -> Figures:
    """32 requests at Qwen3-0.6B's shape, whose random weights give top-p its hardest case"""
    with tempfile.TemporaryDirectory() as scratch:
        llm = LLM(write_qwen3_shape(Path(scratch)), device="cpu", max_num_batched_tokens=2048)
    for i, job in enumerate(
        Workload(32, (32, 32), (1, 1)).jobs(llm.engine.model_config.vocab_size)
    ):
        params = SamplingParams(temperature=0.6, top_p=0.9, max_tokens=32)
        llm.engine.add_request(str(i), job.prompt_token_ids, params)
    llm.engine.step()
    inside, outside = step_times(llm, 20)
    return {
        "the model, ms": inside * 1e3,
        "sampling and all else, ms": outside * 1e3,
        "per cent of a step": 100 * outside / (inside + outside),
    }


def server_memory(folder: Path, threads: int) -> Figures:
    """the server's resident memory on the bundled model, 32 clients at a time"""
    figures = {}
    with our_server(TINY) as (url, pid):
        driver = HttpDriver(url, read_config(TINY).vocab_size)
        for done in range(2_000, 10_001, 2_000):
            run = driver.run(Workload(2_000, (8, 64), (4, 16)), Load(concurrency=32), seed=done)
            if run.failures:
                raise ValueError(f"requests failed: {dict(run.failures)}")
            figures[f"after {done:,} requests, MiB"] = psutil.Process(pid).memory_info().rss / MIB
    return figures


# Whole programs, so that each pays for its own imports and for nobody else's.
PROGRAMS = {
    "stepllm": """
from phase8_serving.stepllm import LLM, SamplingParams
llm = LLM(folder, device="cpu")
params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
llm.generate([list(range(64))], params, use_tqdm=False)
""",
    "transformers": """
import torch, transformers
transformers.AutoTokenizer.from_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
model.generate(torch.arange(64)[None], min_new_tokens=count, max_new_tokens=count, do_sample=False)
""",
}


def run_program(name: str, folder: Path, threads: int, count: int) -> tuple[float, int]:
    """Seconds from starting Python until `count` tokens are there, and the peak memory."""
    report = "print(time.time(), open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    script = f"import time\nfolder, count = {str(folder)!r}, {count}{PROGRAMS[name]}{report}"
    peak_memory()
    start, settings = time.time(), environ | thread_settings(threads)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=settings, capture_output=True, check=True
    )
    end, kibibytes = done.stdout.split()[-2:]
    return float(end) - start, int(kibibytes) * 1024


def start_up(folder: Path, threads: int) -> Figures:
    """a new process: time to its first token, and its peak memory over 64 tokens in and 64 out"""
    figures = {}
    for name in PROGRAMS:
        figures[f"{name}, peak MiB"] = run_program(name, folder, threads, 64)[1] / MIB
        seconds = [run_program(name, folder, threads, 1)[0] for _ in range(3)]
        figures[f"{name}, seconds to the first token"] = median(seconds)
    return figures


def laptop(folder: Path, threads: int) -> Figures:
    """Qwen3-0.6B's shape with the default settings, with the whole KV cache in use"""
    with tempfile.TemporaryDirectory() as scratch:
        peak = in_fresh_process(threads, fill_the_cache, write_qwen3_shape(Path(scratch)))
    return {"peak MiB": peak / MIB}


def fill_the_cache(folder: Path) -> int:
    llm = LLM(folder, device="cpu")
    llm.engine.runner.worker.cache.pool.zero_()
    prompts = [job.prompt_token_ids[:32] for job in WORKLOADS["mixed"].jobs(1000)]
    llm.generate(prompts, SamplingParams(top_p=0.9, max_tokens=4), use_tqdm=False)
    return peak_memory()


PASSAGE = (
    "The lighthouse stood on a rock two miles from the shore. Its keeper climbed the stairs every "
    "evening to light the lamp, and every morning he wrote the weather in a book. In thirty years "
    "he missed only one night, when a storm broke the glass and he had to hold a lantern instead."
)


def speculation(folder: Path, threads: int) -> Figures:
    """one request that asks the model to repeat a passage"""
    figures, answers = {}, []
    chat = [{"role": "user", "content": f"Repeat this passage word for word:\n\n{PASSAGE}"}]
    for name, drafter in ("plain", None), ("n-gram", "ngram"):
        llm = LLM(folder, device="cpu", speculative_model=drafter, enable_prefix_caching=False)
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            (result,) = llm.chat(chat, SamplingParams(temperature=0, max_tokens=64), use_tqdm=False)
            seconds.append(time.perf_counter() - start)
        answers.append(result.outputs[0].token_ids)
        figures[f"{name}, tokens a second"] = len(answers[-1]) / median(seconds)
        figures[f"{name}, tokens a step"] = llm.stats.generated_tokens / llm.stats.forward_calls
    if answers[0] != answers[1]:
        raise ValueError("speculation changed the answer")
    return figures


MEASUREMENTS: dict[str, Callable[[Path, int], Figures]] = {
    measurement.__name__: measurement
    for measurement in (
        queue, prefill_attention, text, top_p, server_memory, start_up, laptop, speculation
    )
}  # fmt: skip
