"""`read_dictionary`."""

from types import MappingProxyType

import numpy as np
import pytest

from ...stepllm.text.prompts import read_dictionary


def test_an_empty_text_and_an_empty_list_are_not_absent():
    assert read_dictionary({"prompt": ""}) == ("", "")
    assert read_dictionary({"prompt_token_ids": []}) == (None, [])
    assert read_dictionary({"prompt": "A", "prompt_token_ids": []}) == ("A", [])
    assert read_dictionary({"prompt": "", "prompt_token_ids": [0]}) == ("", [0])


def test_a_text_of_none_is_absent():
    assert read_dictionary({"prompt": None, "prompt_token_ids": [0]}) == (None, [0])


@pytest.mark.parametrize("token_ids", [(0, 1, 2), range(3), np.arange(3)])
def test_the_ids_need_not_be_a_list(token_ids):
    text, encoded = read_dictionary({"prompt_token_ids": token_ids})
    assert (text, list(encoded)) == (None, [0, 1, 2])


def test_a_mapping_that_cannot_be_changed_will_do():
    prompt = MappingProxyType({"prompt_token_ids": [4], "prompt": " A "})
    assert read_dictionary(prompt) == (" A ", [4])


@pytest.mark.parametrize(
    "prompt, key",
    [
        ({"image": 1, "prompt": "A"}, "image"),
        ({"prompt": "A", "prompt_token_ids": [1], "image": 1}, "image"),
        ({"prompt": None, "prompt_token_ids": None}, "prompt"),
        ({"prompt": b"A"}, "prompt"),
        ({"prompt": 0, "prompt_token_ids": [1]}, "prompt"),
        ({"prompt": "A", "prompt_token_ids": ""}, "prompt_token_ids"),
    ],
)
def test_a_wrong_key_or_value_is_refused_by_name_whatever_else_is_there(prompt, key):
    with pytest.raises(ValueError, match=key):
        read_dictionary(prompt)
