"""From a conversation to a prompt.

A chat model only continues text. It was trained on conversations written in one exact format, and
it ships that format as a Jinja template. The template is a stranger's code, so it runs sandboxed.
"""

import json
import reprlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .checks import check_choice, check_text
from .files import read_json

Message = Mapping[str, Any]  # {"role": "user", "content": "Hello"}


class ChatTemplate:
    def __init__(self, folder: Path, named_tokens: dict[str, str]) -> None:
        self.named_tokens = named_tokens
        file = folder / "chat_template.jinja"
        source = read_json(folder / "tokenizer_config.json").get("chat_template")
        if isinstance(source, list):  # several templates, by name
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        self.source: str | None = file.read_text("utf-8-sig") if file.is_file() else source

    def render(self, messages: Sequence[Message], options: Mapping[str, Any] | None = None) -> str:
        """The conversation as text, ending where the assistant's answer begins."""
        if self.source is None:
            raise ValueError("this model has no chat template: give it a plain prompt instead")
        if not isinstance(messages, list | tuple) or not messages:
            raise ValueError(f"messages must be a non-empty list, got {reprlib.repr(messages)}")
        variables = {**self.named_tokens, "add_generation_prompt": True, **(options or {})}
        variables["messages"] = [normalize(message) for message in messages]
        try:
            return self._template.render(variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError(f"the model's chat template failed: {error}") from error

    @cached_property
    def _template(self) -> Template:
        """Compiled with the settings and helpers that `transformers` gives to templates."""
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
        jinja.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        jinja.globals["raise_exception"] = refuse
        return jinja.from_string(self.source or "")


def refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def normalize(message: Message) -> Message:
    """Templates know few roles and only plain strings, and drop anything else without a word."""
    if not isinstance(message, Mapping):
        raise ValueError(f"a message has a role and a content, got {reprlib.repr(message)}")
    role, content = message.get("role"), message.get("content")
    check_choice("a message's role", role, "system", "developer", "user", "assistant", "tool")
    if isinstance(content, list):
        content = "\n".join(map(text_of, content))
    check_text("a message's content", content)
    return {**message, "role": "system" if role == "developer" else role, "content": content}


def text_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else part
    check_choice("the type of a content part", kind, "text")
    text = part.get("text") if isinstance(part, Mapping) else None
    check_text("the text of a content part", text)
    return str(text)
