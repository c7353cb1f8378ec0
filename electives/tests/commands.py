"""What the tests of the `stepllm` command share."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

from ..stepllm import SamplingParams
from ..stepllm.cli import main

GREEDY = SamplingParams(temperature=0, max_tokens=8)
SHORT = "--temperature", "0", "--max-tokens", "8"
PROMPTS = ["Once upon a time, a café", 'The "狐狸" 🦊\u2028ran']


def stepllm(command, *words, stdin="", terminal=False):
    """Run a command line in this process. Return its status, its output and its errors."""
    stream = io.TextIOWrapper(io.BytesIO(stdin.encode()), encoding="utf-8")
    stream.isatty = lambda: terminal
    out, err = io.StringIO(), io.StringIO()
    with patch.object(sys, "stdin", stream), redirect_stdout(out), redirect_stderr(err):
        try:
            status = main([command, "--attention-backend", "reference", *map(str, words)])
        except SystemExit as exit:
            status = exit.code
    return status, out.getvalue(), err.getvalue()


def assert_refused(result, cause):
    status, out, err = result
    assert status != 0 and out == ""
    assert cause in err and err.count("\n") == 1


def user(text):
    return {"role": "user", "content": text}


def text_of(results):
    return results[0].outputs[0].text
