"""`Guard._check_key`."""

import pytest

from ...stepllm.protocol import ApiError
from ...stepllm.server.guard import Guard


def lets_in(api_key, header):
    """The header is given as it is on the wire."""
    try:
        Guard(None, api_key, max_body_bytes=1)._check_key(header.decode("latin-1"))
    except ApiError as error:
        assert (error.status, error.code) == (401, "invalid_api_key")
        return False
    return True


def test_case_matters_in_the_key_but_not_in_the_word_bearer():
    assert lets_in("Sesame", b"BEARER Sesame") and lets_in("Sesame", b"bEaReR Sesame")
    assert not lets_in("Sesame", b"Bearer sesame")


def test_a_key_may_hold_spaces_and_the_word_bearer():
    assert lets_in("a Bearer b", b"Bearer a Bearer b")
    assert not lets_in("a Bearer b", b"Bearer a")


@pytest.mark.parametrize(
    "header",
    [b"Bearer", b"Bearer ", b"Bearerkey", b"Bearer:key", b"Bearers key", b"Bear key", b"Bearer ey"]
    + [b"Bearer key key", b"Bearer a key", b"Bearer key\0", b"B\xe9arer key"],
)
def test_a_header_that_is_nearly_right_is_refused(header):
    assert not lets_in("key", header)


def test_a_key_with_accents_counts_only_in_utf_8():
    assert lets_in("voilà", "Bearer voilà".encode())
    assert not lets_in("voilà", "Bearer voilà".encode("latin-1"))


def test_the_key_is_not_compared_by_an_operator_that_stops_at_the_first_difference():
    class Watched:
        def __eq__(self, other):
            assert not other, "the time that == and != take depends on how much is right"
            return False

        def __ne__(self, other):
            return not self == other

    class Bytes(Watched, bytes):
        __hash__ = bytes.__hash__

    class Key(Watched, str):
        __hash__ = str.__hash__

        def encode(self, *args, **kwargs):
            return Bytes(super().encode(*args, **kwargs))

    assert lets_in(Key("sesame"), b"Bearer sesame")
    assert not lets_in(Key("sesame"), b"Bearer sesamy")
