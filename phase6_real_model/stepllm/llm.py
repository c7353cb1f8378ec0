"""The front door: prompts in, finished answers out."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .engine import Engine
from .engine_config import EngineConfig
from .inputs import Prompt
from .outputs import RequestOutput
from .sampling_params import SamplingParams
from .text.chat import Message


class LLM:
    def __init__(self, model: str | Path = "tiny", **options: Any) -> None:
        """Load a model. The options are the fields of `EngineConfig`."""
        self.engine = Engine(EngineConfig(model=model, **options))
        self.tokenizer = self.engine.tokenizer
        self.stats, self.trace = self.engine.stats, self.engine.trace
        self._ids = map(str, itertools.count())

    def get_default_sampling_params(self, **changes: Any) -> SamplingParams:
        """What the model's `generation_config.json` recommends, with any changes."""
        try:
            recommended = SamplingParams(**self.engine.sampling_defaults)
        except ValueError as error:
            raise ValueError(f"the model's generation_config.json: {error}") from None
        return replace(recommended, **changes)

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answer every prompt, in order. One bad prompt refuses the call before any work starts."""
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        requests = [
            self.engine.new_request(next(self._ids), prompt, params)
            for prompt, params in pair_up(prompts, sampling_params)
        ]
        for request in requests:
            request.streamed = False  # so that no step copies or decodes an unfinished answer
        results = {}
        with (
            self.engine.lock,
            tqdm(total=len(requests), unit="prompt", leave=False, disable=not use_tqdm) as bar,
            closing(self.engine.run(requests)) as progress,
        ):
            for result in progress:
                results[result.request_id] = result
                bar.update()
                if result.error:  # raising would lose the other answers
                    warnings.warn(f"request {result.request_id}: {result.error}", stacklevel=2)
        return [results[request.request_id] for request in requests]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them. By default an answer runs to its end."""
        several = isinstance(messages, list) and messages and isinstance(messages[0], list)
        conversations: Sequence[Any] = messages if several else [messages]
        prompts = [self.encode_chat(chat, chat_template_kwargs) for chat in conversations]
        params = sampling_params or self.get_default_sampling_params(max_tokens=None)
        return self.generate(prompts, params, use_tqdm)

    def encode_chat(
        self, messages: Sequence[Message], chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> list[int]:
        """A conversation's prompt. The template writes its own BOS, so the tokenizer must not."""
        text = self.engine.chat_template.render(messages, chat_template_kwargs)
        return self.tokenizer.encode(text, add_special_tokens=False)


def pair_up(
    prompts: str | Sequence[Prompt], params: SamplingParams | Sequence[SamplingParams] | None
) -> list[tuple[Prompt, SamplingParams]]:
    """Give each prompt its params: one set shared by all, or one each."""
    if isinstance(prompts, str):
        prompts = [prompts]
    if not isinstance(prompts, Sequence):
        raise ValueError(f"prompts must be a string or a list, got {type(prompts).__name__}")
    if not isinstance(params, Sequence):
        params = [SamplingParams() if params is None else params] * len(prompts)
    if len(params) != len(prompts):
        raise ValueError(f"got {len(prompts)} prompts but {len(params)} SamplingParams")
    return list(zip(prompts, params, strict=True))
