"""Say why a test failed, without giving away the reference's source or a private test."""

import ast
import linecache
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..homework.source import members

PRIVATE = "private/"  # under tests/
REFERENCE = "(the reference)"


@dataclass(frozen=True)
class Explainer:
    folder: Path
    hidden: Sequence[str]  # the reference's functions, as "file.py::Class.method" or "method"
    show_private: bool

    def is_secret(self, test: str) -> bool:
        return test.startswith(f"tests/{PRIVATE}") and not self.show_private

    def explain(self, what: str, error: BaseException) -> str:
        """The test's own line, the last lines of the course's code that ran, and the error."""
        secret, spans = self.is_secret(what), self._hidden_spans()
        within = self.folder / "stepllm" if secret else self.folder
        stack = traceback.extract_tb(error.__traceback__)
        frames = [frame for frame in stack if Path(frame.filename).is_relative_to(within)]
        # A test's name ends with its parameters, in brackets.
        lines = [f"{what.partition('[')[0] if secret else what} did not pass:"]
        for frame in frames[:1] + frames[1:][-2:]:
            path = Path(frame.filename)
            file = path.relative_to(self.folder).as_posix()
            is_hidden = frame.name in self.hidden or (path, frame.lineno) in spans
            quote = REFERENCE if is_hidden else frame.line
            lines.append(f"  {file}, in {frame.name}: {'...' if self.is_secret(file) else quote}")
        if secret:
            return "\n".join([*lines, f"  {type(error).__name__} (a private test says no more)"])
        message = self.censor(f"{type(error).__name__}: {error}")[:1500].splitlines()[:12]
        return "\n".join([*lines, *(f"  {line}" for line in message)])

    def censor(self, message: str) -> str:
        """Numba's and Triton's errors quote the lines that they could not compile."""
        quotes = {linecache.getline(str(path), n).strip() for path, n in self._hidden_spans()}
        lines = message.splitlines()
        return "\n".join(REFERENCE if line.strip() in quotes - {""} else line for line in lines)

    def _hidden_spans(self) -> set[tuple[Path, int]]:
        """By line, since a comprehension or an inner function has a frame with another name."""
        spans: set[tuple[Path, int]] = set()
        for file, _, name in (target.partition("::") for target in self.hidden if "::" in target):
            path = self.folder / "stepllm" / file
            with suppress(OSError, SyntaxError, KeyError):
                node = members(ast.parse(path.read_bytes()).body)[name]
                spans |= {(path, n) for n in range(node.lineno, (node.end_lineno or 0) + 1)}
        return spans
