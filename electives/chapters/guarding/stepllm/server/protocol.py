"""What a request may hold: OpenAI's fields, and the extra ones that vLLM has."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from .errors import ApiError
from .fields import Fields, Items, cut_off

# The limits that keep one request from taking everyone's time.
MAX_ANSWERS = 256  # its prompts times n
MAX_MESSAGES = 1024
MAX_PARTS = 32  # of one message's content
MAX_STOP_STRINGS = 16  # each is searched for after every token
MAX_STOP_LENGTH = 256
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 1_000_000  # in one response: over all its answers, tokens and alternatives

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Scalar = bool | int | float | str | None  # nothing that a template could loop over for long
TokenIds = Items[Annotated[int, Field(ge=0)]]


class StreamOptions(Fields):
    IGNORED = Fields.IGNORED | {"include_obfuscation"}
    NEUTRAL = {"continuous_usage_stats": [False]}

    include_usage: bool = False


class Sampling(Fields):
    """The fields that go into `SamplingParams` as they are. Unset ones take the model's default."""

    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] = 1
    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: StopString | Annotated[Items[StopString], Field(max_length=MAX_STOP_STRINGS)] = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=256)] = []
    ignore_eos: bool = False


class Generation(Sampling):
    IGNORED = Fields.IGNORED | {"user", "safety_identifier", "metadata", "store", "service_tier"}
    IGNORED |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction"}
    NEUTRAL = {"logit_bias": [{}], "echo": [False], "best_of": [1], "min_tokens": [0]}
    NEUTRAL |= {"skip_special_tokens": [True]}

    model: str | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions.model_construct()


class CompletionRequest(Generation):
    NEUTRAL = Generation.NEUTRAL | {"suffix": [""]}

    prompt: str | Items[str] | TokenIds | Items[TokenIds]
    logprobs: Alternatives | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def count_before_reading(cls, prompt: Any) -> Any:
        count = len(prompt) if isinstance(prompt, list) else 1
        if count > MAX_ANSWERS and isinstance(prompt[0], str | list):
            message = f"there are {count} prompts, and the limit is {MAX_ANSWERS}"
            raise ApiError(400, message, "prompt")
        return prompt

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
    content: str | Annotated[Items[TextPart], Field(max_length=MAX_PARTS)]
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

    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None  # the newer name of max_tokens, and the stronger
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: Annotated[dict[str, Scalar], Field(max_length=64), cut_off(64)] = {}


Body = ChatRequest | CompletionRequest
