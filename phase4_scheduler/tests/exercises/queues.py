"""Set up a scheduler by hand, so that one of its methods can be tried alone."""

from ...stepllm.engine_config import EngineConfig
from ...stepllm.scheduling.scheduler import Scheduler
from ..helpers import limit_calls, make_request, random_ids


def scheduler_with(running=(), waiting=(), slots=8, capacity=100):
    """Each request is (name, length). Running ones have computed all but their newest token."""
    scheduler = Scheduler(EngineConfig(max_num_seqs=slots), capacity)
    limit_calls(scheduler.kv, "allocate", 100)
    for name, length in running:
        request = make_request([1], output=random_ids(length - 1, seed=name), request_id=name)
        assert scheduler.kv.allocate(request)
        request.num_computed_tokens = length - 1
        scheduler.running.append(request)
    for name, length in waiting:
        scheduler.add(make_request(random_ids(length, seed=name), request_id=name))
    return scheduler


def names(requests):
    return "".join(request.request_id for request in requests)
