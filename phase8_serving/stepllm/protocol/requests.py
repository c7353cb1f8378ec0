"""What a request may hold: OpenAI's fields, and the extra ones that vLLM has."""

from typing import Annotated, Any, Literal, get_type_hints

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model, model_validator

from ..sampling_params import SamplingParams

SAMPLING = get_type_hints(SamplingParams)  # by name, the type of each field
TokenIds = list[Annotated[int, Field(ge=0)]]


class Fields(BaseModel):
    """A field that we do not know is refused, since it might have changed the answer."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class StreamOptions(Fields):
    include_usage: bool = False


def in_range(value: Any, info: Any) -> Any:
    SamplingParams(**{info.field_name: value})  # which knows the range, and raises
    return value


def with_sampling_fields(model: type[Fields]) -> type[Fields]:
    """Add those of `SamplingParams` that it does not declare. Unset, each is None."""
    added: dict[str, Any] = {
        name: (Annotated[kind | None, AfterValidator(in_range)], None)
        for name, kind in SAMPLING.items()
        if name not in {*model.model_fields, "logprobs"}
    }
    return create_model(model.__name__, __base__=model, **added)


@with_sampling_fields
class Generation(Fields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, AfterValidator(in_range)] = SamplingParams.n

    def sampling_fields(self) -> dict[str, Any]:
        """What it sets of `SamplingParams`, whichever of the API's names it uses."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        if "max_completion_tokens" in given:  # the newer name, and the stronger
            given["max_tokens"] = given["max_completion_tokens"]
        return {name: value for name, value in given.items() if name in SAMPLING}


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
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    chat_template_kwargs: dict[str, Any] = {}


Body = ChatRequest | CompletionRequest
