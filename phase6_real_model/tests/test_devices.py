"""Fitting a model to the machine: its device, its precision, and the size of its cache."""

import shutil

import pytest
import torch

from ..stepllm import TINY, SamplingParams, load_model
from ..stepllm.common.device import pick_device, pick_dtype
from ..stepllm.execution import memory
from .helpers import (
    PROMPTS,
    answers,
    assert_greedy,
    assert_no_memory_held,
    exactly,
    make_llm,
    oracle_logits,
)
from .models import TABLE, assert_refused, copy_of_tiny, edit_json, rewrite_weights

BLOCK_BYTES = 16 * 2 * 4 * 4 * 32 * 4  # 16 tokens of the bundled model, in float32


@pytest.fixture
def folder(tmp_path):
    return copy_of_tiny(tmp_path)


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_auto_dtype_is_float32_on_a_cpu_and_the_checkpoints_on_a_gpu(folder, key):
    edit_json(folder / "config.json", drop={"dtype", "torch_dtype"} - {key}, **{key: "float16"})
    stored = load_model(folder).config.dtype
    assert pick_dtype("auto", torch.device("cpu"), stored) == torch.float32
    assert pick_dtype("auto", torch.device("cuda"), stored) == torch.float16


def test_a_gpu_without_bfloat16_gets_float16_and_refuses_bfloat16(monkeypatch):
    cards = {0: (7, 5), 1: (8, 0)}
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: cards[device.index])
    t4, a100 = torch.device("cuda:0"), torch.device("cuda:1")
    assert pick_dtype("auto", t4, torch.bfloat16) == torch.float16
    assert pick_dtype("auto", t4, torch.float32) == torch.float32
    assert pick_dtype("auto", a100, torch.bfloat16) == torch.bfloat16
    with pytest.raises(ValueError, match="bfloat16.*cuda:0 has 7.5: use 'float16'"):
        pick_dtype("bfloat16", t4, torch.bfloat16)


def pretend_gpu(monkeypatch, card, builds):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_arch_list", builds.split)


@pytest.mark.parametrize(
    ("card", "builds"),
    [
        ((7, 5), "sm_75 sm_80"),
        ((8, 9), "sm_75 sm_86 sm_90"),
        ((10, 3), "sm_90a sm_100"),
        ((12, 0), "sm_90 compute_90"),
        ((9, 4), "gfx90a gfx942"),
    ],
)
def test_gpu_that_torch_has_kernels_for_is_taken(monkeypatch, card, builds):
    pretend_gpu(monkeypatch, card, builds)
    assert pick_device("auto") == pick_device("cuda") == torch.device("cuda:0")


@pytest.mark.parametrize(
    ("card", "builds"),
    [((6, 1), "sm_75 sm_120 compute_120"), ((7, 0), "sm_75 sm_80"), ((12, 0), "sm_80 sm_90")],
)
def test_gpu_that_is_too_old_or_too_new_for_torch_gives_way_to_the_cpu(monkeypatch, card, builds):
    pretend_gpu(monkeypatch, card, builds)
    reason = f"no kernels for cuda:0.*{card[0]}.{card[1]}"
    with pytest.warns(UserWarning, match=f"using the CPU.*{reason}"):
        assert pick_device("auto") == torch.device("cpu")
    with pytest.raises(ValueError, match=reason):
        pick_device("cuda")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_arithmetic_stays_close(dtype):
    (result,) = make_llm(dtype=dtype).generate(PROMPTS[1], exactly(4, logprobs=0), use_tqdm=False)
    (output,) = result.outputs
    expected = oracle_logits(result.prompt_token_ids, output.token_ids).log_softmax(dim=-1)
    for token_id, reported, row in zip(output.token_ids, output.logprobs, expected, strict=True):
        assert reported[token_id].logprob == pytest.approx(row.max().item(), abs=0.3)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_p": 0.9, "n": 2}, {"logprobs": 2}])
def test_float16_overflow_is_an_error_for_that_request_alone(folder, options):
    edit_json(folder / "config.json", tie_word_embeddings=False)

    def overflow_at_token_0(weights):
        weights["lm_head.weight"] = weights[TABLE].clone()
        weights[TABLE][0] = 1e5

    rewrite_weights(folder, overflow_at_token_0)
    llm, params = make_llm(folder, dtype="float16"), SamplingParams(max_tokens=3, seed=1, **options)
    with pytest.warns(UserWarning, match="NaN or infinite.*float32"):
        bad, good = llm.generate([[5, 0], PROMPTS[0]], params, use_tqdm=False)
    assert "float16" in bad.error and good.error is None
    assert all((o.token_ids, o.finish_reason) == ([], "error") for o in bad.outputs)
    assert llm.stats.generated_tokens == 3 * params.n
    assert_no_memory_held(llm)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_gives_the_same_answers():
    llm = make_llm(device="cuda", dtype="float32")
    for result in llm.generate(PROMPTS, exactly(16), use_tqdm=False):
        assert_greedy(result)


def test_the_programs_default_device_changes_no_answer():
    params = SamplingParams(seed=1, max_tokens=4, top_k=9, top_p=0.9, presence_penalty=1)
    expected = answers(make_llm(), PROMPTS, params)
    with torch.device("meta"):
        assert answers(make_llm(), PROMPTS, params) == expected


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({}, 10),
        ({"dtype": "bfloat16"}, 21),
        ({"block_size": 32}, 5),
        ({"max_num_seqs": 2}, 6),  # no more than every slot can use
        ({"max_kv_tokens": 1600}, 100),  # the user's word goes
    ],
)
def test_cache_has_the_blocks_that_are_needed_and_fit(monkeypatch, options, blocks):
    monkeypatch.setattr(memory, "CPU_CACHE_BYTES", BLOCK_BYTES * 21 // 2)
    engine = make_llm(load_format="dummy", max_model_len=40, **options).engine
    assert engine.runner.max_kv_tokens == blocks * engine.config.block_size


def test_memory_too_small_for_one_block_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "CPU_CACHE_BYTES", BLOCK_BYTES - 1)
    assert_refused("tiny", f"no room.*{BLOCK_BYTES}", load_format="dummy")


def test_dummy_weights_need_only_a_config_and_are_repeatable(tmp_path):
    shutil.copy(TINY / "config.json", tmp_path)
    first, again = (make_llm(tmp_path, load_format="dummy") for _ in range(2))
    assert answers(first, [[1, 2]], exactly(3)) == answers(again, [[1, 2]], exactly(3))
    with pytest.raises(ValueError, match="no tokenizer.json"):
        answers(first, "text", exactly(3))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "tpu"),
        ("device", "cuda:99"),
        ("dtype", "int8"),
        ("load_format", "pickle"),
        ("gpu_memory_utilization", 1.5),
    ],
)
def test_bad_option_is_refused_by_name(name, value):
    assert_refused("tiny", f"{name}.*{value}", **{name: value})
