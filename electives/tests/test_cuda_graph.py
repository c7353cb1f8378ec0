"""Buckets, buffers and padding. On a CPU a replay is a plain call, and all the rest is the same."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from ..stepllm import LLM, TINY, SamplingParams
from ..stepllm import llm as llm_module
from ..stepllm.engine_config import EngineConfig
from ..stepllm.execution import defaults
from ..stepllm.execution.cuda_graph import bucket_sizes, pad_into, pick_bucket, static_buffers
from ..stepllm.execution.worker import Worker
from ..stepllm.kernels import backends
from ..stepllm.model.batch import Batch, indices
from ..stepllm.model.model_config import read_config
from ..stepllm.scheduling.plan import BlockMoves

SCRATCH = 9


@pytest.mark.parametrize("largest", [1, 3, 8, 16, 20, 256])
def test_the_largest_batch_has_a_bucket_and_no_batch_is_padded_far(largest):
    buckets = bucket_sizes(largest)
    assert buckets == sorted(set(buckets)) and buckets[-1] == largest
    assert all(any(n <= size < n + min(n, 16) for size in buckets) for n in range(1, largest + 1))


@pytest.mark.parametrize("count, size", [(1, 1), (3, 4), (4, 4), (5, 8), (20, 20), (21, None)])
def test_a_batch_takes_the_smallest_bucket_that_holds_it(count, size):
    assert pick_bucket([1, 2, 4, 8, 16, 20], count) == size


@pytest.mark.parametrize("expert_layers", [frozenset(), frozenset([1])])
def test_a_model_that_loops_over_its_experts_is_not_recorded(monkeypatch, expert_layers):
    pytest.importorskip("triton")
    monkeypatch.setattr(backends, "triton_needs", lambda *_: [])
    model = replace(read_config(TINY), expert_layers=expert_layers)
    backend = backends.pick_backend(EngineConfig(), model, torch.device("cuda:0"), torch.float16)
    assert backend.recordable == (not expert_layers)


def decode_batch(tables, position, wanted=None):
    count = len(tables)
    return Batch(
        token_ids=indices([50 + row for row in range(count)]),
        positions=indices([position] * count),
        query_starts=torch.arange(count + 1),
        logit_rows=indices(list(range(count)) if wanted is None else wanted),
        slots=indices([table[position // 4] * 4 + position % 4 for table in tables]),
        seq_lens=indices([position + 1] * count),
        block_tables=indices(tables).int(),
    )


def test_padding_is_in_place_and_leaves_nothing_of_the_batch_before():
    buffers = static_buffers(4, torch.full((8, 3), 77), max_logits=8)
    recorded = Batch(**vars(buffers))  # the same tensors, as a graph holds them
    pad_into(buffers, decode_batch([[1, 2], [3, 4], [5, 6], [7, 8]], position=6), SCRATCH, 4)
    assert recorded.block_tables.tolist() == [[n, n + 1, SCRATCH] for n in (1, 3, 5, 7)]
    pad_into(buffers, decode_batch([[2], [0], [5]], position=1), SCRATCH, 4)
    assert recorded.token_ids.tolist() == [50, 51, 52, 0]
    assert recorded.positions.tolist() == [1, 1, 1, 0]
    assert recorded.slots.tolist() == [9, 1, 21, SCRATCH * 4]
    assert recorded.seq_lens.tolist() == [2, 2, 2, 1]
    assert recorded.query_starts.tolist() == [0, 1, 2, 3, 4]  # flash-attn takes no empty request
    assert recorded.block_tables.tolist() == [[n, SCRATCH, SCRATCH] for n in (2, 0, 5, SCRATCH)]


def make_llm(graphs, **options):
    defaults = {"block_size": 4, "max_kv_tokens": 256, "max_num_seqs": 8, "max_model_len": 32}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "uses_graphs", graphs)
        llm = LLM(device="cpu", attention_backend="reference", **defaults | options)
    llm.engine.runner.worker.cache.pool.fill_(torch.nan)
    return llm


def answers(llm):
    prompts = [list(range(40 + n, 42 + 3 * n)) for n in range(5)]
    params = [SamplingParams(seed=n, max_tokens=4 + 2 * n, ignore_eos=True) for n in range(4)]
    params.append(SamplingParams(seed=4, n=2, max_tokens=6, ignore_eos=True))
    results = llm.generate(prompts, params, use_tqdm=False)
    return [output.token_ids for result in results for output in result.outputs]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_batched_tokens": 3},
        {"max_kv_tokens": 40, "preemption_mode": "swap"},
        {"max_model_len": 13},  # reached, in a last block that is not full
    ],
)
def test_padded_steps_give_the_tokens_of_plain_ones(options):
    assert answers(make_llm(True, **options)) == answers(make_llm(False, **options))


def test_one_token_pieces_of_a_prompt_are_scored_in_replayed_steps_as_in_one_plain_step():
    def scores(llm):
        params = SamplingParams(max_tokens=8, ignore_eos=True, prompt_logprobs=0)
        result = llm.generate([[1], [2], [3, 4, 5, 6, 7]], params, use_tqdm=False)[-1]
        return {i: e.logprob for row in result.prompt_logprobs[1:] for i, e in row.items()}

    padded = make_llm(True, max_num_batched_tokens=3)  # Two answers leave the prompt one token.
    assert list(expected := scores(make_llm(False))) == [4, 5, 6, 7]
    assert scores(padded) == pytest.approx(expected, abs=1e-3)


def test_padding_writes_only_to_a_block_that_the_scheduler_does_not_have():
    llm = make_llm(True)
    worker = llm.engine.runner.worker
    worker.forward(decode_batch([[3], [1], [2]], position=0), BlockMoves())
    written = worker.cache.pool.isfinite().any(dim=(0, 1, 4, 5)).nonzero().tolist()
    assert written == [[1, 0], [2, 0], [3, 0], [llm.engine.scheduler.kv.pool.num_blocks, 0]]


@pytest.mark.parametrize("wanted", [[0, 1, 2], [1], []])
def test_only_the_wanted_logits_come_back_and_the_next_replay_spares_them(wanted):
    padded, plain = (make_llm(graphs).engine.runner.worker for graphs in (True, False))
    batch = decode_batch([[3], [1], [2]], position=0, wanted=wanted)
    logits = padded.forward(batch, BlockMoves())
    padded.forward(decode_batch([[3], [1], [2]], position=1), BlockMoves())
    torch.testing.assert_close(logits, plain.forward(batch, BlockMoves()), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "gib, options, expected",
    [
        (80, {}, (256, 8192)),
        (15, {}, (128, 2048)),
        (6, {}, (32, 512)),
        (80, {"max_num_seqs": 8}, (8, 8192)),
        (80, {"gpu_memory_utilization": 0.2}, (128, 2048)),
        (80, {"max_kv_tokens": 17 * 2**21}, (32, 512)),  # 68 GiB
        (80, {"attention_backend": "reference"}, (32, 512)),
    ],
)
def test_slots_and_budget_follow_the_memory_that_a_gpu_has_to_spare(
    gib, options, expected, monkeypatch
):
    monkeypatch.setattr(defaults, "pick_device", lambda name: torch.device("cuda", 0))
    monkeypatch.setattr(defaults, "triton_needs", lambda device, dtype: [])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (gib * 2**30, gib * 2**30))
    monkeypatch.setattr(llm_module, "Engine", lambda config: Mock(config=config))
    config = LLM(dtype="float16", **options).engine.config
    assert (config.max_num_seqs, config.max_num_batched_tokens) == expected
