"""The front door: prompts in, finished answers out."""

import itertools
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .engine import Engine
from .engine_config import EngineConfig
from .inputs import Prompt
from .outputs import RequestOutput
from .sampling_params import SamplingParams


class LLM:
    def __init__(self, model: str | Path = "tiny", **options: Any) -> None:
        """Load a model. The options are the fields of `EngineConfig`."""
        self.engine = Engine(EngineConfig(model=model, **options))
        self.tokenizer = self.engine.tokenizer
        self.stats, self.trace = self.engine.stats, self.engine.trace
        self._ids = map(str, itertools.count())

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answer every prompt, in order. One bad prompt refuses the call before any work starts."""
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
        return [results[request.request_id] for request in requests]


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
