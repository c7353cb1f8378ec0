"""A mixture of experts (MoE): many small MLPs, of which each token uses only a few.

A router scores the experts for each token, and the token gets a weighted sum of what its best k
make of it. An expert is quickest on many rows at once, so the work is sorted by expert first.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn

from .model_config import ModelConfig

OUR_NAMES = {
    ".block_sparse_moe.": ".mlp.",  # Granite's
    ".router.layer.": ".router.",
    ".input_linear.weight": ".experts.gate_up_proj",
    ".output_linear.weight": ".experts.down_proj",
    ".mlp.gate.": ".mlp.router.",  # Qwen3's
}
STACKED = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}


class Router(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.hidden_size))
        self.k, self.renormalize = config.experts_per_token, config.renormalize_shares

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's best experts, and their shares in its result: both [tokens, k]."""
        shares, chosen = (x @ self.weight.T).float().softmax(dim=-1).topk(self.k)
        if self.renormalize:
            shares = shares / shares.sum(dim=-1, keepdim=True)
        return chosen, shares.to(x.dtype)


def sort_by_expert(chosen: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Put the tasks in the order of their experts. Task t * k + i is token t's i-th choice.

    Returns `tasks` and `starts`, such that expert e has tasks[starts[e] : starts[e + 1]].
    """
    experts, tasks = chosen.flatten().sort(stable=True)
    return tasks, torch.searchsorted(experts, torch.arange(num_experts + 1, device=chosen.device))


def weighted_sum(results: Tensor, shares: Tensor) -> Tensor:
    """Each token's result, from those of its tasks: [tokens * k, hidden] -> [tokens, hidden]."""
    return (results.view(*shares.shape, -1) * shares[..., None]).sum(dim=1)


class MoE(nn.Module):
    def __init__(self, config: ModelConfig, mlp: Callable[[ModelConfig, int], nn.Module]) -> None:
        super().__init__()
        self.router = Router(config)
        experts = [mlp(config, config.expert_size) for _ in range(config.num_experts)]
        self.experts = nn.ModuleList(experts)

    def forward(self, x: Tensor) -> Tensor:
        chosen, shares = self.router(x)
        tasks, starts = sort_by_expert(chosen, len(self.experts))
        results = x.new_empty(len(tasks), x.shape[1])
        for expert, (start, end) in zip(self.experts, pairwise(starts.tolist()), strict=True):
            if start < end:  # an expert that nobody chose is never read
                mine = tasks[start:end]
                results[mine] = expert(x[mine // self.router.k])
        return weighted_sum(results, shares)


def unstack(name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A stored tensor under our names. Some files stack all of a layer's experts in one."""
    for theirs, ours in OUR_NAMES.items():
        name = name.replace(theirs, ours)
    experts, _, kind = name.rpartition(".")
    if kind not in STACKED or weight.dim() != 3:
        yield name, weight
        return
    for index, matrix in enumerate(weight):
        for part, view in zip(STACKED[kind], matrix.tensor_split(len(STACKED[kind])), strict=True):
            yield f"{experts}.{index}.{part}.weight", view
