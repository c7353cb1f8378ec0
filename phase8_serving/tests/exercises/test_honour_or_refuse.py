"""`Fields.keep_what_matters`, on a model of its own."""

from typing import Any

import pytest

from ...stepllm.server.errors import ApiError
from ...stepllm.server.fields import Fields


class Order(Fields):
    IGNORED = {"user", "note"}
    NEUTRAL = {"sugar": [0, "none"], "extras": [[]]}

    size: Any = None
    cups: Any = None
    stop_token_ids: Any = None


kept = Order.keep_what_matters


@pytest.mark.parametrize("data", [None, 2.0, "size", [], [{"user": None}]])
def test_what_is_no_dictionary_comes_back_as_it_is(data):
    assert repr(kept(data)) == repr(data)


def test_nulls_ignored_fields_and_neutral_values_go_wherever_they_stand():
    data = {"user": {"id": 1}, "size": 3, "odd": None, "sugar": "none", "cups": 2, "note": "hot"}
    assert kept(data) == {"size": 3, "cups": 2}
    assert kept({"sugar": 0, "extras": [], "size": None}) == kept({}) == {}


@pytest.mark.parametrize("value", [0, False, "", [], {}, "none"])
def test_a_known_field_keeps_a_value_that_is_empty_or_neutral_for_another(value):
    assert repr(kept({"size": value})) == repr({"size": value})


@pytest.mark.parametrize(
    "name, value", [("sugar", 2), ("sugar", []), ("extras", 0), ("odd", False), ("Size", "")]
)
def test_any_other_field_is_refused_by_name_even_if_its_value_is_empty(name, value):
    with pytest.raises(ApiError, match="not supported") as caught:
        kept({"size": 1, "user": "me", name: value, "cups": 2})
    error = caught.value
    assert (error.status, error.param, error.code) == (400, name, "unsupported_parameter")


def test_the_param_is_the_beginning_of_a_long_name():
    with pytest.raises(ApiError) as caught:
        kept({"a" + "b" * 98 + "cde": 1})
    assert caught.value.param == "a" + "b" * 98 + "c"


@pytest.mark.parametrize(
    "name, value, expected",
    [
        ("size", 0.0, 0),
        ("size", 2.5, 2.5),
        ("size", [1.0, 2.0], [1.0, 2.0]),
        ("stop_token_ids", [0.0, 2.5, 7, "8", 9.0], [0, 2.5, 7, "8", 9]),
        ("stop_token_ids", 3.0, 3),
        ("stop_token_ids", "12", "12"),
    ],
)
def test_whole_numbers_lose_their_point_but_in_no_list_other_than_the_stop_ids(
    name, value, expected
):
    assert repr(kept({name: value})[name]) == repr(expected)
