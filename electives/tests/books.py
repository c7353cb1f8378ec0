"""Short ways to set up the block books without an engine."""

from ..stepllm.engine_config import EngineConfig
from ..stepllm.scheduling.kv_manager import KVManager
from ..stepllm.scheduling.plan import Chunk, Plan
from .helpers import make_request


def manager(num_blocks, **options):
    """Books for that many blocks of 4 tokens."""
    return KVManager(EngineConfig(block_size=4, **options), num_blocks * 4)


def new_plan():
    return Plan(budget=100)


def computed(kv, prompt):
    """A request that was admitted, and whose whole prompt is now in the cache."""
    request = make_request(prompt)
    assert kv.admit(request, new_plan())
    start = request.num_computed_tokens
    kv.publish(Chunk(request, start, request.token_ids[start:]))
    request.num_computed_tokens = len(prompt)
    return request
