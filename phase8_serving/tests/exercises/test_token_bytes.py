"""`Spelling._spell`, on vocabularies of a few names."""

import pytest
import tokenizers

from ...stepllm import Tokenizer
from ...stepllm.text.spelling import Spelling


def library_of(*names, byte_level):
    library = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    if byte_level:
        library.decoder = tokenizers.decoders.ByteLevel()
    return library


def spelled(name, byte_level):
    return Spelling(Tokenizer(library_of(name, byte_level=byte_level), {}))[0]


@pytest.mark.parametrize(
    "name, label, data",
    [
        ("ĠaĊ", " a\n", b" a\n"),
        ("Ā", "\0", b"\0"),
        ("Ã©", "é", b"\xc3\xa9"),
        ("é", r"bytes:\xe9", b"\xe9"),
        ("Ċaç", r"bytes:\x0a\x61\xe7", b"\na\xe7"),
        ("<0x41>", "<0x41>", b"<0x41>"),
    ],
)
def test_in_a_byte_level_vocabulary_each_character_is_one_byte(name, label, data):
    assert spelled(name, byte_level=True) == (label, data)


def test_a_byte_level_name_with_any_other_character_is_text():
    assert spelled("é\u2581熊", byte_level=True) == ("é 熊", "é 熊".encode())


@pytest.mark.parametrize(
    "name, label, data",
    [("<0x00>", "\0", b"\0"), ("<0x4A>", "J", b"J"), ("<0xE7>", r"bytes:\xe7", b"\xe7")],
)
def test_in_another_vocabulary_a_name_may_be_one_byte_in_hex(name, label, data):
    assert spelled(name, byte_level=False) == (label, data)


@pytest.mark.parametrize(
    "name, text",
    [
        ("\u2581\u2581a\u2581b", "  a b"),
        ("Ġé", "Ġé"),
        ("<0x41>s", "<0x41>s"),
        ("\u2581<0x41>", " <0x41>"),
        ("<b>", "<b>"),
    ],
)
def test_any_other_name_is_text_with_a_mark_for_each_space(name, text):
    assert spelled(name, byte_level=False) == (text, text.encode())


@pytest.mark.parametrize("byte_level", [False, True])
def test_an_added_token_is_its_own_name_in_any_vocabulary(byte_level):
    library = library_of("a", byte_level=byte_level)
    library.add_tokens(["Ġé", "\u2581b", "<0x41>"])
    library.add_special_tokens(["<\u2581end>"])
    spelling = Spelling(Tokenizer(library, {}))
    assert [spelling[i] for i in (1, 2, 3)] == [
        (name, name.encode()) for name in ("Ġé", "\u2581b", "<0x41>")
    ]
    assert spelling[4] == ("<\u2581end>", b"")


def test_with_no_library_every_token_is_labelled_by_its_id():
    spelling = Spelling(Tokenizer(None, {}))
    assert [spelling[0], spelling[70]] == [("token_id:0", b""), ("token_id:70", b"")]
