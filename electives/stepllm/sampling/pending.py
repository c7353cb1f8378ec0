"""Tokens that the GPU has been told to draw, and that the host has not seen yet.

A GPU works through a queue, and reading a tensor waits for all that is in it. Once the next step
has been queued, that would be too long. So the copy to the host is queued first, with an event
behind it, and we wait only for the event.
"""

import torch
from torch import Tensor

from ..common.device import CPU, send
from ..scheduling.request import Sample
from .sampler import FAILED


class PendingTokens:
    def __init__(self, logits: Tensor, token_ids: Tensor) -> None:
        sound = logits.amax(dim=-1).isfinite()
        self.on_device = token_ids.where(sound, 0)  # even a failed row is fed to the next step
        self.on_host = token_ids.where(sound, -1).to(CPU, non_blocking=True)
        self.copied = None if logits.is_cpu else queue_event(logits.device)

    def fill_in(self, token_ids: Tensor) -> Tensor:
        """The next step's input, on the device: each placeholder -1 - row gets that row's token."""
        token_ids = send(token_ids, self.on_device.device)
        if len(self.on_device) == 0:
            return token_ids
        rows = (-1 - token_ids).clamp(min=0)
        return torch.where(token_ids < 0, self.on_device[rows], token_ids)

    def read(self) -> list[Sample]:
        if self.copied is not None:
            self.copied.synchronize()
        return [FAILED if token_id < 0 else Sample(token_id) for token_id in self.on_host.tolist()]


def queue_event(device: torch.device) -> torch.cuda.Event:
    event: torch.cuda.Event = torch.cuda.current_stream(device).record_event()
    return event
