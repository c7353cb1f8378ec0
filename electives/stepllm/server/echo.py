"""`echo`: the prompt comes back ahead of its answer, with logprobs if those were asked for.

That is how an evaluation harness scores a text over HTTP. It sends a question with one of its
options as the prompt, and adds up the logprobs of the option's tokens.
"""

from ..text.spelling import Spelling
from .job import Delta
from .logprobs import Offset, completion_logprobs
from .sse import Json


def prompt_logprobs(prompt: Delta, spelling: Spelling) -> Json:
    """The columns of `completion_logprobs`. Nothing predicts the first token, so it has nulls."""
    first, *rest = prompt.token_ids
    scored = Delta(prompt.index, "", rest, prompt.logprobs)
    columns = completion_logprobs(scored, spelling, Offset())
    return {
        "tokens": [spelling[first][0], *columns["tokens"]],
        "token_logprobs": [None, *columns["token_logprobs"]],
        "top_logprobs": [None, *columns["top_logprobs"]],
        "text_offset": text_offsets(prompt.text, prompt.token_ids, spelling),
    }


def text_offsets(text: str, token_ids: list[int], spelling: Spelling) -> list[int]:
    """Where in the text each token starts. A tokenizer may have added a BOS, or a first space."""
    offset, starts = Offset(), []
    for token_id in token_ids:
        label, data = spelling[token_id]
        if not data and text.startswith(label, offset.count):  # a special token that was typed
            data = label.encode()
        if not text.startswith(" ", offset.count):
            data = data.removeprefix(b" ")
        starts.append(min(offset.before(data), len(text)))
    return starts
