import pytest
import torch
from torch.fx.experimental import _config as shape_config

from ...stepllm import SamplingParams
from ...stepllm.engine_config import EngineConfig
from ...stepllm.sampling.pending import PendingTokens
from ...stepllm.scheduling.lookahead import schedule_ahead
from ...stepllm.scheduling.request import Request
from ...stepllm.scheduling.scheduler import Scheduler


def in_flight(max_lengths, kv_tokens=64):
    """A scheduler that has launched these requests' prompts, of two tokens each."""
    scheduler = Scheduler(EngineConfig(block_size=2), kv_tokens)
    requests = [
        Request(str(i), SamplingParams(), [i, 7], [i, 7], frozenset(), max_length, 0, None)
        for i, max_length in enumerate(max_lengths)
    ]
    for request in requests:
        scheduler.add(request)
    scheduler.advance(scheduler.schedule())
    return scheduler, requests


def planned(plan):
    return [(chunk.request, chunk.token_ids) for chunk in plan.chunks]


def test_all_that_will_end_leave_and_the_others_get_the_placeholder_of_their_row():
    scheduler, requests = in_flight([3, 4, 3, 3, 9, 5])
    _, a, _, _, b, c = requests
    plan = schedule_ahead(scheduler, dict(zip(requests, [1, 7, 2, 3, 0, 4], strict=True)))
    assert planned(plan) == [(a, [-8]), (b, [-1]), (c, [-5])]
    assert scheduler.running == [a, b, c] and not scheduler.waiting
    assert [request.token_ids for request in requests] == [[i, 7] for i in range(6)]


def test_a_request_that_the_plan_preempts_keeps_no_placeholder():
    scheduler, (a, b, c) = in_flight([9, 9, 9], kv_tokens=8)
    plan = schedule_ahead(scheduler, {a: 0, b: 1, c: 2})
    assert planned(plan) == [(a, [-1]), (b, [-2])] and list(scheduler.waiting) == [c]
    assert [a.token_ids, b.token_ids, c.token_ids] == [[0, 7], [1, 7], [2, 7]]


def test_without_rows_the_next_step_is_planned_as_always():
    scheduler, _ = in_flight([])
    new = Request("new", SamplingParams(), [4, 5], [4, 5], frozenset(), 3, 0, None)
    scheduler.add(new)
    assert planned(schedule_ahead(scheduler, {})) == [(new, [4, 5])]


def pending(*token_ids):
    return PendingTokens(torch.zeros(len(token_ids), 50), torch.tensor(token_ids, dtype=torch.long))


@pytest.mark.parametrize(
    ("drawn", "given", "expected"),
    [
        ([30, 0, 32, 33], [-4, 0, 49, -2, 1, -1], [33, 0, 49, 0, 1, 30]),
        ([30], [40, -1], [40, 30]),
        ([30, 31], [5, 0, 6], [5, 0, 6]),
    ],
)
def test_placeholders_are_filled_in_without_reading_a_value(drawn, given, expected, monkeypatch):
    def refuse(*_):
        raise AssertionError("reading a value would make the host wait for the GPU")

    tokens = pending(*drawn)
    with monkeypatch.context() as patch:
        for reader in "tolist", "item", "__bool__":
            patch.setattr(torch.Tensor, reader, refuse)
        filled = tokens.fill_in(torch.tensor(given))
    assert filled.tolist() == expected and filled.dtype == torch.int64
    assert tokens.on_device.tolist() == drawn


def test_the_result_is_on_the_device_even_if_there_are_no_rows(monkeypatch):
    # The meta device stands in for a GPU. It has no values, so it must guess what a mask selects.
    monkeypatch.setattr(shape_config, "meta_nonzero_assume_all_nonzero", True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    tokens = pending()
    tokens.on_device = tokens.on_device.to("meta")
    filled = tokens.fill_in(torch.tensor([4, 0]))
    assert filled.is_meta and filled.shape == (2,)
