"""The "triton_fused" backend without a GPU: its launches, and what its kernels compile to."""

import re
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..stepllm import LLM, TINY
from ..stepllm.engine_config import EngineConfig
from ..stepllm.kernels import backends
from ..stepllm.kernels.backends import gpu_backend, pick_backend
from ..stepllm.model.batch import dummy_batch
from ..stepllm.model.model_config import read_config
from . import test_triton_without_gpu as tools
from .test_triton_without_gpu import slow

GPU = torch.device("cuda:0")


def needs_the_compiler(test):
    for mark in tools.pytestmark:
        test = mark(test)
    return test


def test_the_backend_says_what_it_lacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ValueError, match="triton_fused backend needs the triton package"):
        LLM(attention_backend="triton_fused", device="cpu")


@needs_the_compiler
@pytest.mark.parametrize("asked, given", [("auto", "triton"), ("triton_fused", "triton_fused")])
def test_the_backend_is_used_only_when_it_is_named(monkeypatch, asked, given):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(backends, "launcher_needs", list)
    config = EngineConfig(attention_backend=asked)
    assert pick_backend(config, read_config(TINY), GPU, torch.bfloat16).name == given


@needs_the_compiler
def test_the_kernels_and_the_engine_pass_their_tests_under_the_interpreter():
    tools.interpret("test_triton_fusion_kernels.py")


def launches(monkeypatch, name, num_layers):
    """Triton's kernels in a decode step, and PyTorch's products and additions."""
    counts, backend = Counter(), gpu_backend(name, GPU)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.overloadpacket.__name__ in ("mm", "add", "add_"):
                counts[operation.overloadpacket.__name__] += 1
            return operation(*args, **kwargs or {})

    def count(kernel, *args, **options):
        counts[kernel.__name__] += 1

    monkeypatch.setattr(tools.triton.JITFunction, "run", count)
    model = tools.model_without_values(monkeypatch, torch.bfloat16, 128, num_layers)
    backend.fuse(model)
    with Watch():
        model(dummy_batch().to("meta"), backend.cache(model.config, 16, 1, 0, dtype=torch.bfloat16))
    return counts


@needs_the_compiler
@pytest.mark.parametrize("name, expected", [("triton", 12), ("triton_fused", 9)])
def test_a_layer_takes_three_launches_fewer(monkeypatch, name, expected):
    layer = launches(monkeypatch, name, 3) - launches(monkeypatch, name, 2)
    assert layer.total() == expected, layer


@needs_the_compiler
@pytest.mark.parametrize(
    "capability, dtype, head_dim",
    [
        (75, torch.float16, 128),
        (80, torch.bfloat16, 128),
        (90, torch.bfloat16, 128),
        *(pytest.param(card, torch.bfloat16, 128, marks=slow) for card in (86, 89, 100, 120)),
        *(pytest.param(card, torch.float16, 16, marks=slow) for card in (80, 90)),
        *(pytest.param(card, torch.float16, 64, marks=slow) for card in (80, 90)),
        pytest.param(80, torch.float32, 16, marks=slow),
    ],
)
def test_warming_up_compiles_all_that_any_step_needs(monkeypatch, capability, dtype, head_dim):
    from ..stepllm.kernels.gpu import prefill_attention

    monkeypatch.setattr(prefill_attention, "capability", lambda device: divmod(capability, 10))
    kernels = tools.compile_all_steps(monkeypatch, capability, dtype, head_dim, "triton_fused")
    assert kernels["add_and_norm_row"] == kernels["rotate_and_write_heads"] == 1
    assert kernels["attend_tall_tile"] == (capability >= 80 and dtype != torch.float32)


def machine_code(kernel, folder):
    """Print what a compiled kernel needs. Returns the instructions of each loop over keys."""
    (folder / "kernel").write_bytes(kernel.asm["cubin"])
    command = [tools.triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", folder / "kernel"]
    text = subprocess.check_output(command, text=True)
    code = {int(at, 16): line for at, line in re.findall(r"/\*(\w{4,6})\*/\s+(.*);", text)}
    loops = []
    for at, line in code.items():
        if jump := re.search(r"BRA.*0x(\w+)", line):
            body = [code[address] for address in range(int(jump[1], 16), at + 1, 16)]
            if any("MUFU.EX2" in line for line in body):
                loops.append(body)
    sizes, usage = [len(body) for body in loops], re.search(r"REG:\d+ STACK:\d+", text)[0]
    print(f"{kernel.name}: {kernel.metadata.shared} bytes shared, {usage}, loops of {sizes}")
    return loops


@slow
@needs_the_compiler
@pytest.mark.parametrize("capability, tile_keys", [(75, None), (80, 64), (90, 128)])
def test_the_inner_loop_is_shorter_and_spills_nothing(monkeypatch, tmp_path, capability, tile_keys):
    from ..stepllm.kernels.gpu import prefill_attention as prefill

    compiled = tools.compile_instead_of_launching(monkeypatch, capability)
    monkeypatch.setattr(prefill, "capability", lambda device: divmod(capability, 10))
    dtype = torch.bfloat16 if tile_keys else torch.float16
    q, pool = torch.empty(512, 16, 128, dtype=dtype), torch.empty(4, 16, 8, 128, dtype=dtype)
    inner = []
    for attention in prefill.flash_attention, prefill.prefill_attention:
        attention(q, pool, pool, dummy_batch(512, 4))
        inner.append(machine_code(compiled.pop(), tmp_path)[0])
    assert not any(re.search(r"\b(LDL|STL)\b", line) for loop in inner for line in loop)
    if tile_keys:  # in both kernels a warp has 16 rows
        assert len(inner[1]) / tile_keys < 0.6 * len(inner[0]) / 64
