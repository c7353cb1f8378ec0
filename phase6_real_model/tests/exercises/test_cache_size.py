"""The cache has as many blocks as the settings ask for, if they fit."""

from dataclasses import replace

import pytest
import torch

from ...stepllm import TINY
from ...stepllm.engine_config import EngineConfig
from ...stepllm.execution import memory
from ...stepllm.loading.loader import empty_model
from ...stepllm.model import kv_cache
from ...stepllm.model.model_config import read_config
from ..helpers import SEED

SHAPE = {"num_layers": 3, "num_heads": 6, "num_kv_heads": 2, "head_dim": 10, "max_positions": 50}
BLOCK_BYTES = 3360  # 7 tokens of that shape, in float32
GPU = torch.device("cuda:1")


@pytest.fixture(scope="module")
def model():
    return empty_model(replace(read_config(TINY), **SHAPE))


@pytest.fixture
def count(model, monkeypatch):
    """The number of blocks, when the CPU has so many bytes to spare."""

    def count(spare, dtype=torch.float32, device="cpu", **options):
        monkeypatch.setattr(memory, "CPU_CACHE_BYTES", spare)
        config = EngineConfig(block_size=7, **options)
        return memory.count_blocks(config, model, torch.device(device), dtype)

    return count


@pytest.fixture
def gpu(model, monkeypatch):
    """A pretended GPU. Set its "spare" bytes, and find in "given" what it was measured with."""
    gpu = {}

    def reserve(option, *shape, dtype, device, pin_memory=False):
        pool = torch.empty(shape, dtype=dtype, device="meta")
        pool.meant_for = device
        return pool

    def spare_gpu_bytes(config, model, scratch):
        gpu["given"] = config, model, scratch
        return gpu["spare"]

    monkeypatch.setattr(kv_cache, "reserve", reserve)
    monkeypatch.setattr(memory, "spare_gpu_bytes", spare_gpu_bytes)
    return gpu


@pytest.mark.parametrize("blocks", [1, 2, 3 + SEED % 200])
def test_only_whole_blocks_count_and_an_exact_fit_is_a_fit(count, blocks):
    assert count(blocks * BLOCK_BYTES) == blocks
    assert count((blocks + 1) * BLOCK_BYTES - 1) == blocks


def test_ample_memory_gives_every_request_its_whole_context_and_no_more(count):
    assert count(2**40, max_num_seqs=3) == 24
    assert count(2**40, max_num_seqs=5, max_model_len=14) == 10


def test_max_kv_tokens_is_obeyed_whether_it_is_small_or_large(count):
    assert count(5 * BLOCK_BYTES, max_kv_tokens=20) == 2
    assert count(5 * BLOCK_BYTES, max_kv_tokens=7000) == 1000


def test_swap_space_takes_nothing_from_the_cache(count):
    assert count(5 * BLOCK_BYTES, preemption_mode="swap", max_swap_tokens=70) == 5


@pytest.mark.parametrize("spare", [0, BLOCK_BYTES // 2 - 1])
def test_refusal_gives_a_blocks_bytes_in_the_dtype_asked_for(count, spare):
    with pytest.raises(ValueError, match="no room.*1,?680"):
        count(spare, torch.float16)


def test_a_gpu_is_measured_with_a_cache_of_one_block(count, gpu, model):
    gpu["spare"] = 9 * BLOCK_BYTES + 5
    assert count(BLOCK_BYTES, torch.bfloat16, GPU, gpu_memory_utilization=0.5) == 18
    config, measured, scratch = gpu["given"]
    assert config.gpu_memory_utilization == 0.5 and measured is model
    assert (scratch.pool.nbytes, scratch.pool.dtype) == (BLOCK_BYTES // 2, torch.bfloat16)
    assert torch.device(scratch.pool.meant_for) == GPU


def test_a_roomy_gpu_gets_no_more_than_the_settings_ask_for(count, gpu):
    gpu["spare"] = 2**40
    assert count(0, device=GPU, max_num_seqs=3) == 24


@pytest.mark.parametrize("spare", [-(2**30), 0, BLOCK_BYTES - 1])
def test_a_gpu_that_is_full_or_over_its_share_is_refused(count, gpu, spare):
    gpu["spare"] = spare
    with pytest.raises(ValueError, match="no room.*3,?360"):
        count(2**40, device=GPU)
