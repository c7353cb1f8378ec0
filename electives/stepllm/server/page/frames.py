"""A frame is the engine's books between two steps, as plain JSON, with no text or token ids."""

from typing import Any

from ...engine import Engine
from ..metrics import snapshot

MAX_FINDABLE_SHOWN = 96

Frame = dict[str, Any]


def live_frame(engine: Engine) -> Frame:
    pool = engine.scheduler.kv.pool
    return snapshot(engine) | {
        "step": engine.stats.forward_calls,
        "waiting_for": engine.scheduler.waiting_for(),
        "findable_blocks": pool.findable(MAX_FINDABLE_SHOWN),
        "num_findable": pool.num_findable,
    }
