"""Two ways to try GPU kernels without a GPU: interpret them, and compile them without running."""

import os
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ..stepllm import LLM, TINY
from ..stepllm.loading.loader import empty_model
from ..stepllm.model.batch import Batch, indices
from ..stepllm.model.model_config import read_config

if HAS_TRITON := find_spec("triton"):
    import triton

pytestmark = [
    pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed"),
    pytest.mark.skipif(
        "TRITON_INTERPRET" in os.environ, reason="this process has Triton's interpreter switched on"
    ),
]


def test_the_kernels_and_the_engine_pass_their_tests_under_the_interpreter():
    # Triton reads the variable once, when it is imported, so this takes a process of its own.
    here = Path(__file__).parent
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--noconftest", here / "test_triton_kernels.py"],
        env=os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr


def test_triton_on_a_cpu_says_how_to_switch_the_interpreter_on():
    with pytest.raises(ValueError, match="needs a GPU, or .* TRITON_INTERPRET=1"):
        LLM(attention_backend="triton", device="cpu")


def compile_instead_of_launching(monkeypatch, capability):
    """Every launch now goes as far as machine code for that GPU. Returns the distinct results."""
    from triton.backends.compiler import GPUTarget

    from ..stepllm.kernels.gpu import flash_attention, fused_kernels

    gpu = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=gpu))
    for kernel in (vars(flash_attention) | vars(fused_kernels)).values():
        if isinstance(kernel, triton.JITFunction):
            monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
    compiled, run = set(), triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        compiled.add(run(kernel, *args, warmup=True, **options))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return compiled


@pytest.mark.parametrize(
    "capability, dtype, head_dim",
    [(80, torch.bfloat16, 128), (90, torch.bfloat16, 128), (80, torch.float32, 16)],
)
def test_warming_up_compiles_all_that_any_step_needs(monkeypatch, capability, dtype, head_dim):
    from ..stepllm.kernels.gpu import layers

    compiled = compile_instead_of_launching(monkeypatch, capability)
    # Meta tensors have no values, so the step would fail if the host ever asked for one.
    meta = torch.device("meta")
    monkeypatch.setattr(Batch, "to", lambda b, _: Batch(*(t.to(meta) for t in vars(b).values())))
    shape = {"num_layers": 1, "num_heads": 16, "num_kv_heads": 8, "head_dim": head_dim}
    config = replace(read_config(TINY), qk_norm=dtype != torch.float32, **shape)
    model = empty_model(config).to(meta, dtype).requires_grad_(False)
    model.speeds = model.speeds.float()
    layers.fuse(model)
    cache = layers.TritonKVCache(config, 16, 1, 0, dtype=dtype)
    layers.warm_up(model, cache)

    warm = set(compiled)
    for requests, chunk, width in (1, 1, 1), (16, 1, 32), (255, 1, 7), (2, 5, 99), (1, 512, 48):
        tokens, each = indices([0] * requests * chunk), indices([0] * requests)
        table, starts = torch.zeros(requests, width).int(), indices([0] * (requests + 1))
        model(Batch(tokens, tokens, starts, each, tokens, each, table).to(meta), cache)
    assert compiled == warm
    others = "merge_splits", "norm_and_rotate_heads", "rms_norm_row", "swiglu_tile", "write_token"
    assert Counter(kernel.name for kernel in warm) == {"attend_tile": 2, **dict.fromkeys(others, 1)}
    for kernel in warm:
        assert kernel.asm["cubin"] and f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= 99 * 1024  # all that a consumer card gives a program
        assert "tf32" not in kernel.asm["ptx"]
        if kernel.name == "attend_tile" and dtype == torch.bfloat16:
            assert "mma" in kernel.asm["ptx"]  # the tensor cores
