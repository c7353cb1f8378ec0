"""From a conversation to a prompt.

A chat model only continues text. It was trained on conversations written in one exact format, and
it ships that format as a Jinja template. The template is a stranger's code, so it runs sandboxed.
"""

import json
import reprlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..common.checks import check_choice, check_text
from ..common.files import read_json

Message = Mapping[str, Any]  # {"role": "user", "content": "Hello"}


class ChatTemplate:
    def __init__(self, folder: Path, named_tokens: dict[str, str]) -> None:
        self.named_tokens = named_tokens
        self.source = read_template(folder)
        self._compile = cache(compile_template)  # on first use, so that only chat can fail

    def render(self, messages: Sequence[Message], options: Mapping[str, Any] | None = None) -> str:
        """The conversation as text, ending where the assistant's answer begins."""
        if not isinstance(messages, list | tuple) or not messages:
            raise ValueError(f"messages must be a non-empty list, got {reprlib.repr(messages)}")
        variables = {**self.named_tokens, "tools": None, "documents": None, **(options or {})}
        variables["messages"] = [normalize(message) for message in messages]
        for name in "chat_template", "continue_final_message", "tools":  # not supported
            check_choice(name, variables.get(name), None, False)
        if self.source is None:
            raise ValueError("this model has no chat template: give it a plain prompt instead")
        try:
            return self._compile(self.source).render({"add_generation_prompt": True} | variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError(f"the model's chat template failed: {error}") from error


def read_template(folder: Path) -> str | None:
    """A file of its own wins over `tokenizer_config.json`."""
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text("utf-8-sig")
    source = read_json(folder / "tokenizer_config.json").get("chat_template")
    if not isinstance(source, str | None):
        raise ValueError(f"{folder} has several chat templates, which is not supported")
    return source


def compile_template(source: str) -> Template:
    """With the settings and helpers that `transformers` gives to templates."""
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = to_json
    jinja.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    jinja.globals["raise_exception"] = refuse
    return jinja.from_string(source)


def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **how: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **how)


def refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def normalize(message: Message) -> dict[str, Any]:
    """Templates know few roles and only plain strings, and drop anything else without a word."""
    if not isinstance(message, Mapping):
        raise ValueError(f"a message has a role and a content, got {reprlib.repr(message)}")
    role, content = message.get("role"), message.get("content")
    check_choice("a message's role", role, "system", "developer", "user", "assistant", "tool")
    if isinstance(content, list):
        content = "\n".join(map(text_of, content))
    check_text("a message's content", content)
    fields = {name: value for name, value in message.items() if value is not None}
    return {**fields, "role": "system" if role == "developer" else role, "content": content}


def text_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else part
    check_choice("the type of a content part", kind, "text")
    text = part.get("text") if isinstance(part, Mapping) else None
    check_text("the text of a content part", text)
    return str(text)
