"""Imitations of each family's template, which write calls, results and reasoning as the real one does.

They were written for these tests. Each keeps the habits of its original that the service must work
around, and all but Harmony delimit turns as ChatML does.
"""

from typing import NamedTuple

_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
_THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_RAW = "{{ value if value is string else value | tojson }}"
_EACH_ARGUMENT = "{% for key, value in call.function.arguments.items() %}"
_NAME = "{{ call.function.name }}"
_JSON = "{{ call.function.arguments | tojson }}"
# DeepSeek's templates add the arguments to a string, which fails unless they are one.
_TEXT_ARGUMENTS = "{{ '' + call.function.arguments }}"
_NINE = "{% if call.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
_COMMA = "{{ ', ' if not loop.last }}"


def _template(call, opening="", closing="", tools=_TOOLS, think=_THINK, text="{{ m.content }}"):
    # Jinja would drop a newline that follows a block.
    return (
        tools
        + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + "{% if m.tool_call_id %}{{ m.tool_call_id }}:{% endif %}"
        + think
        + "{% if m.tool_calls %}"
        + text
        + opening
        + "{% for call in m.tool_calls %}"
        + call
        + "{% endfor %}"
        + closing
        + "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ).replace("%}\n", "%}{{ '\\n' }}")


class Family(NamedTuple):
    template: str
    # The tokens that the family's tokenizer has for its markers.
    tokens: tuple[str, ...]
    has_reasoning: bool = True
    has_text_beside_calls: bool = True


_GEMMA_VALUE = """\
{%- macro written(value) %}
{%- if value is string %}<|"|>{{ value }}<|"|>
{%- elif value is mapping %}{{ "{" }}
{%- for key, member in value | dictsort %}{{ key }}:{{ written(member) }}{{ "," if not loop.last }}
{%- endfor %}{{ "}" }}
{%- elif value is sequence %}[
{%- for member in value %}{{ written(member) }}{{ "," if not loop.last }}{% endfor %}]
{%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}"""

# It takes one call a turn, names a result by the last call, and needs each tool's description.
HARMONY = """\
{%- for tool in tools or [] %}<|start|>developer<|message|>
{{- tool.function.name + " // " + tool.function.description }}<|end|>{% endfor %}
{%- set last = namespace(name=none) %}
{%- for m in messages %}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
{%- if m.tool_calls %}{% set call = m.tool_calls[0] %}{% set last.name = call.function.name %}
{%- if m.content and m.thinking %}{{ raise_exception("not both") }}{% endif -%}
<|start|>assistant to=functions.{{ last.name }}<|channel|>commentary json<|message|>
{{- call.function.arguments | tojson }}<|call|>
{%- elif m.role == "tool" %}<|start|>functions.{{ last.name }} to=assistant<|channel|>commentary\
<|message|>{{ m.content }}<|end|>
{%- elif m.role == "assistant" %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>")

_THINK_TOKENS = ("<think>", "</think>")
_CALL_TOKENS = (*_THINK_TOKENS, "<tool_call>", "</tool_call>")
_DEEPSEEK_TOKENS = (
    *_THINK_TOKENS,
    *(
        f"<｜tool▁{name}｜>"
        for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
    ),
)
_KIMI_NAMES = (
    "calls_section_begin",
    "calls_section_end",
    "call_begin",
    "call_argument_begin",
    "call_end",
)
_MISTRAL_THINK = "{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}"

FAMILIES = {
    "qwen3_coder": Family(
        _template(
            "{{ '\\n\\n' if loop.first and m.content }}{{ '\\n' if not loop.first }}"
            f"<tool_call>\n<function={_NAME}>\n{_EACH_ARGUMENT}<parameter={{{{ key }}}}>\n{_RAW}\n"
            "</parameter>\n{% endfor %}</function>\n</tool_call>"
        ),
        _CALL_TOKENS,
    ),
    "glm45": Family(
        _template(
            f"\n<tool_call>{_NAME}\n{_EACH_ARGUMENT}<arg_key>{{{{ key }}}}</arg_key>\n"
            f"<arg_value>{_RAW}</arg_value>\n{{% endfor %}}</tool_call>",
            think=_THINK.replace("\n", ""),
        ),
        (*_CALL_TOKENS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "glm45 without newlines": Family(
        _template(
            f"<tool_call>{_NAME}{_EACH_ARGUMENT}<arg_key>{{{{ key }}}}</arg_key>"
            f"<arg_value>{_RAW}</arg_value>{{% endfor %}}</tool_call>"
        ),
        _CALL_TOKENS,
    ),
    "minimax_m2": Family(
        _template(
            f'<invoke name="{_NAME}">\n{_EACH_ARGUMENT}<parameter name="{{{{ key }}}}">{_RAW}'
            "</parameter>\n{% endfor %}</invoke>\n",
            "<minimax:tool_call>\n",
            "</minimax:tool_call>",
        ),
        (*_THINK_TOKENS, "<minimax:tool_call>", "</minimax:tool_call>"),
    ),
    "kimi_k2": Family(
        _template(
            # Only a call's id names its tool.
            "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
            + _JSON
            + "<|tool_call_end|>",
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
        ),
        (*_THINK_TOKENS, *(f"<|tool_{name}|>" for name in _KIMI_NAMES)),
    ),
    "deepseek_v3": Family(
        _template(
            "{{ '\\n' if not loop.first }}<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
            f"{_NAME}\n```json\n{_TEXT_ARGUMENTS}\n```<｜tool▁call▁end｜>",
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁calls▁end｜>",
            tools="",
        ),
        _DEEPSEEK_TOKENS,
    ),
    "deepseek_v31": Family(
        _template(
            f"<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>{_TEXT_ARGUMENTS}<｜tool▁call▁end｜>",
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁calls▁end｜>",
            tools="",
        ),
        _DEEPSEEK_TOKENS,
    ),
    "mistral": Family(
        _template(f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}", think=_MISTRAL_THINK),
        ("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"),
    ),
    "mistral with ids": Family(
        _template(f"{_NINE}[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ call.id }}}}[ARGS]{_JSON}", think=""),
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        has_reasoning=False,
    ),
    "mistral_json": Family(
        _template(
            _NINE + '{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}' + _COMMA,
            "[TOOL_CALLS][",
            "]",
            think="",
            text="",
        ),
        ("[TOOL_CALLS]",),
        has_reasoning=False,
        has_text_beside_calls=False,
    ),
    "gemma4": Family(
        _GEMMA_VALUE
        + _template(
            f"<|tool_call>call:{_NAME}{{{{ written(call.function.arguments) }}}}<tool_call|>",
            think=_THINK.replace("<think>", "<|channel>thought").replace(
                "</think>\n\n", "<channel|>"
            ),
        ),
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
    "pythonic": Family(
        _template(
            f"{_NAME}({_EACH_ARGUMENT}{{{{ key }}}}={{{{ value | tojson }}}}{_COMMA}{{% endfor %}}){_COMMA}",
            "[",
            "]",
            think="",
            text="",
        ),
        ("<|python_start|>", "<|python_end|>"),
        has_reasoning=False,
        has_text_beside_calls=False,
    ),
    "phi4_mini": Family(
        _template(
            f'{{"name": "{_NAME}", "arguments": {_JSON}}}{_COMMA}', "functools[", "]", think=""
        ),
        (),
        has_reasoning=False,
    ),
}
