"""Ways to reshape a next-token distribution before drawing from it.

Penalties act on logits. The filters act on probabilities [rows, vocab], with one setting per row:
they zero the tokens to drop, in place. They do not rescale what is left, so a row need not sum to
1. Each keeps everything at or above some cutoff, so the best token always survives, and equally
likely tokens share one fate.
"""

import numpy as np
import torch
from torch import Tensor

from ..common.device import send
from ..scheduling.request import Request


def column(values: list[float], like: Tensor) -> Tensor:
    """One setting per row, as [rows, 1]."""
    return send(torch.from_numpy(np.array(values, float)).to(like.dtype), like.device)[:, None]


def history(request: Request, device: torch.device) -> Tensor:
    """The request's tokens. It keeps the tensor, so each token is sent only once."""
    known = 0 if request.history is None else len(request.history)
    new = send(torch.tensor(request.token_ids[known:], dtype=torch.int64, device="cpu"), device)
    seen = request.history = torch.cat([request.history, new]) if known else new
    return seen


def penalize(logits: Tensor, request: Request) -> Tensor:
    """Discourage tokens that have occurred already. logits is one row: [vocab]."""
    params = request.params
    seen = history(request, logits.device)
    output = seen[len(request.prompt_token_ids) :]
    # Dividing a negative logit would raise it, so those are multiplied.
    old, factor = logits[seen], params.repetition_penalty
    logits = logits.scatter(0, seen, torch.where(old > 0, old / factor, old * factor))
    counts = torch.zeros_like(logits).index_add_(0, output, logits.new_ones(len(output)))
    return logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)


def keep_top_k(probs: Tensor, top_k: list[int]) -> None:
    """Keep each row's k likeliest tokens. A k below 1, or beyond the vocabulary, keeps all."""
    ks = [k if 0 < k < probs.shape[-1] else 0 for k in top_k]
    if any(ks):
        best = probs.topk(max(ks)).values
        # A column of zeros in front puts the k-th best in column k, and no cutoff in column 0.
        cutoffs = torch.nn.functional.pad(best, (1, 0))
        places = send(torch.tensor(ks, device="cpu"), probs.device)
        probs *= probs >= cutoffs.gather(1, places[:, None])


def keep_top_p(probs: Tensor, top_p: list[float]) -> None:
    """Keep each row's likeliest tokens, just enough of them to reach that share of its sum."""
    if min(top_p) < 1:
        ordered = probs.sort(descending=True).values
        running_total = ordered.cumsum(dim=-1)
        share = column(top_p, probs)
        last = (running_total < share * running_total[:, -1:]).sum(dim=-1, keepdim=True)
        # At a share of 1 rounding could still cut the far tail, so those rows get no cutoff.
        probs *= probs >= ordered.gather(1, last) * (share < 1)


def keep_top_p_among(probs: Tensor, top_p: list[float], count: int) -> None:
    """`keep_top_p` for rows that hold only `count` tokens, and any that tie with the last."""
    if min(top_p) < 1:
        best, share = probs.topk(count).values, column(top_p, probs)
        short = best.cumsum(dim=-1) < share * probs.sum(dim=-1, keepdim=True)
        last = short.sum(dim=-1, keepdim=True).clamp(max=count - 1)  # or the share ends in the ties
        probs *= probs >= best.gather(1, last) * (share < 1)


def keep_min_p(probs: Tensor, min_p: list[float]) -> None:
    """Keep the tokens that are at least that fraction as likely as their row's best."""
    if any(min_p):
        probs *= probs >= column(min_p, probs) * probs.amax(dim=-1, keepdim=True)
