"""Where the tensors live, and in which precision."""

import re
import warnings

import torch
from torch import Tensor

CPU = torch.device("cpu")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
AMPERE = 8, 0  # the first generation of GPUs to compute in bfloat16. Colab's T4 is (7, 5).


def pick_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', got {name!r}")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise ValueError(f"device is {name!r}, but PyTorch sees {torch.cuda.device_count()} GPUs")
    gpu = torch.device("cuda", index)
    if has_kernels(gpu):
        return gpu
    major, minor = capability(gpu)
    problem = (
        f"this build of PyTorch has no kernels for {gpu}, whose compute capability is "
        f"{major}.{minor}: install one that has, from https://pytorch.org/get-started"
    )
    if name != "auto":
        raise ValueError(problem)
    warnings.warn(f"using the CPU, as {problem}", stacklevel=1)
    return CPU


def has_kernels(gpu: torch.device) -> bool:
    """PyTorch calls any card available, even one on which its first kernel will fail."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, major, minor in builds:
        # Machine code (sm) runs on later cards of its own generation, and PTX on any later card.
        card, target = capability(gpu), (int(major), int(minor))
        if card >= target and (card[0] == target[0] or kind == "compute"):
            return True
    return not builds  # a build for AMD's cards names them otherwise


def capability(device: torch.device) -> tuple[int, int]:
    """A GPU's generation, its compute capability. Any other device counts as an A100."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else AMPERE


def pick_dtype(name: str, device: torch.device, stored: torch.dtype) -> torch.dtype:
    """Most CPUs are slower in 16 bits than in 32. GPUs are faster."""
    auto = torch.float32 if device == CPU else stored
    dtype = auto if name == "auto" else DTYPES[name]
    if dtype != torch.bfloat16 or capability(device) >= AMPERE:
        return dtype
    if name == "auto":
        return torch.float16
    major, minor = capability(device)
    raise ValueError(
        f"dtype 'bfloat16' needs compute capability 8.0 or newer, and {device} has "
        f"{major}.{minor}: use 'float16' or 'float32'"
    )


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor from the host. From pinned memory, the host need not wait for the GPU."""
    return tensor if device == CPU else tensor.pin_memory().to(device, non_blocking=True)
