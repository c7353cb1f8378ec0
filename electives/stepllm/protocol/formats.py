"""The two ways to ask for a format: OpenAI's `response_format`, and vLLM's `structured_outputs`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ..sampling_params import StructuredOutputsParams
from .fields import Fields, Items

Schema = dict[str, Any]


class JsonSchema(Fields):
    # A schema is always enforced, and never shown.
    IGNORED = Fields.IGNORED | {"name", "description", "strict"}

    content: Annotated[Schema, Field(alias="schema")]


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Fields):
    schema_or_text: Annotated[Schema | str | None, Field(alias="json")] = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


class FormatFields(Fields):
    response_format: ResponseFormat = ResponseFormat.model_construct(type="text")
    structured_outputs: StructuredOutputs | None = None

    def format(self) -> StructuredOutputsParams | None:
        kind, schema = self.response_format.type, self.response_format.json_schema
        if (kind == "json_schema") != (schema is not None):
            raise ValueError("response_format has a json_schema if and only if that is its type")
        if self.structured_outputs and kind != "text":
            raise ValueError("response_format and structured_outputs exclude each other")
        if self.structured_outputs:
            fields = dict(self.structured_outputs)
            return StructuredOutputsParams(json=fields.pop("schema_or_text"), **fields)
        if schema:
            return StructuredOutputsParams(json=schema.content)
        return StructuredOutputsParams(json_object=True) if kind == "json_object" else None

    @property
    def format_field(self) -> str | None:
        """The field that asks for a format, if one does."""
        if self.structured_outputs:
            return "structured_outputs"
        return None if self.response_format.type == "text" else "response_format"
