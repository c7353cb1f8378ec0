"""The generation loop: run the model, pick a token, append it, and go round again.

The model remembers nothing between calls, so every new token costs a pass over the whole sequence.
"""

import time
from collections.abc import Iterator

import torch

from .common.process import refuse_forked_process
from .engine_config import EngineConfig
from .inputs import Inputs
from .loading.loader import find_model, load_model
from .outputs import RequestOutput, output_of
from .scheduling.request import Request
from .scheduling.stats import Stats, StepTrace
from .text.tokenizer import Tokenizer


class Engine:
    def __init__(self, config: EngineConfig) -> None:
        refuse_forked_process()
        folder = find_model(config.model)
        self.config = config
        self.tokenizer = Tokenizer.load(folder)
        self.model = load_model(folder)
        self.model_config = self.model.config
        self.new_request = Inputs(self.tokenizer, self.model_config).new_request
        self.stats = Stats()
        self.trace: list[StepTrace] = []

    def run(self, requests: list[Request]) -> Iterator[RequestOutput]:
        """Answer the requests one after another."""
        for request in requests:
            while request.finish_reason is None:
                self._step(request)
            yield output_of(request, self.tokenizer)

    @torch.inference_mode()
    def _step(self, request: Request) -> None:
        """Give the request one more token: the one that the model scores highest."""
        started, length = time.perf_counter(), len(request.token_ids)
        logits = self.model(torch.tensor(request.token_ids))  # [tokens, vocab]
        request.append(int(logits[-1].argmax()))  # only the last row speaks of a new token
        self._record(started, {request.request_id: length}, {request.request_id: 1})

    def _record(self, started: float, computed: dict[str, int], generated: dict[str, int]) -> None:
        self.stats.forward_calls += 1
        self.stats.computed_tokens += sum(computed.values())
        self.stats.generated_tokens += sum(generated.values())
        if self.config.trace:
            self.trace.append(StepTrace(time.perf_counter() - started, computed, generated))
