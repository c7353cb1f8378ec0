"""Text to token ids and back, for a client that has no tokenizer. The formats are vLLM's."""

from ..common.checks import check_int
from ..engine import Engine
from ..protocol.requests import DetokenizeRequest, TemplateFields, TokenizeRequest
from ..protocol.sse import Json
from ..protocol.tools import ToolFields
from .admission import refusing, render


def tokenize(engine: Engine, body: TokenizeRequest) -> Json:
    """The text may be too long for the model: that is what a client wants to find out."""
    with refusing(body, "messages" if body.messages else "prompt"):
        if (body.prompt is None) == (body.messages is None):
            raise ValueError("give either prompt or messages")
        for name in TemplateFields.model_fields | ToolFields.model_fields:
            if body.messages is None and name in body.model_fields_set and getattr(body, name):
                raise ValueError(f"{name} needs messages")
        text = render(engine.chat_template, body) if body.prompt is None else body.prompt
        special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
        token_ids = engine.tokenizer.encode(text, special)
    labels = [engine.spelling[i][0] for i in token_ids] if body.return_token_strs else None
    return {"count": len(token_ids), "tokens": token_ids, "token_strs": labels}


def detokenize(engine: Engine, body: DetokenizeRequest) -> Json:
    with refusing(body, "tokens"):
        check_int("a token id", max(body.tokens, default=0), 0, engine.model_config.vocab_size - 1)
    return {"prompt": engine.tokenizer.decode(body.tokens, skip_special_tokens=False)}
