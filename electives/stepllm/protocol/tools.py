"""The tools that a request offers, and which of them the model may or must call."""

from typing import Annotated, Any, Literal

from pydantic import Field

from .fields import Fields, Items

MAX_TOOLS = 128  # in a request, and calls in a message


class FunctionName(Fields):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON Schema
    strict: bool | None = None  # hold it to the schema even when the model chose to call it


class Tool(Fields):
    type: Literal["function"]
    function: Function


class Subset(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[Tool], Field(min_length=1, max_length=MAX_TOOLS)]


class ToolChoice(Fields):
    type: Literal["function", "allowed_tools"]
    function: FunctionName | None = None
    allowed_tools: Subset | None = None


class CalledFunction(Fields):
    IGNORED = Fields.IGNORED | {"parsed_arguments"}  # added by the SDK

    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Fields):
    IGNORED = Fields.IGNORED | {"index"}

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ToolFields(Fields):
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def offered(self, knows_tools: bool = True) -> list[dict[str, Any]]:
        """The tools to describe in the prompt."""
        tools = [] if self.tool_choice == "none" else self.tools
        # A model that knows no tools has a short context, and a forced call spells out its keys.
        brief = tools and not knows_tools and self.callables()[0] != "auto"
        left_out = {"function": {"parameters", "strict"}} if brief else None
        return [tool.model_dump(exclude_none=True, exclude=left_out) for tool in tools]

    def callables(self) -> tuple[str, list[Function]]:
        """The mode, which is "auto", "required" or "one", and the functions that may be called."""
        functions = {tool.function.name: tool.function for tool in self.tools}
        if len(functions) < len(self.tools):
            raise ValueError("tools must have different names")
        match self.tool_choice:
            case "none":
                mode, names = "auto", []
            case str(mode):
                names = list(functions)
            case ToolChoice(type="function", function=FunctionName(name=name)):
                mode, names = "one", [name]
            case ToolChoice(type="allowed_tools", allowed_tools=Subset(mode=mode, tools=tools)):
                names = [tool.function.name for tool in tools]
            case _:
                raise ValueError("tool_choice lacks the field that its type names")
        if missing := [name for name in names if name not in functions]:
            raise ValueError(f"tool_choice names {missing[0]!r}, which is not among the tools")
        if mode == "required" and not names:
            raise ValueError("tool_choice requires a call, but there are no tools")
        return mode, [functions[name] for name in dict.fromkeys(names)]
