"""The one place where a request's own rules change its logits, ahead of penalties and filters."""

import numpy as np
import torch
from torch import Tensor

from ..common.device import send
from ..scheduling.request import Request
from .filters import column

SHUN = -1e30  # finite, so that a token still wins if it is the only one left


def adjust(logits: Tensor, requests: list[Request]) -> Tensor:
    """logits is [requests, vocab]. It stays as it is, since logprobs are the model's own."""
    changes = [
        (row, *bias)
        for row, request in enumerate(requests)
        if request.params.logit_bias or request.params.min_tokens or request.constraint
        for bias in biases(request)
    ]
    if changes:
        rows, token_ids, amounts = zip(*changes, strict=True)
        places = send(torch.tensor([rows, token_ids], device="cpu"), logits.device)
        added = column(list(amounts), logits)[:, 0]
        logits = logits.index_put((places[0], places[1]), added, accumulate=True)
    return apply_masks(logits, requests)


def apply_masks(logits: Tensor, requests: list[Request]) -> Tensor:
    """A token that a request's constraint rules out gets a logit of minus infinity."""
    masks = {
        row: request.constraint.allowed(request.output_token_ids)
        for row, request in enumerate(requests)
        if request.constraint
    }
    if not masks:
        return logits
    allowed = np.ones(logits.shape, bool)
    for row, mask in masks.items():
        allowed[row] = mask
    return logits.where(send(torch.from_numpy(allowed), logits.device), -torch.inf)


def biases(request: Request) -> list[tuple[int, float]]:
    """What to add to which token's logit, for the request's next token."""
    params = request.params
    changes = list(params.logit_bias.items()) if params.logit_bias else []
    if len(request.token_ids) - len(request.prompt_token_ids) < params.min_tokens:
        changes += [(token_id, SHUN) for token_id in request.stop_token_ids]
    elif request.constraint and params.ignore_eos:  # it ends only where its format must
        changes += [(i, SHUN) for i in request.stop_token_ids - set(params.stop_token_ids or ())]
    return changes
