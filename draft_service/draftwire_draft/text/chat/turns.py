"""Rewrites a conversation into a form that a template can show, and loses none of its text."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

from draftwire_draft.text.chat.abilities import Abilities, Turn
from draftwire_draft.text.chat.formats.dialects import DIALECTS
from draftwire_draft.text.chat.formats.writing import write_calls
from draftwire_draft.text.chat.tools import CALL_CLOSE, CALL_OPEN, ToolFormat

_INSTRUCTION_ROLES = ("system", "developer")
# This describes the tools to a model whose template has no place for them.
_TOOL_INSTRUCTIONS = """You can call these functions, each described in JSON:
%s
To call one, reply only with its name and arguments, like this:
%s
Once you have its result, or if no function is needed, answer in plain words."""
_HERMES_EXAMPLE = {"name": "the function's name", "arguments": {"an argument's name": "its value"}}
_DIALECT_EXAMPLE = {"name": "function_name", "arguments": {"argument_name": "its value"}}


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _merged(turns: Sequence[Turn]) -> Turn:
    """Returns the first turn, with the text and the calls of all of them."""
    merged = {**turns[0], "content": "\n\n".join(filter(None, (t["content"] for t in turns)))}
    if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _calls_as_text(functions: Sequence[dict[str, Any]], tool_format: ToolFormat | None) -> str:
    if functions and tool_format and tool_format in DIALECTS:
        return write_calls(DIALECTS[tool_format], functions)
    if tool_format == ToolFormat.LLAMA3:
        calls = ({"name": call["name"], "parameters": call["arguments"]} for call in functions)
        return "\n".join(map(_as_json, calls))
    return "\n".join(f"{CALL_OPEN}\n{_as_json(call)}\n{CALL_CLOSE}" for call in functions)


def with_calls_as_text(turns: Sequence[Turn], tool_format: ToolFormat | None) -> list[Turn]:
    """Writes each turn's calls after its text, as the model wrote them."""
    rewritten = [dict(turn) for turn in turns]
    for turn in rewritten:
        functions = [call["function"] for call in turn.pop("tool_calls", ())]
        calls = _calls_as_text(functions, tool_format)
        turn["content"] = "\n".join(filter(None, (turn["content"], calls)))
    return rewritten


def _with_calls(turn: Turn, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Turn:
    if "tool_calls" not in turn:
        return turn
    return {**turn, "tool_calls": list(map(change, turn["tool_calls"]))}


def with_arguments_as_text(turns: Sequence[Turn]) -> list[Turn]:
    """Gives each call's arguments as JSON text, which is all that DeepSeek's templates can print."""

    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else _as_json(arguments)
        return {**call, "function": {**call["function"], "arguments": text}}

    return [_with_calls(turn, as_text) for turn in turns]


def with_call_ids(turns: Sequence[Turn], form: str) -> list[Turn]:
    """Gives calls and their results the ids that a template needs. `form` has `name` and `index`."""
    new_ids: dict[str, str] = {}
    indices = itertools.count()

    def renamed(call: dict[str, Any]) -> dict[str, Any]:
        new_ids[call["id"]] = form.format(name=call["function"]["name"], index=next(indices))
        return {**call, "id": new_ids[call["id"]]}

    rewritten = []
    for turn in turns:
        new_id = new_ids.get(turn.get("tool_call_id", ""))
        is_result = turn["role"] == "tool" and new_id
        rewritten.append(
            {**turn, "tool_call_id": new_id} if is_result else _with_calls(turn, renamed)
        )
    return rewritten


def for_harmony(turns: Sequence[Turn]) -> list[Turn]:
    """Gives each call a turn that its result follows, since the template names a result by the last call.

    The template shows earlier reasoning only beside a call, so it goes into the first call's turn.
    """
    rewritten: list[Turn] = []
    # The turns of the latest calls that have had no result, each with the call's id.
    unanswered: list[tuple[str, Turn]] = []
    for turn in turns:
        if turn["role"] == "tool" and unanswered:
            ids = [call_id for call_id, _ in unanswered]
            answered = turn.get("tool_call_id", "")
            _, call_turn = unanswered.pop(ids.index(answered) if answered in ids else 0)
            rewritten += [call_turn, turn]
            continue
        rewritten += [call_turn for _, call_turn in unanswered]
        pieces = with_one_call_per_turn([turn])
        call_turns = [piece for piece in pieces if "tool_calls" in piece]
        if call_turns and "reasoning_content" in turn:
            pieces[0].pop("reasoning_content", None)
            call_turns[0]["reasoning_content"] = turn["reasoning_content"]
        rewritten += [piece for piece in pieces if "tool_calls" not in piece]
        unanswered = [(piece["tool_calls"][0]["id"], piece) for piece in call_turns]
    return rewritten + [call_turn for _, call_turn in unanswered]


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


def with_tools_described(
    turns: Sequence[Turn], tools: Sequence[Any], tool_format: ToolFormat | None
) -> list[Turn]:
    """Adds a description of the tools to the last system turn, which some templates alone keep."""
    example = _DIALECT_EXAMPLE if tool_format in DIALECTS else _HERMES_EXAMPLE
    texts = ("\n".join(map(_as_json, tools)), _calls_as_text([example], tool_format))
    description = {"role": "system", "content": _TOOL_INSTRUCTIONS % texts}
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
