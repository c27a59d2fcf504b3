"""Finds out which conversations a chat template can show, by rendering samples of each kind.

A template that has no place for something may raise, leave it out, or show it as the user's words.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Turn = dict[str, Any]
# Renders a chat, and returns an empty string if the template refuses it.
Render = Callable[[Sequence[Turn]], str]

SAMPLE_TOOL = "sample_tool"
SAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": SAMPLE_TOOL,
            "description": "b",
            "parameters": {"type": "object", "properties": {}},
        },
    }
]
SAMPLE_ARGUMENT = "sample_key"
# Mistral's templates insist on nine characters.
_SAMPLE_CALL_ID = "123456789"


def sample_chat(*roles: str) -> list[Turn]:
    """Returns a turn for each role, each with a text of its own."""
    return [{"role": role, "content": f"sample_text_{index}"} for index, role in enumerate(roles)]


def sample_calls(count: int, text: str = "") -> list[Turn]:
    """Returns a question, and a reply that has `text` and `count` calls."""
    function = {"name": SAMPLE_TOOL, "arguments": {SAMPLE_ARGUMENT: 1}}
    call = {"id": _SAMPLE_CALL_ID, "type": "function", "function": function}
    reply = {"role": "assistant", "content": text, "tool_calls": [call] * count}
    return [*sample_chat("user"), reply]


@dataclass(frozen=True)
class Abilities:
    """What a template shows faithfully. It can depend on whether the template is given tools."""

    earlier_turns: bool
    system_turn: bool
    several_system_turns: bool
    late_system_turn: bool
    assistant_first: bool
    repeated_roles: bool
    calls: bool
    several_calls: bool
    text_beside_calls: bool
    results: bool

    @classmethod
    def probe(cls, render: Render, developer_role: str) -> Abilities:
        """Probes a template. `developer_role` is the role that it gets developers' turns in."""

        def shows(turns: Sequence[Turn]) -> bool:
            rendered = render(turns)
            return all(turn["content"] in rendered for turn in turns)

        def shows_in_its_role(turns: list[Turn], index: int) -> bool:
            as_user = [*turns[:index], {**turns[index], "role": "user"}, *turns[index + 1 :]]
            return shows(turns) and render(turns) != render(as_user)

        result = {"role": "tool", "content": "sample_result", "tool_call_id": _SAMPLE_CALL_ID}
        return cls(
            earlier_turns=shows(sample_chat("user", "assistant", "user")),
            system_turn="sample_text_0" in render(sample_chat("system", "user")),
            several_system_turns=shows_in_its_role(
                sample_chat("system", developer_role, "user"), 1
            ),
            late_system_turn=shows_in_its_role(
                sample_chat("user", "assistant", "system", "user"), 2
            ),
            assistant_first=shows_in_its_role(sample_chat("assistant", "user"), 0),
            repeated_roles=shows(sample_chat("user", "user", "assistant", "assistant", "user")),
            calls=SAMPLE_ARGUMENT in render(sample_calls(1)),
            several_calls=render(sample_calls(2)).count(SAMPLE_ARGUMENT) > 1,
            text_beside_calls=shows(sample_calls(1, "sample_remark")),
            results=shows([*sample_calls(1), result]),
        )
