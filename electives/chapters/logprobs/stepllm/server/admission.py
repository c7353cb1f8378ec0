"""From a request's fields to the engine's requests. Whatever else is wrong shows up here."""

from dataclasses import replace

from ..inputs import Prompt
from ..llm import LLM
from ..sampling_params import SamplingParams
from ..scheduling.request import Request
from .errors import ApiError
from .protocol import Body, ChatRequest, Sampling


class Admission:
    """This runs on a spare thread, and touches nothing that the engine's thread changes."""

    def __init__(self, llm: LLM) -> None:
        self.engine = llm.engine
        self.defaults = llm.get_default_sampling_params()
        self.context = min(self.engine.max_model_len, self.engine.scheduler.kv.capacity)

    def requests(self, reply_id: str, body: Body) -> list[Request]:
        """One request for each prompt. One bad prompt refuses them all."""
        field = "messages" if isinstance(body, ChatRequest) else "prompt"
        try:
            params = self._params(body)
            prompts = [self._render(body)] if isinstance(body, ChatRequest) else body.prompts
            token_ids = [self._encode(prompt, field) for prompt in prompts]
            return [
                self.engine.new_request(f"{reply_id}/{place}", ids, params)
                for place, ids in enumerate(token_ids)
            ]
        except ValueError as error:
            raise ApiError(400, str(error), field) from None

    def _params(self, body: Body) -> SamplingParams:
        fields = body.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        if isinstance(body, ChatRequest):
            if body.top_logprobs and not body.logprobs:
                raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
            fields["logprobs"] = body.top_logprobs if body.logprobs else None
            fields["max_tokens"] = body.max_completion_tokens or body.max_tokens  # None: no limit
        else:
            fields["logprobs"] = body.logprobs
        return replace(self.defaults, **fields)

    def _render(self, body: ChatRequest) -> str:
        messages = [message.model_dump(exclude_none=True) for message in body.messages]
        return self.engine.chat_template.render(messages, body.chat_template_kwargs)

    def _encode(self, prompt: Prompt, field: str) -> Prompt:
        if isinstance(prompt, str):
            # A chat template writes its own BOS.
            prompt = self.engine.tokenizer.encode(prompt, add_special_tokens=field == "prompt")
        return prompt
