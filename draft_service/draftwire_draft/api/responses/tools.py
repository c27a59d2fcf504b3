"""Presents the Responses API's kinds of tool as the plain functions that a chat template takes."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import NamedTuple

from draftwire.errors import InvalidFieldError
from draftwire_draft.api.json_models import JsonObject
from draftwire_draft.api.responses.schema import (
    AllowedTools,
    CustomTool,
    FunctionTool,
    HostedTool,
    Namespace,
    ResponsesBody,
)
from draftwire_draft.text.chat.tools import MAX_TOOLS
from draftwire_draft.text.json_input import parse_object
from draftwire_serving.options import check_count

_SEPARATOR = "__"
# A custom tool becomes a function with this one argument.
_INPUT = "input"


def function_name(namespace: str, name: str) -> str:
    """Returns the name by which the model knows a tool."""
    return f"{namespace.removesuffix(_SEPARATOR)}{_SEPARATOR}{name}" if namespace else name


def as_arguments(custom_input: str) -> str:
    return json.dumps({_INPUT: custom_input}, ensure_ascii=False)


def as_custom_input(arguments: str) -> str:
    """Returns the text in a custom tool's arguments. Any other arguments are passed on as written."""
    with suppress(InvalidFieldError):
        if isinstance(text := parse_object(_INPUT, arguments).get(_INPUT), str):
            return text
    return arguments


class OfferedTool(NamedTuple):
    """A tool that the model is shown. `preface` goes before its description."""

    tool: FunctionTool | CustomTool
    namespace: str = ""
    preface: str = ""

    @property
    def name(self) -> str:
        return function_name(self.namespace, self.tool.name)

    @property
    def has_unenforced_grammar(self) -> bool:
        """Whether its input has a Lark grammar, which cannot be applied inside a call's JSON string."""
        return isinstance(self.tool, CustomTool) and _syntax_of(self.tool) == "lark"

    def as_function(self) -> JsonObject:
        """Returns the tool in the chat API's shape, with its keys in the usual order."""
        tool = self.tool
        function: JsonObject = {"name": self.name}
        if description := "\n\n".join(filter(None, (self.preface, tool.description))):
            function["description"] = description
        if isinstance(tool, CustomTool):
            function["parameters"] = _custom_parameters(tool)
        elif tool.parameters is not None:
            function["parameters"] = tool.parameters
        is_strict = tool.strict if isinstance(tool, FunctionTool) else _syntax_of(tool) == "regex"
        if is_strict:
            function["strict"] = True
        return {"type": "function", "function": function}


def _syntax_of(tool: CustomTool) -> str | None:
    """Returns the syntax of the grammar that the tool's input must follow, if it has one."""
    return tool.format.syntax if tool.format.type == "grammar" else None


def _custom_parameters(tool: CustomTool) -> JsonObject:
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    match _syntax_of(tool):
        case "regex":
            text["pattern"] = f"^(?:{tool.format.definition})$"
        case "lark":
            text["description"] += f" It must match this lark grammar:\n{tool.format.definition}"
    return {"type": "object", "properties": {_INPUT: text}, "required": [_INPUT]}


def offered_tools(body: ResponsesBody) -> list[OfferedTool]:
    """Returns the tools that the model may call, with those of each namespace listed one by one."""
    offered: list[OfferedTool] = []
    for tool in body.tools:
        if isinstance(tool, Namespace):
            # The namespace is described once, with its first tool.
            offered += (
                OfferedTool(member, tool.name, "" if index else tool.description)
                for index, member in enumerate(tool.tools)
            )
        elif not isinstance(tool, HostedTool):
            offered.append(OfferedTool(tool))
    check_count("tools", len(offered), MAX_TOOLS)
    if not isinstance(body.tool_choice, AllowedTools):
        return offered
    allowed = {function_name(tool.namespace, tool.name) for tool in body.tool_choice.tools}
    if not allowed <= {tool.name for tool in offered}:
        raise InvalidFieldError("tool_choice", "allows a tool that is not among the tools")
    return [tool for tool in offered if tool.name in allowed]
