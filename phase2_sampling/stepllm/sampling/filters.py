"""Ways to reshape a next-token distribution before drawing from it.

Penalties act on logits. The filters act on probabilities [rows, vocab], with one setting per row:
they zero the tokens to drop, in place. They do not rescale what is left, so a row need not sum to
1. Each keeps everything at or above some cutoff, so the best token always survives, and equally
likely tokens share one fate.
"""

import numpy as np
import torch
from torch import Tensor

from ..scheduling.request import Request


def column(values: list[float], like: Tensor) -> Tensor:
    """One setting per row, as [rows, 1]."""
    return torch.from_numpy(np.array(values, float)).to(like.dtype)[:, None]


def history(request: Request) -> np.ndarray:
    """The request's tokens. It keeps the array, so each token is converted only once."""
    known = np.empty(0, np.int64) if request.history is None else request.history
    request.history = tokens = np.append(known, np.array(request.token_ids[len(known) :], np.int64))
    return tokens


def penalize(logits: Tensor, requests: list[Request]) -> Tensor:
    """Discourage tokens that have occurred already. logits [requests, vocab] stays as it is."""
    params, vocab = [request.params for request in requests], logits.shape[-1]
    if not any(p.penalized for p in params):
        return logits
    flat = logits.flatten().clone()  # a token's place in it is row * vocab + token id
    places = [(r, row * vocab + history(r)) for row, r in enumerate(requests) if r.params.penalized]
    seen = torch.from_numpy(np.hstack([own for _, own in places]))
    output = torch.from_numpy(np.hstack([own[len(r.prompt_token_ids) :] for r, own in places]))
    old, factor = flat[seen], column([p.repetition_penalty for p in params], flat)[seen // vocab, 0]
    # Dividing a negative logit would raise it, so those are multiplied.
    flat[seen] = torch.where(old > 0, old / factor, old * factor)
    # A place that is listed twice gets the same value written twice, whereas `index_add_` adds up.
    rows = output // vocab
    flat[output] -= column([p.presence_penalty for p in params], flat)[rows, 0]
    flat.index_add_(0, output, -column([p.frequency_penalty for p in params], flat)[rows, 0])
    return flat.view_as(logits)


def keep_top_k(probs: Tensor, top_k: list[int]) -> None:
    """Keep each row's k likeliest tokens. A k below 1, or beyond the vocabulary, keeps all."""
    ks = [k if 0 < k < probs.shape[-1] else 0 for k in top_k]
    if any(ks):
        best = probs.topk(max(ks)).values
        # A column of zeros in front puts the k-th best in column k, and no cutoff in column 0.
        cutoffs = torch.nn.functional.pad(best, (1, 0))
        probs *= probs >= cutoffs.gather(1, torch.tensor(ks)[:, None])


def keep_top_p(probs: Tensor, top_p: list[float]) -> None:
    """Keep each row's likeliest tokens, just enough of them to reach that share of its sum."""
    if min(top_p) < 1:
        # All the tokens below this floor hold less than 1 - p of the sum, so none is needed.
        floor = (1 - column(top_p, probs)) * probs.mean(dim=-1, keepdim=True)
        counts = (probs >= floor).count_nonzero(dim=-1) * (floor[:, 0] > 0)  # 0 where p is 1
        keep_top_p_among(probs, top_p, max(1, int(counts.max())))


def keep_top_p_among(probs: Tensor, top_p: list[float], count: int) -> None:
    """The same, where each row's `count` best are enough, with any that tie with the last."""
    if min(top_p) < 1:
        best, share = probs.topk(count).values, column(top_p, probs)
        short = best.cumsum(dim=-1) < share * probs.sum(dim=-1, keepdim=True)
        last = short.sum(dim=-1, keepdim=True).clamp(max=count - 1)  # or the share ends in the ties
        probs *= probs >= best.gather(1, last) * (share < 1)  # a share of 1 gets no cutoff


def keep_min_p(probs: Tensor, min_p: list[float]) -> None:
    """Keep the tokens that are at least that fraction as likely as their row's best."""
    if any(min_p):
        probs *= probs >= column(min_p, probs) * probs.amax(dim=-1, keepdim=True)
