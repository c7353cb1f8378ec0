"""A stranger's grammar is compiled in a process of its own first.

A chain of 2,000 rules overflows the compiler's stack, and a long regular expression can keep it
busy for minutes. In our process we could neither survive the one nor stop the other.
"""

import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance

MAX_SECONDS = 5
STACK_BYTES = 2**20  # less than any thread of ours has
# By default, where only one text can follow, only the tokenizer's own way to split it is allowed.
# That calls back into Python, where it would swallow a Ctrl-C.
OPTIONS = '\n%llguidance {"no_forcing": true}'
# A terminal's Ctrl-C asks a server to finish its requests, so it must not reach the trial.
APART: dict[str, Any] = {"start_new_session": True}
APART["creationflags"] = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)  # on Windows


def try_elsewhere(source: str) -> str:
    """Return the grammar, if it compiles."""
    command, data = [sys.executable, "-P", __file__], source.encode()
    try:
        trial = subprocess.run(
            command, input=data, capture_output=True, timeout=MAX_SECONDS, **APART
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"it takes more than {MAX_SECONDS} seconds to compile") from None
    if trial.returncode == -signal.SIGTERM:  # a service manager sends it to all of our processes
        return try_elsewhere(source)
    if trial.returncode not in (0, 1):
        raise ValueError("it is nested too deeply, or its rules or $refs form too long a chain")
    if trial.returncode:
        raise ValueError((trial.stdout or trial.stderr).decode(errors="replace")[-400:])
    return source


def new_matcher(tokenizer: llguidance.LLTokenizer, lark: str) -> llguidance.LLMatcher:
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(tokenizer, lark + OPTIONS, log_level=0, limits=limits)
    # Much is put off until the first mask. And some grammars cannot take a token back.
    first = int.from_bytes(matcher.compute_bitmask(), "little").bit_length() - 1
    matcher.rollback(matcher.try_consume_tokens([first]))
    if matcher.is_error():
        raise ValueError(reason(matcher))
    return matcher


def reason(matcher: llguidance.LLMatcher) -> str:
    """The matcher's error in one short line, without its quotation of the whole grammar."""
    error = re.split(r"\n +\d+ \||\n<", matcher.get_error())[0]
    error = " ".join(error.replace("NoExtensionBias", "no text fits it").split())
    return error if len(error) < 300 else f"{error[:150]} ... {error[-150:]}"


def main() -> int:
    try:
        new_matcher(llguidance.LLTokenizer("byte"), sys.stdin.buffer.read().decode())
    except ValueError as error:
        sys.stdout.buffer.write(str(error)[:400].encode())
        return 1
    return 0


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    sys.exit(ThreadPoolExecutor().submit(main).result())
