"""Templates of our own that write tools and reasoning as each family's do."""

HERMES = """\
{%- if tools %}<|im_start|>system
Tools:{% for tool in tools %}
{{ tool | tojson }}{% endfor %}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ "user" if m.role == "tool" else m.role }}
{% if m.reasoning_content %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}
{%- if m.role == "tool" %}<tool_response>{{ m.content }}</tool_response>
{%- else %}{{ m.content.split("</think>")[-1] }}{% endif %}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% elif always_think %}<think>
{% endif %}{% endif %}"""

LLAMA3 = """\
{%- for tool in tools or [] %}{{ tool | tojson(indent=4) }}
{% endfor %}
{%- for m in messages %}<|im_start|>{{ "ipython" if m.role == "tool" else m.role }}
{% for call in m.tool_calls or [] %}{"name": "{{ call.function.name }}", "parameters": \
{{ call.function.arguments | tojson }}}{% else %}{{ m.content }}{% endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

OTHER_FORMAT = LLAMA3.replace('{"name": "', '[CALL]{"function": "')
NO_SYSTEM_ROLE = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
)

# Like Gemma 3's: the system text goes into the first turn, and the roles must alternate.
GEMMA = """\
{%- set rule = messages[0].content + "\\n\\n" if messages[0].role == "system" else "" %}
{%- for m in messages[1 if rule else 0:] %}
{%- if (m.role == "user") != (loop.index0 % 2 == 0) %}{{ raise_exception("roles must alternate") }}
{%- endif %}<|im_start|>{{ m.role }}
{{ rule if loop.first }}{{ m.content }}<|im_end|>{% endfor %}"""

# Like Llama 3.1's: with tools, it takes the turn after the system's for the user's, whoever wrote it.
# It shows one call a turn, and no text beside it.
LLAMA31 = """\
{%- set has_rule = messages[0].role == "system" %}<|im_start|>system
{{ messages[0].content if has_rule }}<|im_end|>
{%- set rest = messages[1 if has_rule else 0:] %}
{%- if tools %}<|im_start|>user
{{ tools | tojson }}
{{ rest[0].content }}<|im_end|>{% set rest = rest[1:] %}{% endif %}
{%- for m in rest %}<|im_start|>{{ "ipython" if m.role == "tool" else m.role }}
{% if "tool_calls" in m %}
{%- if m.tool_calls | length != 1 %}{{ raise_exception("one call") }}{% endif -%}
{"name": "{{ m.tool_calls[0].function.name }}", "parameters": \
{{ m.tool_calls[0].function.arguments | tojson }}}{% else %}{{ m.content }}{% endif %}<|im_end|>
{%- endfor %}"""

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
RETRIEVAL = "{% for document in documents or [] %}[{{ document.text }}]{% endfor %}" + CHATML

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's, in °C",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Zürich"]}, "days": {"$ref": "#/$defs/few"}},
            "required": ["city", "days"],
            "additionalProperties": False,
            "$defs": {"few": {"type": "integer", "minimum": 1, "maximum": 9}},
        },
    },
}
CLOCK = {"function": {"name": "clock"}, "type": "function"}
