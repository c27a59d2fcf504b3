"""The bodies of `/v1/messages` and `/v1/messages/count_tokens`.

Blocks and tools ignore the fields that they do not declare, such as `cache_control`. Every prompt is
cached without being asked.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from draftwire_draft.api.json_models import Items, JsonObject, LenientModel, StrictModel, by_type
from draftwire_draft.api.openai.schema import (
    Content,
    ConversationBody,
    TextPart,
    as_parts,
)


class ToolReference(LenientModel):
    """In the result of a search for tools, one that was found."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


class ToolUse(LenientModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject = Field({})


class ToolResult(LenientModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        Items[Annotated[TextPart | ToolReference, by_type(TextPart, ToolReference)]],
        BeforeValidator(as_parts),
    ] = []
    is_error: bool = False


class Thinking(LenientModel):
    """Earlier reasoning. Only Anthropic can read a redacted block, so here it is empty."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


Block = Annotated[
    TextPart | ToolUse | ToolResult | Thinking, by_type(TextPart, ToolUse, ToolResult, Thinking)
]


class Message(LenientModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Block], BeforeValidator(as_parts)]


class Tool(LenientModel):
    """A tool that the caller defines. Anthropic's own tools have other types, and are refused."""

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: JsonObject | None = None
    input_examples: Items[JsonObject] | None = None
    strict: bool = False


class ToolChoice(StrictModel):
    type: Literal["auto", "any", "none", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(StrictModel):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(StrictModel):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class OutputConfig(StrictModel):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class KeepThinking(StrictModel):
    """The edit of the context that Claude Code asks for, which removes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(StrictModel):
    edits: Items[KeepThinking] = []


class CountTokensBody(ConversationBody):
    messages: Items[Message]
    system: Content = []
    max_tokens: int | None = None
    stop_sequences: Items[str] = []
    tools: Items[Tool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    # This is the earlier name of `output_config.format`.
    output_format: OutputFormat | None = None
    context_management: ContextManagement = ContextManagement()
    # Accepted with any value, since they cannot change the output.
    cache_control: Any = None
    speed: Any = None


class MessagesBody(CountTokensBody):
    max_tokens: int
