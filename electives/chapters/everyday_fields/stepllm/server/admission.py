"""From a request's fields to the engine's requests. Whatever else is wrong shows up here."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..llm import LLM
from ..protocol import ApiError
from ..protocol.fields import Fields
from ..protocol.requests import MAX_LOGPROBS, Body, ChatRequest, TokenizeRequest
from ..sampling_params import SamplingParams
from ..scheduling.request import Request
from ..text.chat import ChatTemplate
from ..text.prompts import Prompt


class Admission:
    """This runs on a spare thread, and touches nothing that the engine's thread changes."""

    def __init__(self, llm: LLM) -> None:
        self.engine = llm.engine
        self.defaults = llm.get_default_sampling_params()
        self.context = min(self.engine.max_model_len, self.engine.scheduler.kv.capacity)
        vocabulary = llm.tokenizer.library.get_vocab() if llm.tokenizer.library else {}
        self.longest_token = max(map(len, vocabulary), default=1)  # in characters, at most

    def requests(self, reply_id: str, body: Body) -> list[Request]:
        """One request for each prompt. One bad prompt refuses them all."""
        field = "messages" if isinstance(body, ChatRequest) else "prompt"
        with refusing(body, field):
            fields = body.sampling_fields()
            if isinstance(body, ChatRequest):
                fields.setdefault("max_tokens", None)  # a chat has no limit
            params = replace(self.defaults, **fields)
            template = self.engine.chat_template
            prompts = [render(template, body)] if isinstance(body, ChatRequest) else body.prompts
            token_ids = [self._encode(prompt, field) for prompt in prompts]
            self._check_logprobs(params, token_ids)
            salt = {"cache_salt": body.cache_salt}
            return [
                self.engine.new_request(
                    f"{reply_id}/{place}", salt | {"prompt_token_ids": ids}, params
                )
                for place, ids in enumerate(token_ids)
            ]

    def _encode(self, prompt: Prompt, field: str) -> Prompt:
        """Cheap checks go first: count the characters, then the tokens, then look at each."""
        if isinstance(prompt, str):
            if (fewest := len(prompt) // self.longest_token) >= self.context:
                raise self._too_long(f"{len(prompt)} characters, {fewest} tokens or more,", field)
            # A chat template writes its own BOS.
            prompt = self.engine.tokenizer.encode(prompt, add_special_tokens=field == "prompt")
        if len(prompt) >= self.context:
            raise self._too_long(f"{len(prompt)} tokens", field)
        return prompt

    def _too_long(self, size: str, field: str) -> ApiError:
        limit = "max_model_len" if self.context == self.engine.max_model_len else "max_kv_tokens"
        message = f"a prompt of {size} leaves no room for an answer: {limit} is {self.context}"
        if limit == "max_kv_tokens":
            message += ". The model can take more: start the server with a larger --max-kv-tokens"
        return ApiError(400, message, field, "context_length_exceeded")

    def _check_logprobs(self, params: SamplingParams, prompts: list[Prompt]) -> None:
        if params.logprobs is None:
            return
        longest = params.max_tokens or self.context
        tokens = params.n * sum(min(longest, self.context - len(prompt)) for prompt in prompts)
        if (count := tokens * (1 + params.logprobs)) > MAX_LOGPROBS:
            message = f"this could take {count} logprobs and the limit is {MAX_LOGPROBS}"
            raise ApiError(400, f"{message}: lower max_tokens or n", "logprobs")


def render(template: ChatTemplate, body: ChatRequest | TokenizeRequest) -> str:
    messages = [message.model_dump(exclude_none=True) for message in body.messages or []]
    return template.render(messages, body.variables())


@contextmanager
def refusing(body: Fields, field: str) -> Iterator[None]:
    """The engine's refusals become 400s, about the field that they open with, or else this one."""
    try:
        yield
    except ValueError as error:
        word = str(error).partition(" ")[0].rstrip(":")
        raise ApiError(400, str(error), word if word in body.model_fields_set else field) from None
