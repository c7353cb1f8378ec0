"""From logits to a token: penalties, temperature, top-k, top-p, min-p, then one random draw.

That is the order `transformers` uses. Randomness belongs to the request: if it has a seed, the
draw for a token depends on that and the token's position, and on nothing else the engine is doing.
"""

import secrets
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..scheduling.request import Logprob, Request, Sample
from .filters import column, keep_min_p, keep_top_k, keep_top_p, keep_top_p_among, penalize

GROUP = 128  # tokens per heat in `draw`


def sample(logits: Tensor, requests: list[Request]) -> list[Sample]:
    """Choose the next token of each request, from its row of logits [requests, vocab]."""
    return report(logits, choose(logits, requests), requests)


def choose(logits: Tensor, requests: list[Request]) -> Tensor:
    if all(request.params.greedy for request in requests):
        return penalize(logits, requests).argmax(dim=-1)
    return draw(distribution(logits, requests), generators_of(requests))


def distribution(logits: Tensor, requests: list[Request]) -> Tensor:
    """What each request draws from: [requests, vocab]. A row is in proportion but not rescaled."""
    params = [request.params for request in requests]
    logits = penalize(logits, requests)
    # With the best logit moved to 0 first, no temperature can make the exponential overflow.
    probs = logits - logits.amax(dim=-1, keepdim=True)
    probs.div_(column([1 if p.greedy else p.temperature for p in params], probs)).exp_()
    for row, p in enumerate(params):
        if p.greedy:
            probs[row].zero_().scatter_(0, logits[row].argmax(dim=0, keepdim=True), 1)
    ks = [p.top_k if 0 < p.top_k < probs.shape[-1] else 0 for p in params]
    keep_top_k(probs, ks)
    # Where top-k has left only a few tokens, top-p need not count its candidates.
    keep_top_p_among(probs, [p.top_p if k else 1 for p, k in zip(params, ks, strict=True)], max(ks))
    keep_top_p(probs, [1 if k else p.top_p for p, k in zip(params, ks, strict=True)])
    keep_min_p(probs, [p.min_p for p in params])
    return probs


def generator(request: Request) -> np.random.Generator:
    """The random numbers for the request's next token."""
    position = len(request.token_ids) - len(request.prompt_token_ids)
    return np.random.default_rng([position, request.seed])


def generators_of(requests: list[Request]) -> list[np.random.Generator | None]:
    """A generator takes longer to make than to use, so only a request with a seed gets one."""
    return [None if request.params.seed is None else generator(request) for request in requests]


def draw(probs: Tensor, generators: Sequence[np.random.Generator | None]) -> Tensor:
    """Draw one token per row, in proportion to probs.

    It is a race: every token gets a random time divided by its probability, and the fastest wins.
    Rounding in the logits can only change a photo finish, whereas with a running sum it would
    shift every token's slice. Groups race first and then the winning group's tokens, which gives
    the same distribution from far fewer random numbers.
    """
    if spare := -probs.shape[-1] % GROUP:
        probs = torch.nn.functional.pad(probs, (0, spare))
    groups = probs.view(len(probs), -1, GROUP)  # [rows, groups, GROUP]
    times = random_times(generators, groups.shape[1] + GROUP)
    group = (groups.sum(dim=-1) / times[:, GROUP:]).argmax(dim=-1)
    finalists = groups[torch.arange(len(groups)), group]
    return group * GROUP + (finalists / times[:, :GROUP]).argmax(dim=-1)


def random_times(generators: Sequence[np.random.Generator | None], count: int) -> Tensor:
    """[rows, count]: one call fills every row, and those with a generator then bring their own."""
    # PyTorch's global generator is the program's, which may have seeded it.
    anyones = torch.Generator().manual_seed(secrets.randbits(64))
    times = torch.empty(len(generators), count, dtype=torch.float32)
    times.uniform_(generator=anyones).clamp_(min=1e-20).log_().neg_()  # a quick `exponential_`
    if own := {row: g for row, g in enumerate(generators) if g is not None}:
        noise = np.stack([g.standard_exponential(count, np.float32) for g in own.values()])
        times[list(own)] = torch.from_numpy(noise).clamp_(min=1e-20)
    return times


def report(logits: Tensor, token_ids: Tensor, requests: list[Request]) -> list[Sample]:
    """Turn the chosen tokens into plain Python, with logprobs for those who asked."""
    logprobs = logprobs_of(logits, token_ids, [request.params.logprobs for request in requests])
    return [Sample(*pair) for pair in zip(token_ids.tolist(), logprobs, strict=True)]


def logprobs_of(
    logits: Tensor, token_ids: Tensor, counts: list[int | None]
) -> list[dict[int, Logprob] | None]:
    """For each row that has a count: its chosen token, and that many of the likeliest."""
    if counts.count(None) == len(counts):
        return [None] * len(counts)
    logprobs = logits.log_softmax(dim=-1)
    own = logprobs.gather(1, token_ids[:, None])  # [requests, 1]
    ranks = (logprobs > own).sum(dim=-1) + 1
    best = logprobs.topk(max(count or 0 for count in counts))
    # Reading a tensor one number at a time is slow, so each becomes a list first.
    own_ids, own_logprobs, own_ranks = token_ids.tolist(), own[:, 0].tolist(), ranks.tolist()
    best_ids, best_logprobs = best.indices.tolist(), best.values.tolist()
    results = []
    for row, count in enumerate(counts):
        entries = {own_ids[row]: Logprob(own_logprobs[row], own_ranks[row])}
        for place in range(count or 0):
            entries[best_ids[row][place]] = Logprob(best_logprobs[row][place], rank=place + 1)
        results.append(None if count is None else entries)
    return results
