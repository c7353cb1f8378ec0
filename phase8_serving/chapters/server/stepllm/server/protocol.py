"""What a request may hold: OpenAI's fields, and the extra ones that vLLM has."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(min_length=1)]
TokenIds = list[Annotated[int, Field(ge=0)]]


class Fields(BaseModel):
    """A field that we do not know is refused, since it might have changed the answer."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class Sampling(Fields):
    """The fields that go into `SamplingParams` as they are. Unset ones take the model's default."""

    max_tokens: Count | None = None
    n: Count = 1
    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: StopString | list[StopString] = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False


class Generation(Sampling):
    model: str | None = None


class CompletionRequest(Generation):
    prompt: str | list[str] | TokenIds | list[TokenIds]

    @property
    def prompts(self) -> list[Any]:
        """Each is a text or a list of token ids."""
        several = isinstance(self.prompt, list) and self.prompt and type(self.prompt[0]) is not int
        return list(self.prompt) if several else [self.prompt]


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[dict[str, Any]]  # of the parts, the template accepts only text
    name: str | None = None


class ChatRequest(Generation):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None  # the newer name of max_tokens, and the stronger
    chat_template_kwargs: dict[str, Any] = {}


Body = ChatRequest | CompletionRequest
