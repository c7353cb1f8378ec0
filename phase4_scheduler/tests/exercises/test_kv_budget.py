"""`KVManager.allocate`: room for all of a request's tokens, or no change."""

import pytest

from ...stepllm.scheduling.kv_manager import KVManager
from ..helpers import make_request, random_ids


def request_of(length, name="a"):
    return make_request(random_ids(length), request_id=name)


@pytest.mark.parametrize(("length", "reserved"), [(1, 1), (9, 9), (10, 10), (11, 0), (500, 0)])
def test_lone_request_fits_up_to_the_capacity(length, reserved):
    kv = KVManager(10)
    assert bool(kv.allocate(request_of(length))) == (reserved > 0)
    assert kv.reserved_tokens == reserved


def test_each_of_several_requests_pays_for_its_own_growth():
    kv = KVManager(100)
    a, b, c = request_of(2, "a"), request_of(50, "b"), request_of(7, "c")
    steps = [(a, 0, 2), (b, 0, 52), (c, 0, 59), (a, 1, 60), (c, 30, 90), (b, 0, 90), (a, 10, 100)]
    for request, gained, total in steps:
        request.token_ids += [0] * gained
        assert kv.allocate(request) and kv.reserved_tokens == total
    for request, total in (c, 63), (a, 50), (b, 0):
        kv.free(request)
        assert kv.reserved_tokens == total


def test_request_that_has_its_room_keeps_it_in_a_full_cache():
    kv, a, b = KVManager(10), request_of(4, "a"), request_of(6, "b")
    assert all(kv.allocate(request) for request in (a, b, a, b))
    assert kv.reserved_tokens == 10


def test_room_depends_on_the_tokens_and_not_on_how_many_are_computed():
    kv, request = KVManager(20), request_of(12)
    for computed in 0, 5, 11:
        request.num_computed_tokens = computed
        assert kv.allocate(request)
        assert (kv.reserved_tokens, request.num_computed_tokens) == (12, computed)


def test_refused_newcomer_holds_nothing_and_pays_in_full_later():
    kv, running, new = KVManager(10), request_of(6, "a"), request_of(5, "b")
    assert kv.allocate(running)
    assert not kv.allocate(new) and not kv.allocate(new)
    kv.free(new)
    assert kv.reserved_tokens == 6
    kv.free(running)
    assert kv.allocate(new) and kv.reserved_tokens == 5


def test_refused_growth_keeps_the_old_room_and_can_be_asked_for_again():
    kv, a, b = KVManager(10), request_of(4, "a"), request_of(4, "b")
    assert kv.allocate(a) and kv.allocate(b)
    a.token_ids += [1, 2, 3]
    a.num_computed_tokens = 4
    assert not kv.allocate(a) and not kv.allocate(a)
    assert (kv.reserved_tokens, a.num_computed_tokens) == (8, 4)
    kv.free(b)
    assert kv.allocate(a) and kv.reserved_tokens == 7
