"""What a request may hold: OpenAI's fields, and the extra ones that vLLM has."""

from typing import Annotated, Any, Literal

from pydantic import Field

from .fields import Fields

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(min_length=1)]
TokenIds = list[Annotated[int, Field(ge=0)]]


class StreamOptions(Fields):
    IGNORED = Fields.IGNORED | {"include_obfuscation"}
    NEUTRAL = {"continuous_usage_stats": [False]}

    include_usage: bool = False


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
    IGNORED = Fields.IGNORED | {"user", "safety_identifier", "metadata", "store", "service_tier"}
    IGNORED |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction"}
    NEUTRAL = {"logit_bias": [{}], "echo": [False], "best_of": [1], "min_tokens": [0]}
    NEUTRAL |= {"skip_special_tokens": [True]}

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions.model_construct()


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
    NEUTRAL = Generation.NEUTRAL | {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "verbosity": ["medium"],
    }

    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None  # the newer name of max_tokens, and the stronger
    chat_template_kwargs: dict[str, Any] = {}


Body = ChatRequest | CompletionRequest
