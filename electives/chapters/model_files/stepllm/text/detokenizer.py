"""An answer's text, built token by token. Text that has been shown is never taken back.

A token cannot be decoded alone: it may be half a character, and whether it begins with a space can
depend on what came before. Decoding the whole answer every time would be right but ever slower, so
we decode a short window: the last tokens that gave text, then those that have not yet.
"""

from collections.abc import Sequence
from itertools import islice

from .tokenizer import Tokenizer

BROKEN = "\ufffd"  # what the bytes of an incomplete character decode to


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stop: Sequence[str]) -> None:
        self.tokenizer = tokenizer
        self.text = ""  # safe to show
        self.stopped = False  # by a stop string
        self._held = ""  # decoded, but it may be the start of a stop string
        self._marks, self.stop = mark_special_tokens(stop, tokenizer)
        self._start_window(last_character(prompt, tokenizer))

    def add(self, token_id: int) -> None:
        text, waiting = self.tokenizer.text_of(token_id), len(self._window) > self._context_length
        if token_id in self._marks:
            self._release(self._marks[token_id])
        elif self.tokenizer.joins_bytes and not waiting and BROKEN not in text:
            self._release(text)  # the usual case, in which no context matters
        elif text or has_text([token_id], self.tokenizer):
            self._release(self._decode(token_id))
            if len(self._window) > self._context_length + 32 and not self.stopped:
                self._shorten_window()

    def flush(self) -> None:
        """The answer has ended, so whatever was held back will not be completed."""
        if not self.stopped:
            self._release(self.tokenizer.decode(self._window)[self._seen :])
            self._show(self._held)

    def _start_window(self, context: list[int]) -> None:
        self._window = context
        self._context_length = len(context)
        self._seen = len(self.tokenizer.decode(context))  # characters already passed on

    def _decode(self, token_id: int) -> str:
        """The whole characters that this token completes."""
        self._window.append(token_id)
        decoded = self.tokenizer.decode(self._window)
        new = decoded.rstrip(BROKEN)[self._seen :]
        self._seen += len(new)
        if not decoded.endswith(BROKEN):
            self._start_window(self._window[self._context_length :])
        return new

    def _shorten_window(self) -> None:
        """Invalid bytes never make a character. Only the last three need to go on waiting."""
        waiting = len(self.tokenizer.decode(self._window)) - self._seen
        del self._window[self._context_length + 8 : -16]
        self._seen = len(self.tokenizer.decode(self._window)) - min(waiting, 3)
        self._release(BROKEN * (waiting - 3))

    def _release(self, new: str) -> None:
        if self.stop:
            safe, self._held, self.stopped = split_at_stop(self._held + new, self.stop)
            self._show(safe)
        else:
            self.text += new

    def _show(self, text: str) -> None:
        for mark in self._marks.values():
            text = text.replace(mark, "")
        self.text += text


def has_text(token_ids: list[int], tokenizer: Tokenizer) -> bool:
    """Special and unknown ids have none. Twice over, since a first space may be stripped."""
    return bool(tokenizer.decode(token_ids * 2))


def last_character(prompt: list[int], tokenizer: Tokenizer) -> list[int]:
    """The prompt's last tokens that make whole text. After them, an answer keeps its space."""
    tail = list(islice((i for i in reversed(prompt) if i not in tokenizer.special_texts), 8))[::-1]
    for end in range(len(tail), 0, -1):
        for start in reversed(range(end)):
            context = tail[start:end]
            if has_text(context, tokenizer) and BROKEN not in tokenizer.decode(context):
                return context
    return []


def mark_special_tokens(
    stop: Sequence[str], tokenizer: Tokenizer
) -> tuple[dict[int, str], list[str]]:
    """A special token is never shown, yet a stop string may spell one out.

    Each such token gets a mark: a lone surrogate, which no text holds. Return the marks by token
    id, and the stop strings both as they are and with marks in place of those tokens.
    """
    marks: dict[int, str] = {}
    marked = list(stop)
    for token_id, text in tokenizer.special_texts.items() if stop else ():
        if any(text in string for string in stop):
            marks[token_id] = chr(0xD800 + len(marks))
            marked = [string.replace(text, marks[token_id]) for string in marked]
    return marks, list(dict.fromkeys([*stop, *marked]))


def split_at_stop(text: str, stop: Sequence[str]) -> tuple[str, str, bool]:
    """Return the text that can be shown, the text to hold back, and whether to stop.

    If a stop string occurs, the text ends before the earliest one, and nothing is held. Otherwise
    we hold the longest ending that a stop string begins with.
    """
    if matches := [text.index(string) for string in stop if string in text]:
        return text[: min(matches)], "", True
    for start in range(len(text) if stop else 0):
        if any(string.startswith(text[start:]) for string in stop):
            return text[:start], text[start:], False
    return text, "", False
