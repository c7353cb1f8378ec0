"""Text to ids and back, with the `tokenizers` library as the oracle."""

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ..stepllm import TINY
from .helpers import tokenizer

LIBRARY = tokenizers.Tokenizer.from_file(str(TINY / "tokenizer.json"))
END = "<|im_end|>"
PIECES = [" ", "\n", "\r\n", "\t", "\xa0", "\x1c", "the", " story", "ll", "42", '."', "<|im_", END]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=6)).map("".join)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@seeded
@given(texts)
@example("")
@example("  Once upon a time,\n\n熊猫 🐼 said: 'it's 3.14'\x00 ")
def test_any_text_gets_the_ids_that_the_library_gives(text):
    assert tokenizer().encode(text) == LIBRARY.encode(text).ids


@seeded
@given(texts)
def test_decoding_gives_back_the_text_without_its_special_tokens(text):
    assert tokenizer().decode(tokenizer().encode(text)) == text.replace(END, "")


@seeded
@given(st.lists(st.integers(0, 255) | st.integers(0, LIBRARY.get_vocab_size() - 1)))
def test_any_ids_decode_as_in_the_library(token_ids):
    assert tokenizer().decode(token_ids) == LIBRARY.decode(token_ids)


def test_common_word_is_one_token_and_rare_word_is_several():
    assert len(tokenizer().encode(" story")) == 1
    assert len(tokenizer().encode(" zyzzyva")) > 1


def test_special_token_in_the_text_is_one_id():
    assert tokenizer().encode(f"a{END}b") == [ord("a"), LIBRARY.token_to_id(END), ord("b")]


@pytest.mark.parametrize("character", ["熊", "🐼"])
def test_part_of_a_character_decodes_to_the_replacement_character(character):
    token_ids = tokenizer().encode(character)
    assert tokenizer().decode(token_ids[:-1]) == "\ufffd"
    assert tokenizer().decode(token_ids) == character


def test_id_beyond_the_vocabulary_is_skipped():
    assert tokenizer().decode([ord("a"), 100_000, ord("b")]) == "ab"


def test_lone_surrogate_is_refused():
    with pytest.raises(ValueError, match="surrogate"):
        tokenizer().encode("broken \ud83d")
