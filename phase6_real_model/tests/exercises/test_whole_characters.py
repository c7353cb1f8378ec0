"""Each token gives the characters that it completes: once, and as soon as they are whole."""

import random
from itertools import pairwise

import pytest

from ...stepllm.text.detokenizer import BROKEN, Detokenizer
from ..helpers import SEED


class Pieces:
    """A tokenizer in which token i is pieces[i], any run of bytes."""

    special_texts = {}

    def __init__(self, pieces):
        self.pieces = pieces

    def decode(self, token_ids, skip_special_tokens=True):
        return b"".join(self.pieces[i] for i in token_ids).decode(errors="replace")


def after_a_prompt(pieces):
    """A detokenizer for these tokens. The prompt is one more, the last."""
    return Detokenizer(Pieces([*pieces, b"prompt"]), [len(pieces)], ())


def texts_of(pieces):
    detokenizer = after_a_prompt(pieces)
    return [detokenizer._decode(token_id) for token_id in range(len(pieces))]


def cut(text, *places):
    return [text.encode()[start:end] for start, end in pairwise([0, *places, None])]


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([b"one", b" two ", b"\n", b"\n"], ["one", " two ", "\n", "\n"]),
        (cut("🐼", 1, 2, 3), ["", "", "", "🐼"]),
        (cut("ab熊c", 3), ["ab", "熊c"]),
        (cut("a熊猫熊b", 2, 5, 6, 8), ["a", "熊", "", "猫", "熊b"]),
    ],
)
def test_whole_characters_are_passed_on_while_a_broken_one_after_them_waits(pieces, expected):
    assert texts_of(pieces) == expected


def test_bytes_that_never_make_a_character_all_wait_until_text_follows():
    assert texts_of([b"\xff", b"\xff", b"\xff", b"a", b"b"]) == ["", "", "", BROKEN * 3 + "a", "b"]
    assert texts_of([b"a\xffb\xff\xff", b"c"]) == [f"a{BROKEN}b", BROKEN * 2 + "c"]


def test_broken_start_of_an_answer_is_kept_when_the_prompt_has_no_text():
    detokenizer = Detokenizer(Pieces([b"\xff", b"a", b"b"]), [], ())
    assert [detokenizer._decode(token_id) for token_id in range(3)] == ["", BROKEN + "a", "b"]


def test_window_moves_on_to_the_newest_tokens_whenever_nothing_waits():
    detokenizer, windows = after_a_prompt([*cut("a熊b", 1, 2, 3, 4), b"\xffc"]), []
    for token_id in range(6):
        detokenizer._decode(token_id)
        windows.append(list(detokenizer._window))
    assert windows == [[0], [0, 1], [0, 1, 2], [1, 2, 3], [4], [5]]


def test_text_keeps_up_with_the_bytes_wherever_they_are_cut():
    rng = random.Random(SEED)
    text = "".join(rng.choices("a é熊🐼", k=120))
    pieces = cut(text, *sorted(rng.sample(range(1, len(text.encode())), 60)))
    texts = texts_of(pieces)
    for count in range(len(pieces) + 1):
        assert "".join(texts[:count]) == b"".join(pieces[:count]).decode(errors="ignore")
