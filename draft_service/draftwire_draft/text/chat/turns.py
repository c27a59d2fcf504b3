"""Rewrites a conversation into a form that a template can show, and loses none of its text."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from typing import Any

from draftwire_draft.text.chat.abilities import Abilities, Turn
from draftwire_draft.text.chat.tools import CALL_CLOSE, CALL_OPEN, ToolFormat

_INSTRUCTION_ROLES = ("system", "developer")
# This describes the tools to a model whose template has no place for them.
_TOOL_INSTRUCTIONS = f"""You can call these functions, each described in JSON:
%s
To call one, reply only with its name and arguments, like this:
{CALL_OPEN}
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
{CALL_CLOSE}
Once you have its result, or if no function is needed, answer in plain words."""


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _merged(turns: Sequence[Turn]) -> Turn:
    """Returns the first turn, with the text and the calls of all of them."""
    merged = {**turns[0], "content": "\n\n".join(filter(None, (t["content"] for t in turns)))}
    if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _call_as_text(call: dict[str, Any], tool_format: ToolFormat | None) -> str:
    function = call["function"]
    if tool_format == ToolFormat.LLAMA3:
        return _as_json({"name": function["name"], "parameters": function["arguments"]})
    return f"{CALL_OPEN}\n{_as_json(function)}\n{CALL_CLOSE}"


def with_calls_as_text(turns: Sequence[Turn], tool_format: ToolFormat | None) -> list[Turn]:
    """Writes each turn's calls after its text, as the model wrote them."""
    rewritten = [dict(turn) for turn in turns]
    for turn in rewritten:
        calls = [_call_as_text(call, tool_format) for call in turn.pop("tool_calls", ())]
        turn["content"] = "\n".join(filter(None, (turn["content"], *calls)))
    return rewritten


def with_results_as_text(turns: Sequence[Turn]) -> list[Turn]:
    """Turns each run of tools' results into one turn of the user's."""
    rewritten: list[Turn] = []
    for is_result, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += run
    return rewritten


def with_one_call_per_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Gives each call a turn with no text, which is all that Llama 3's template shows of one."""
    split: list[Turn] = []
    for turn in turns:
        calls = turn.get("tool_calls", ())
        if turn["content"] or not calls:
            split.append({key: value for key, value in turn.items() if key != "tool_calls"})
        split += [{"role": turn["role"], "content": "", "tool_calls": [call]} for call in calls]
    return split


def with_tools_described(turns: Sequence[Turn], tools: Sequence[Any]) -> list[Turn]:
    """Adds a description of the tools to the last system turn, which some templates alone keep."""
    description = {
        "role": "system",
        "content": _TOOL_INSTRUCTIONS % "\n".join(map(_as_json, tools)),
    }
    for index in reversed(range(len(turns))):
        if turns[index]["role"] == "system":
            return [*turns[:index], _merged([turns[index], description]), *turns[index + 1 :]]
    return [description, *turns]


def _is_instruction(turn: Turn) -> bool:
    return turn["role"] in _INSTRUCTION_ROLES


def _with_roles_alternating(turns: Sequence[Turn]) -> list[Turn]:
    alternating: list[Turn] = []
    for role, run in itertools.groupby(turns, lambda turn: turn["role"]):
        members = list(run)
        alternating += [_merged(members)] if role in ("user", "assistant") else members
    return alternating


def with_roles_adapted(turns: Sequence[Turn], abilities: Abilities) -> list[Turn]:
    """Merges the turns that the template would refuse, drop or give to the wrong speaker."""
    instructions = list(itertools.takewhile(_is_instruction, turns))
    rest = list(turns[len(instructions) :])
    if not abilities.late_system_turn:
        instructions += filter(_is_instruction, rest)
        rest = [turn for turn in rest if not _is_instruction(turn)]
    if instructions and not abilities.several_system_turns:
        instructions = [_merged(instructions)]
    if rest and rest[0]["role"] == "assistant" and not abilities.assistant_first:
        rest.insert(0, {"role": "user", "content": ""})
    if instructions and rest and not abilities.system_turn:
        rest[0] = {**rest[0], "content": _merged([*instructions, rest[0]])["content"]}
        instructions = []
    if not abilities.repeated_roles:
        rest = _with_roles_alternating(rest)
    return instructions + rest
