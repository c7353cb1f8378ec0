"""A reasoning model begins its answer with its thoughts, between <think> and </think>."""

from .detokenizer import split_at_stop

OPEN, CLOSE = "<think>", "</think>"
PARSER_NAMES = "qwen3", "deepseek_r1"  # what vLLM calls this format


class ThoughtSplitter:
    """Parts the two while they stream. The whitespace around the tags belongs to neither."""

    def __init__(self, prompt: str, gap: str | None = None) -> None:
        """Some templates write the opening tag. `gap` narrows the whitespace after the closing."""
        self.stage = "inside" if prompt.rstrip().endswith(OPEN) else "before"
        self.gap = gap
        self._held = ""  # may be the start of a tag
        self._blank = ""  # whitespace, which waits for more text after it
        self._known = 0  # how much of `_held` the client wrote itself
        self._has_thoughts = False

    def begin(self, text: str) -> str:
        """Read the start of a message that is continued. Return what of it may be the answer."""
        _, answer = self.feed(text, False)
        self._blank, self._known = "", len(self._held)
        return self._held if self.stage == "before" else answer

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """Return the thoughts and the answer that this piece has made certain."""
        thoughts, text, self._held = "", self._held + text, ""
        if self.stage == "before":
            text = self._open(text, last)
        if self.stage == "inside":
            thoughts, text = self._think(text, last)
        if self.stage == "after" and (text := text.lstrip(self.gap)):
            self.stage = "answer"
        return thoughts, text

    def _open(self, text: str, last: bool) -> str:
        start = text.lstrip()
        self._blank += text.removesuffix(start)
        if start.startswith(OPEN):
            self.stage, self._known = "inside", 0
            return start.removeprefix(OPEN)
        if OPEN.startswith(start) and not last:
            self._held = start
            return ""
        self.stage = "answer"
        return self._blank + start[self._known :]

    def _think(self, text: str, last: bool) -> tuple[str, str]:
        thoughts, closed, rest = text.partition(CLOSE)
        if closed:
            self.stage = "after"
        elif not last:
            _, self._held, _ = split_at_stop(thoughts[-len(CLOSE) :], [CLOSE])
        if thoughts := thoughts.removesuffix(self._held):
            thoughts, self._known = thoughts[self._known :], 0
        if not thoughts.strip():
            self._blank += thoughts
            return "", rest
        shown = self._blank + thoughts if self._has_thoughts else thoughts.lstrip()
        self._blank, self._has_thoughts = thoughts[len(thoughts.rstrip()) :], True
        return shown.rstrip(), rest
