"""How each family writes tool calls. One description serves the parser, the grammar and the prompt.

A reply's calls are written as

    opening first NAME after_name ARGUMENTS after_arguments
            later NAME after_name ARGUMENTS after_arguments ... closing

Hermes and Llama 3 put the name and the arguments in one JSON object, in either order, so they do not
fit this shape. `calls.py` reads those two.
"""

from __future__ import annotations

from dataclasses import dataclass

from draftwire_draft.text.chat.tools import CALL_CLOSE, CALL_OPEN, ToolFormat

# In a dialect's text, these stand for a call's number in the conversation, and for its id.
INDEX = "$index"
ID = "$id"
GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class JsonArguments:
    """One JSON object."""


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument between tags. A string is not quoted, so only the schema tells "3" from 3."""

    before_key: str
    after_key: str
    after_value: str
    # This comes on both sides of a value, and is not part of it.
    padding: str = ""


@dataclass(frozen=True)
class GemmaArguments:
    """Like JSON, but keys are bare, and strings lie between `GEMMA_QUOTE`s with nothing escaped."""


@dataclass(frozen=True)
class PythonArguments:
    """Keyword arguments with Python's literals, up to the closing parenthesis."""


Arguments = JsonArguments | TaggedArguments | GemmaArguments | PythonArguments


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The texts around a family's calls. Of several forms, the first is the usual one."""

    opening: str
    first: str = ""
    later: str
    after_name: tuple[str, ...] = ("",)
    arguments: Arguments = JsonArguments()
    after_arguments: tuple[str, ...] = ("",)
    closing: str = ""
    # The texts above that may be single tokens, and so may be special ones.
    markers: tuple[str, ...] = ()
    # The opening is ordinary text, so it counts only at the reply's start, and before a known name.
    is_whole_reply: bool = False
    # The form that the template needs an earlier call's id to have.
    history_id: str = ""


_DEEPSEEK_OPEN = "<｜tool▁calls▁begin｜>"  # noqa: RUF001
_DEEPSEEK_CLOSE = "<｜tool▁calls▁end｜>"  # noqa: RUF001
_DEEPSEEK_CALL = "<｜tool▁call▁begin｜>"  # noqa: RUF001
_DEEPSEEK_END = "<｜tool▁call▁end｜>"  # noqa: RUF001
_DEEPSEEK_SEP = "<｜tool▁sep｜>"  # noqa: RUF001
_DEEPSEEK_MARKERS = (_DEEPSEEK_OPEN, _DEEPSEEK_CLOSE, _DEEPSEEK_CALL, _DEEPSEEK_END, _DEEPSEEK_SEP)
_MISTRAL_ID = "{index:09d}"

DIALECTS = {
    ToolFormat.QWEN3_CODER: Dialect(
        opening=CALL_OPEN,
        first="\n<function=",
        later=f"\n{CALL_OPEN}\n<function=",
        after_name=(">\n",),
        arguments=TaggedArguments("<parameter=", ">", "</parameter>", padding="\n"),
        after_arguments=(f"</function>\n{CALL_CLOSE}",),
        markers=(CALL_OPEN, CALL_CLOSE),
    ),
    ToolFormat.GLM45: Dialect(
        opening=CALL_OPEN,
        later=f"\n{CALL_OPEN}",
        after_name=("\n",),
        arguments=TaggedArguments("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
        after_arguments=(CALL_CLOSE,),
        markers=(CALL_OPEN, CALL_CLOSE, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    ToolFormat.MINIMAX_M2: Dialect(
        opening="<minimax:tool_call>",
        first='\n<invoke name="',
        later='\n<invoke name="',
        after_name=('">\n',),
        arguments=TaggedArguments('<parameter name="', '">', "</parameter>"),
        after_arguments=("</invoke>",),
        closing="\n</minimax:tool_call>",
        markers=("<minimax:tool_call>", "</minimax:tool_call>"),
    ),
    ToolFormat.KIMI_K2: Dialect(
        opening="<|tool_calls_section_begin|>",
        first="<|tool_call_begin|>functions.",
        later="<|tool_call_begin|>functions.",
        after_name=(f":{INDEX}<|tool_call_argument_begin|>",),
        after_arguments=("<|tool_call_end|>",),
        closing="<|tool_calls_section_end|>",
        markers=(
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
            "<|tool_call_begin|>",
            "<|tool_call_argument_begin|>",
            "<|tool_call_end|>",
        ),
        history_id="functions.{name}:{index}",
    ),
    ToolFormat.DEEPSEEK_V3: Dialect(
        opening=_DEEPSEEK_OPEN,
        first=f"{_DEEPSEEK_CALL}function{_DEEPSEEK_SEP}",
        later=f"\n{_DEEPSEEK_CALL}function{_DEEPSEEK_SEP}",
        after_name=("\n```json\n",),
        after_arguments=(f"\n```{_DEEPSEEK_END}",),
        closing=_DEEPSEEK_CLOSE,
        markers=_DEEPSEEK_MARKERS,
    ),
    ToolFormat.DEEPSEEK_V31: Dialect(
        opening=_DEEPSEEK_OPEN,
        first=_DEEPSEEK_CALL,
        later=_DEEPSEEK_CALL,
        after_name=(_DEEPSEEK_SEP,),
        after_arguments=(_DEEPSEEK_END,),
        closing=_DEEPSEEK_CLOSE,
        markers=_DEEPSEEK_MARKERS,
    ),
    ToolFormat.MISTRAL: Dialect(
        opening="[TOOL_CALLS]",
        later="[TOOL_CALLS]",
        after_name=("[ARGS]", f"[CALL_ID]{ID}[ARGS]"),
        markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        history_id=_MISTRAL_ID,
    ),
    ToolFormat.MISTRAL_JSON: Dialect(
        opening="[TOOL_CALLS]",
        first='[{"name": "',
        later=', {"name": "',
        after_name=('", "arguments": ',),
        after_arguments=("}", f', "id": "{ID}"}}'),
        closing="]",
        markers=("[TOOL_CALLS]",),
        history_id=_MISTRAL_ID,
    ),
    ToolFormat.GEMMA4: Dialect(
        opening="<|tool_call>",
        first="call:",
        later="<|tool_call>call:",
        arguments=GemmaArguments(),
        after_arguments=("<tool_call|>",),
        markers=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    ),
    ToolFormat.PYTHONIC: Dialect(
        opening="[",
        later=", ",
        after_name=("(",),
        arguments=PythonArguments(),
        after_arguments=(")",),
        closing="]",
        is_whole_reply=True,
    ),
    ToolFormat.PHI4_MINI: Dialect(
        opening="functools[",
        first='{"name": "',
        later=', {"name": "',
        after_name=('", "arguments": ', '", "parameters": '),
        after_arguments=("}",),
        closing="]",
    ),
    # `HarmonySplitter` rewrites the several headers of a call into this one.
    ToolFormat.HARMONY: Dialect(
        opening="<|start|>assistant to=functions.",
        later="<|start|>assistant to=functions.",
        after_name=("<|message|>",),
    ),
}
