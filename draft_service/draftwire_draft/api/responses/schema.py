"""The body of `/v1/responses`."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from draftwire_draft.api.json_models import Items, JsonObject, LenientModel, StrictModel, by_type
from draftwire_draft.api.openai.schema import (
    ConversationBody,
    NamedSchema,
    ReasoningEffort,
    StreamOptions,
    as_parts,
)

INCLUDE_LOGPROBS = "message.output_text.logprobs"
INCLUDE_PACKED_REASONING = "reasoning.encrypted_content"


class TextPart(LenientModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class RefusalPart(LenientModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Content = Annotated[
    Items[Annotated[TextPart | RefusalPart, by_type(TextPart, RefusalPart)]],
    BeforeValidator(as_parts),
]


class Message(LenientModel):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content = []


class Reasoning(LenientModel):
    type: Literal["reasoning"]
    content: Content = []
    summary: Content = []
    encrypted_content: str = ""


class Call(LenientModel):
    """An earlier call. A function has `arguments`, and a custom tool has `input`."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str = ""


class CallOutput(LenientModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content = []


Item = Annotated[
    Message | Reasoning | Call | CallOutput,
    by_type(Message, Reasoning, Call, CallOutput, default="message"),
]


class FunctionTool(LenientModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


class InputFormat(StrictModel):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(LenientModel):
    """A tool that takes free text."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: InputFormat = InputFormat(type="text")


class Namespace(LenientModel):
    type: Literal["namespace"]
    # It is repeated in each member's name, which may be no longer than this.
    name: str = Field(max_length=128)
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, by_type(FunctionTool, CustomTool)]]


class HostedTool(LenientModel):
    """A tool that only OpenAI can run. Codex offers these to every model, so they are not refused."""

    type: Literal["web_search", "image_generation"]


Tool = Annotated[
    FunctionTool | CustomTool | Namespace | HostedTool,
    by_type(FunctionTool, CustomTool, Namespace, HostedTool),
]


class NamedTool(StrictModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class AllowedTools(StrictModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool]


class ToolMode(StrictModel):
    """A `tool_choice` that was sent as a bare word."""

    type: Literal["auto", "none", "required"]


ToolChoice = Annotated[
    ToolMode | NamedTool | AllowedTools,
    by_type(ToolMode, NamedTool, AllowedTools),
    BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice),
]


class PlainFormat(StrictModel):
    type: Literal["text", "json_object"]


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(StrictModel):
    format: Annotated[PlainFormat | SchemaFormat, by_type(PlainFormat, SchemaFormat)] = PlainFormat(
        type="text"
    )
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(StrictModel):
    effort: ReasoningEffort | None = None
    # The whole reasoning is returned, in place of any summary.
    summary: str | None = None
    generate_summary: str | None = None
    # The template gets the reasoning of every turn.
    context: Literal["auto", "all_turns"] = "auto"


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(ConversationBody):
    input: Annotated[Items[Item], BeforeValidator(_as_items)] = []
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Items[Tool] = []
    tool_choice: ToolChoice = ToolMode(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    # The values that are not named above belong to hosted tools and images, so they have nothing to add.
    include: Items[str] = []
    top_logprobs: int | None = None
    metadata: dict[str, str] = Field({})
    # These are declared so that their refusal can say why.
    previous_response_id: Any = None
    conversation: Any = None
    # Accepted only with the value that changes nothing.
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    # Accepted with any value, since they cannot change the output.
    stream_options: StreamOptions = StreamOptions()
    client_metadata: Any = None
    prompt_cache_options: Any = None
    # It limits only hosted tools.
    max_tool_calls: Any = None
