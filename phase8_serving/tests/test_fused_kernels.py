import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from ..stepllm import filters
from ..stepllm.cpu import top_p
from ..stepllm.cpu.fused_kernels import normalize, rms_norm, swiglu
from ..stepllm.cpu.linear import BAND, ROWS, linear, pack
from .helpers import PROMPTS, SamplingParams, answers, exactly, make_llm, random_tensor


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16])
@pytest.mark.parametrize("outputs", [1, 64, 100])
def test_the_packed_product_equals_pytorchs_for_any_number_of_rows(dtype, outputs):
    weight, bias = random_tensor(outputs, 37).to(dtype), random_tensor(outputs, seed=1)
    for rows in *range(2 * ROWS), BAND + 1:
        x = random_tensor(rows, 37, seed=rows)
        ours = torch.from_numpy(linear(x.numpy(), pack(weight, bias)))
        torch.testing.assert_close(ours, x @ weight.float().T + bias, atol=1e-4, rtol=0)


def test_16_bit_weights_stay_16_bit():
    panels, _ = pack(random_tensor(128, 32).bfloat16())
    assert panels.nbytes == 128 * 32 * 2


def test_a_rows_result_does_not_depend_on_its_neighbours():
    x, layer = random_tensor(11, 96).numpy(), pack(random_tensor(64, 96, seed=1).bfloat16())
    alone = np.concatenate([linear(row[None], layer) for row in x])
    np.testing.assert_allclose(linear(x, layer), alone, atol=1e-5)


def test_the_norm_equals_pytorchs():
    x, weight = random_tensor(5, 70) / 10, random_tensor(70, seed=1)
    ours = torch.from_numpy(rms_norm(x.numpy(), weight.numpy(), 1e-2))
    torch.testing.assert_close(ours, functional.rms_norm(x, [70], weight, 1e-2))


def test_the_norm_can_overwrite_its_input():
    x, weight = random_tensor(70), random_tensor(70, seed=1)
    expected = functional.rms_norm(x, [70], weight, 1e-6)
    normalize(x.numpy(), weight.numpy(), 1e-6, x.numpy())
    torch.testing.assert_close(x, expected)


def test_swiglu_equals_pytorchs_even_for_huge_gates():
    gate, up = random_tensor(5, 70) * 4, random_tensor(5, 70, seed=1)
    gate[0, :2] = torch.tensor([-1e4, 1e4])
    ours = torch.from_numpy(swiglu(torch.cat([gate, up], dim=1).numpy()))
    torch.testing.assert_close(ours, functional.silu(gate) * up, atol=1e-5, rtol=1e-5)


def test_top_p_by_search_keeps_the_same_tokens_as_top_p_by_sorting():
    probs = (random_tensor(7, 300) * 3).exp()
    probs[5] = 1  # all tied
    probs[6, 10:] = 0  # after top-k
    shares = [0, 1e-9, 0.3, 0.9, 1, 0.5, 0.8]
    expected = probs.clone()
    filters.keep_top_p(expected, shares)
    top_p.keep_top_p(probs, shares)
    assert torch.equal(probs, expected)


def test_seeded_samples_are_those_of_the_reference_path():
    params = SamplingParams(seed=3, temperature=1.3, top_p=0.9, max_tokens=24)
    expected = answers(make_llm(attention_backend="reference"), PROMPTS, params)
    assert answers(make_llm(), PROMPTS, params) == expected


def test_a_second_process_loads_the_kernels_from_disk_and_keeps_torchs_thread_count():
    answers(make_llm(), PROMPTS, exactly(2))
    package = __package__.rpartition(".")[0]
    script = (
        f"import torch; from {package}.stepllm import LLM; torch.set_num_threads(1)\n"
        "LLM(device='cpu').generate('Once', use_tqdm=False); print(torch.get_num_threads())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[__package__.count(".") + 1],
        env=os.environ | {"NUMBA_NUM_THREADS": "2"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Compiling" not in done.stderr
    assert done.stdout.split() == ["1"]
