"""From a request's fields to the engine's requests. Whatever else is wrong shows up here."""

from dataclasses import replace

from ..llm import LLM
from ..protocol import ApiError
from ..protocol.requests import Body, ChatRequest
from ..scheduling.request import Request


class Admission:
    """This runs on a spare thread, and touches nothing that the engine's thread changes."""

    def __init__(self, llm: LLM) -> None:
        self.llm, self.engine = llm, llm.engine
        self.defaults = llm.get_default_sampling_params()
        self.context = min(self.engine.max_model_len, self.engine.scheduler.kv.capacity)

    def requests(self, reply_id: str, body: Body) -> list[Request]:
        """One request for each prompt. One bad prompt refuses them all."""
        field = "messages" if isinstance(body, ChatRequest) else "prompt"
        try:
            fields = body.sampling_fields()
            if isinstance(body, ChatRequest):
                fields.setdefault("max_tokens", None)  # a chat has no limit
            params = replace(self.defaults, **fields)
            prompts = [self._encode(body)] if isinstance(body, ChatRequest) else body.prompts
            return [
                self.engine.new_request(f"{reply_id}/{place}", prompt, params)
                for place, prompt in enumerate(prompts)
            ]
        except ValueError as error:
            raise ApiError(400, str(error), field) from None

    def _encode(self, body: ChatRequest) -> list[int]:
        messages = [message.model_dump(exclude_none=True) for message in body.messages]
        return self.llm.encode_chat(messages, body.chat_template_kwargs)
