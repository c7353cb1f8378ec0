"""What a request may hold: OpenAI's fields, and the extra ones that vLLM has."""

from typing import Annotated, Any, Literal, get_type_hints

from pydantic import AfterValidator, Field, create_model

from ..sampling_params import SamplingParams
from .fields import Fields

SAMPLING = get_type_hints(SamplingParams)  # by name, the type of each field
TokenIds = list[Annotated[int, Field(ge=0)]]


class StreamOptions(Fields):
    IGNORED = Fields.IGNORED | {"include_obfuscation"}
    NEUTRAL = {"continuous_usage_stats": [False]}

    include_usage: bool = False


def in_range(value: Any, info: Any) -> Any:
    SamplingParams(**{info.field_name: value})  # which knows the range, and raises
    return value


def with_sampling_fields(model: type[Fields]) -> type[Fields]:
    """Add those of `SamplingParams` that it does not declare. Unset, each is None."""
    added: dict[str, Any] = {
        name: (Annotated[kind | None, AfterValidator(in_range)], None)
        for name, kind in SAMPLING.items()
        if name not in {*model.model_fields, "logprobs", "prompt_logprobs"}
    }
    return create_model(model.__name__, __base__=model, **added)


@with_sampling_fields
class Generation(Fields):
    IGNORED = Fields.IGNORED | {"user", "safety_identifier", "metadata", "store", "service_tier"}
    IGNORED |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction"}
    NEUTRAL = {"logit_bias": [{}], "echo": [False], "best_of": [1], "min_tokens": [0]}
    NEUTRAL |= {"skip_special_tokens": [True]}

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions.model_construct()
    n: Annotated[int, AfterValidator(in_range)] = SamplingParams.n

    def sampling_fields(self) -> dict[str, Any]:
        """What it sets of `SamplingParams`, whichever of the API's names it uses."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        if "max_completion_tokens" in given:  # the newer name, and the stronger
            given["max_tokens"] = given["max_completion_tokens"]
        return {name: value for name, value in given.items() if name in SAMPLING}


class CompletionRequest(Generation):
    NEUTRAL = Generation.NEUTRAL | {"suffix": [""]}

    prompt: str | list[str] | TokenIds | list[TokenIds]

    @property
    def prompts(self) -> list[Any]:
        """Each is a text or a list of token ids."""
        several = isinstance(self.prompt, list) and self.prompt and type(self.prompt[0]) is not int
        return list(self.prompt) if several else [self.prompt]


class TextPart(Fields):
    type: Literal["text"]
    text: str


class Message(Fields):
    # Clients send our own answers back as history, with whatever their SDK has added.
    NEUTRAL = {"tool_calls": [[]], "annotations": [[]], "refusal": [""]}
    NEUTRAL |= {"images": [[]], "thinking_blocks": [[]], "reasoning_details": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None
    reasoning_content: str | None = None


class ChatRequest(Generation):
    IGNORED = Generation.IGNORED | {"parallel_tool_calls"}
    NEUTRAL = Generation.NEUTRAL | {"modalities": [["text"]], "verbosity": ["medium"]}
    NEUTRAL |= {"functions": [[]], "function_call": ["none", "auto"]}
    NEUTRAL |= {"tools": [[]], "tool_choice": ["none", "auto"]}
    NEUTRAL |= {"response_format": [{"type": "text"}]}

    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    chat_template_kwargs: dict[str, Any] = {}


Body = ChatRequest | CompletionRequest
