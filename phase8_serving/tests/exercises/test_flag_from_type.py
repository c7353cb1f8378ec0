"""`how_to_parse`, as argparse understands it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import pytest

from ...stepllm.cli.options import how_to_parse


def parsed(hint, words):
    parser = argparse.ArgumentParser()
    parser.add_argument("--x", **how_to_parse(hint))
    return repr(parser.parse_args(words.split()).x)


@pytest.mark.parametrize("hint", [bool, int | bool, Sequence[int] | bool | None])
def test_a_bool_anywhere_in_the_hint_gives_a_flag_and_its_no_form(hint):
    assert (parsed(hint, "--x"), parsed(hint, "--no-x")) == ("True", "False")


@pytest.mark.parametrize(
    "hint, values",
    [
        (Sequence[int], [0, 7, 0]),
        (str | Sequence[float] | None, [0.0, 7.0, 0.0]),
        (int | float | Sequence[str], ["0", "7", "0"]),
    ],
)
def test_a_sequence_anywhere_in_the_hint_collects_values_of_its_items_type(hint, values):
    assert parsed(hint, "--x 0 --x 7 --x 0") == repr(values)
    assert parsed(hint, "--x 0") == repr(values[:1])


@pytest.mark.parametrize(
    "hint, value", [(float | int | None, 3.0), (str | int, "3"), (Path | str, Path("3"))]
)
def test_any_other_flag_has_one_value_of_the_first_type(hint, value):
    assert parsed(hint, "--x 3") == parsed(hint, "--x 1 --x 3") == repr(value)


def test_the_metavar_follows_the_type_that_was_chosen():
    hints = int | float, str | int, int | Sequence[float], int | Sequence[str], Path
    assert [how_to_parse(hint)["metavar"] for hint in hints] == ["N", "TEXT", "X", "TEXT", "TEXT"]
