"""Request bodies in the shapes that Codex and Claude Code send, in the middle of a task."""

PATCH = '*** Begin Patch\n+print("é")\n'
_OBJECT = {"type": "object", "properties": {"path": {"type": "string"}}}
_CACHED = {"cache_control": {"type": "ephemeral"}}


def _parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


CODEX = {
    "instructions": "You are an agent.",
    "input": [
        {"type": "message", "role": "developer", "content": _parts("input_text", "Ask first.")},
        {"type": "message", "role": "user", "content": _parts("input_text", "Mend it.", "Please.")},
        {
            "type": "reasoning",
            "summary": [],
            "content": _parts("reasoning_text", "Hm."),
            "encrypted_content": None,
        },
        {"role": "assistant", "content": _parts("output_text", "Looking."), "phase": "commentary"},
        {
            "type": "function_call",
            "call_id": "c1",
            "name": "find",
            "namespace": "mcp__docs__",
            "arguments": '{"query": "a"}',
        },
        {"type": "custom_tool_call", "call_id": "c2", "name": "apply_patch", "input": PATCH},
        {"type": "function_call_output", "call_id": "c1", "output": _parts("input_text", "found")},
        {"type": "custom_tool_call_output", "call_id": "c2", "output": "done"},
    ],
    "tools": [
        {"type": "function", "name": "shell", "strict": False, "parameters": _OBJECT},
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
        },
        {"type": "web_search", "external_web_access": False},
        {
            "type": "namespace",
            "name": "mcp__docs__",
            "description": "The manual.",
            "tools": [{"type": "function", "name": "find", "description": "Finds a page."}],
        },
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "high", "summary": "auto"},
    "text": {"verbosity": "low", "format": {"type": "text"}},
    "include": ["reasoning.encrypted_content"],
    "store": False,
    "stream": True,
    "prompt_cache_key": "a",
    "client_metadata": {"x-codex-installation-id": "a"},
}

CLAUDE_CODE = {
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=1a2b3;"},
        {"type": "text", "text": "You are an agent.", **_CACHED},
    ],
    "messages": [
        {"role": "user", "content": "Mend it."},
        {"role": "user", "content": _parts("text", "Please.")},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "a"},
                {"type": "redacted_thinking", "data": "a"},
                {"type": "text", "text": "Looking."},
                {"type": "tool_use", "id": "t1", "name": "Read", "input": {"path": "a"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "t1",
                    "content": "no such file",
                    "is_error": True,
                },
                {"type": "text", "text": "Try again.", **_CACHED},
            ],
        },
        {"role": "system", "content": "The date has changed."},
    ],
    "tools": [{"name": "Read", "description": "Reads a file.", "input_schema": _OBJECT, **_CACHED}],
    "max_tokens": 32000,
    "thinking": {"type": "enabled", "budget_tokens": 31999},
    "output_config": {"effort": "high"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "metadata": {"user_id": "a"},
    "stream": True,
}
