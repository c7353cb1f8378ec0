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
from ..stepllm.engine_config import EngineConfig
from ..stepllm.kernels import backends
from ..stepllm.kernels.backends import flash_attn_needs, pick_backend
from ..stepllm.loading.loader import empty_model
from ..stepllm.model.batch import Batch, indices
from ..stepllm.model.model_config import read_config
from ..stepllm.quantization.rounding import quantize

if HAS_TRITON := find_spec("triton"):
    import triton

pytestmark = [
    pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed"),
    pytest.mark.skipif(
        "TRITON_INTERPRET" in os.environ, reason="this process has Triton's interpreter switched on"
    ),
]
slow = pytest.mark.skipif(os.environ.get("STEPLLM_SLOW") != "1", reason="slow: set STEPLLM_SLOW=1")

# The KiB of shared memory that a program may have. A T4 has 64, and we want room to spare.
SHARED = {75: 48, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def interpret(file):
    """Triton reads the variable once, when it is imported, so this takes a process of its own."""
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--noconftest", Path(__file__).with_name(file)],
        env=os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr


def test_the_kernels_and_the_engine_pass_their_tests_under_the_interpreter():
    interpret("test_triton_kernels.py")


def test_a_t4_gets_triton_but_not_flash_attn_and_an_older_card_gets_neither(monkeypatch):
    monkeypatch.setattr(backends, "launcher_needs", list)
    where = torch.device("cuda:0"), torch.float16
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert pick_backend(EngineConfig(), read_config(TINY), *where).name == "triton"
    assert "8.0" in next(flash_attn_needs(256, 64, *where))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    with pytest.warns(UserWarning, match="reference backend.*7.5"):
        assert pick_backend(EngineConfig(), read_config(TINY), *where).name == "reference"


@pytest.mark.parametrize(
    ("files", "cc", "lacks"),
    [
        (["gcc", "Python.h"], None, None),
        (["clang", "Python.h"], None, None),
        (["icx", "Python.h"], "icx", None),
        (["Python.h"], None, "a C compiler .gcc or clang"),
        (["gcc", "Python.h"], "icx", "a C compiler .icx"),
        (["gcc"], None, "Python's header files"),
    ],
)
def test_a_gpu_gets_triton_only_where_c_can_be_compiled(tmp_path, monkeypatch, files, cc, lacks):
    def pick(name):
        where = torch.device("cuda:0"), torch.float16
        return pick_backend(EngineConfig(attention_backend=name), read_config(TINY), *where).name

    for file in files:
        (tmp_path / file).touch(mode=0o755)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)} | ({"CC": cc} if cc else {}))
    monkeypatch.setattr(backends, "sysconfig", SimpleNamespace(get_path=lambda *_: tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    if lacks:
        with pytest.warns(UserWarning, match=f"reference backend.*{lacks}"):
            assert pick("auto") == "reference"
        with pytest.raises(ValueError, match=lacks):
            pick("triton")
    else:
        assert pick("auto") == "triton"


def test_triton_on_a_cpu_says_how_to_switch_the_interpreter_on():
    with pytest.raises(ValueError, match="needs a GPU, or .* TRITON_INTERPRET=1"):
        LLM(attention_backend="triton", device="cpu")


def compile_instead_of_launching(monkeypatch, capability):
    """Every launch now goes as far as machine code for that GPU. Returns the distinct results."""
    from triton.backends.compiler import GPUTarget

    from ..stepllm.kernels.gpu import flash_attention

    gpu = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=gpu))
    monkeypatch.setattr(flash_attention, "capability", lambda device: divmod(capability, 10))
    compiled, seen, run = set(), set(), triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        if kernel not in seen:  # forget what it has compiled for other cards
            seen.add(kernel)
            monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
        compiled.add(run(kernel, *args, warmup=True, **options))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return compiled


def model_without_values(monkeypatch, dtype, head_dim, num_layers=1):
    """Meta tensors have only shapes, so a step would fail if the host ever asked for a value."""
    meta = torch.device("meta")
    monkeypatch.setattr(Batch, "to", lambda b, _: Batch(*(t.to(meta) for t in vars(b).values())))
    shape = {"num_layers": num_layers, "num_heads": 16, "num_kv_heads": 8, "head_dim": head_dim}
    config = replace(read_config(TINY), qk_norm=dtype != torch.float32, **shape)
    model = empty_model(config).to(meta, dtype).requires_grad_(False)
    model.speeds = model.speeds.float()
    return model


def compile_all_steps(monkeypatch, capability, dtype, head_dim, name):
    """Check that the warm-up leaves nothing to compile, and that it all fits. Count the kernels."""
    compiled = compile_instead_of_launching(monkeypatch, capability)
    model = model_without_values(monkeypatch, dtype, head_dim)
    backend = backends.gpu_backend(name, torch.device("cuda:0"))
    backend.fuse(model)
    cache = backend.cache(model.config, 16, 1, 0, dtype=dtype)
    backend.warm_up(model, cache)

    warm = set(compiled)
    for requests, chunk, width in (1, 1, 1), (16, 1, 32), (255, 1, 7), (2, 5, 99), (1, 512, 48):
        tokens, each = indices([0] * requests * chunk), indices([0] * requests)
        table, starts = torch.zeros(requests, width).int(), indices([0] * (requests + 1))
        model(Batch(tokens, tokens, starts, each, tokens, each, table).to("meta"), cache)
    assert compiled == warm
    for kernel in warm:
        assert kernel.asm["cubin"] and f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED[capability] * 1024
        assert "tf32" not in kernel.asm["ptx"]
        if kernel.name.startswith("attend") and dtype == torch.bfloat16:
            assert "mma" in kernel.asm["ptx"]  # the tensor cores
    return Counter(kernel.name for kernel in warm)


@pytest.mark.parametrize(
    "capability, dtype, head_dim",
    [
        (75, torch.float16, 128),
        (80, torch.bfloat16, 128),
        (90, torch.bfloat16, 128),
        (80, torch.float32, 16),
        pytest.param(75, torch.float16, 64, marks=slow),
        pytest.param(75, torch.float16, 256, marks=slow),
        pytest.param(75, torch.float32, 64, marks=slow),
        pytest.param(75, torch.float32, 256, marks=slow),
        pytest.param(86, torch.bfloat16, 128, marks=slow),
        pytest.param(86, torch.bfloat16, 256, marks=slow),
    ],
)
def test_warming_up_compiles_all_that_any_step_needs(monkeypatch, capability, dtype, head_dim):
    kernels = compile_all_steps(monkeypatch, capability, dtype, head_dim, "triton")
    others = "merge_splits", "norm_and_rotate_heads", "rms_norm_row", "swiglu_tile", "write_token"
    assert kernels == {"attend_tile": 1 if capability == 75 else 2, **dict.fromkeys(others, 1)}


@pytest.mark.parametrize("capability, bits", [(75, 4), (80, 4), (90, 8)])
def test_the_quantized_product_compiles_once_for_any_number_of_rows(monkeypatch, capability, bits):
    from ..stepllm.kernels.gpu.quantized_linear import quantized_linear

    compiled = compile_instead_of_launching(monkeypatch, capability)
    stored = quantize(torch.ones(128, 256), bits)
    dtype = torch.float16 if capability == 75 else torch.bfloat16
    for rows in 1, 16, 33:
        quantized_linear(torch.ones(rows, 256, dtype=dtype), *stored, None)
    (kernel,) = compiled
    assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED[capability] * 1024
    assert capability == 75 or "mma" in kernel.asm["ptx"]
