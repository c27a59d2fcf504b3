"""Writes the grammar of a call's arguments, in the syntax of its dialect.

llguidance follows a JSON Schema only for JSON. Where arguments are written in another way, this module
lays out the keys and the unquoted strings itself, and leaves every part that is JSON to llguidance.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence, Set
from typing import Any

from draftwire_draft.text.chat.formats.dialects import (
    GEMMA_QUOTE,
    Arguments,
    GemmaArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
)
from draftwire_draft.text.chat.formats.types import alternatives, properties_of, type_of
from draftwire_draft.text.chat.lark import ANYTHING, Rules, either, literal, regex
from draftwire_draft.text.chat.schemas import Schema, enforceable
from draftwire_engine.grammar import GrammarError

# These keywords restrict nothing, or have been dealt with by `alternatives`.
_NEUTRAL = {
    "$defs",
    "$id",
    "$schema",
    "definitions",
    "deprecated",
    "discriminator",
    "nullable",
    "type",
}
_OF_OBJECTS = {"additionalProperties", "properties", "required"}
_OF_STRINGS = {"enum", "maxLength", "minLength", "pattern"}
_OF_ARRAYS = {"items", "maxItems", "minItems"}
_ANY_KEY = regex("[A-Za-z0-9_.-]{1,64}")
_ANY_VALUE = {"type": ["string", "number", "boolean", "null", "array", "object"]}
# An anchor anywhere but at a pattern's ends, or a lookaround or a backreference.
_BEYOND_LEXEMES = re.compile(r"(?<![\[\\])\^|(?<!\\)\$|\(\?<?[=!]|\\[1-9bB]")
_ROOT = "#/$defs/arguments"

# Returns the expression of one argument, from the expression of its key and the schema of its value.
Member = Callable[[str, Any], str]


def _rerooted(schema: Any) -> Any:
    """Returns a copy whose references lead below `_ROOT`."""
    if isinstance(schema, list):
        return list(map(_rerooted, schema))
    if not isinstance(schema, dict):
        return schema
    copy = {key: _rerooted(value) for key, value in schema.items()}
    if isinstance(reference := copy.get("$ref"), str) and reference.startswith("#"):
        copy["$ref"] = _ROOT + reference[1:]
    return copy


def _referenced_parts(schema: Schema, root: Schema) -> Schema:
    """Returns `root` with only those definitions to which the references of `schema` lead."""
    parts: Schema = {}
    waiting: list[Any] = [schema]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list):
            waiting += part
        if not isinstance(part, dict):
            continue
        waiting += part.values()
        if isinstance(reference := part.get("$ref"), str) and reference.startswith("#"):
            section, name = [*reference.split("/")[1:], "", ""][:2]
            definitions = root.get(section)
            if not (isinstance(definitions, dict) and name in definitions):
                return root
            if name not in parts.setdefault(section, {}):
                parts[section][name] = definitions[name]
                waiting.append(definitions[name])
    return parts


def _bounds(schema: Schema, least: str, most: str) -> tuple[int, int | None]:
    low = schema.get(least)
    high = schema.get(most)
    return (low if isinstance(low, int) else 0, high if isinstance(high, int) else None)


class ArgumentRules:
    """Adds the rules for one tool's arguments. With `strict`, what it cannot enforce is an error."""

    def __init__(self, rules: Rules, parameters: Schema, strict: bool) -> None:
        self._rules = rules
        self._root: Schema = enforceable(parameters)
        self._parameters = parameters
        self._strict = strict
        # The rule of each Gemma value, by its schema's JSON. A schema may refer to itself.
        self._gemma_rules: dict[str, str] = {}

    def write(self, syntax: Arguments) -> str:
        """Returns an expression that matches the arguments."""
        match syntax:
            case JsonArguments():
                return self._rules.json(self._parameters, self._strict)
            case GemmaArguments():
                try:
                    return self._gemma_value(self._root)
                except RecursionError:
                    raise GrammarError("its chain of references is too long") from None
            case PythonArguments():
                return self._keyed(lambda key, value: f'{key} "=" {self._json(value)}', '", "')
            case TaggedArguments():
                return self._keyed(lambda key, value: self._tagged(syntax, key, value), "")

    def _keyed(self, member: Member, separator: str) -> str:
        forms = alternatives(self._root, self._root)
        return self._rules.rule(either(*(self._members(form, member, separator) for form in forms)))

    def _check(self, schema: Schema, enforced: Set[str]) -> None:
        self._rules.check_time()
        unenforced = sorted(key for key in schema.keys() - enforced - _NEUTRAL if key[:2] != "x-")
        if self._strict and unenforced:
            raise GrammarError(
                f"{unenforced[0]} cannot be enforced in this model's format of calls"
            )

    def _members(self, schema: Schema, member: Member, separator: str, sort: bool = False) -> str:
        """Matches an object's listed properties in order, or any properties if it lists none."""
        self._check(schema, _OF_OBJECTS)
        required = schema.get("required")
        required = list(map(str, required)) if isinstance(required, list) else []
        others = schema.get("additionalProperties", True)
        listed = properties_of(schema)
        properties = listed | {key: others for key in required if key not in listed}
        if not properties and others is not False:
            anything = self._rules.rule(member(_ANY_KEY, others))
            return f"({anything} ({separator} {anything})*)?"
        keys = [key for key, value in properties.items() if value is not False]
        keys = sorted(keys, key=str.lower) if sort else keys
        # From the last property back: what may come if it is the first one written, and if it is not.
        as_first = as_later = '""'
        for key in reversed(keys):
            one = self._rules.rule(member(literal(key), properties[key]))
            if key in required:
                as_first = self._rules.rule(f"{one} {as_later}")
                as_later = self._rules.rule(f"{separator} {one} {as_later}")
            else:
                as_first = self._rules.rule(f"{one} {as_later} | {as_first}")
                as_later = self._rules.rule(f"({separator} {one})? {as_later}")
        return as_first

    def _json(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {}
        if '"$ref"' in json.dumps(schema):
            # Each argument is a schema of its own, so it needs a copy of what it refers to.
            definitions = _rerooted(_referenced_parts(schema, self._root))
            schema = _rerooted(schema) | {"$defs": {"arguments": definitions}}
        return self._rules.json(schema, self._strict)

    def _string(self, schema: Schema, closing: str, padding: str = "") -> str:
        """Matches a string with no escapes, and then `padding` and `closing`."""
        self._check(schema, _OF_STRINGS)
        conditions = ["TEXT", f"~{regex(ANYTHING + re.escape(closing) + ANYTHING)}"]
        if isinstance(values := schema.get("enum"), list):
            texts = [literal(value) for value in values if isinstance(value, str)]
            conditions += [either(*texts)] if texts else []
        least, most = _bounds(schema, "minLength", "maxLength")
        if least or most is not None:
            conditions.append(regex(f"(?s:.){{{least},{'' if most is None else most}}}"))
        if isinstance(pattern := schema.get("pattern"), str):
            conditions += self._pattern(pattern)
        text = self._rules.terminal(" & ".join(conditions))
        if padding:
            text = self._rules.terminal(f"{text} {literal(padding)}")
        return self._rules.text_up_to(closing, text)

    def _pattern(self, pattern: str) -> Sequence[str]:
        """Returns the condition that a text has a match of `pattern`, if that can be a lexeme."""
        has_end = pattern.endswith("$") and not pattern.endswith(r"\$")
        inner = (pattern[:-1] if has_end else pattern).removeprefix("^")
        if _BEYOND_LEXEMES.search(inner):
            self._check({"this pattern": pattern}, set())
            return []
        if not (self._strict or self._rules.can_follow({"type": "string", "pattern": pattern})):
            return []
        before = "" if pattern.startswith("^") else ANYTHING
        return [regex(f"{before}({inner}){'' if has_end else ANYTHING}")]

    def _tagged(self, syntax: TaggedArguments, key: str, schema: Any) -> str:
        rules = self._rules
        forms = alternatives(schema, self._root)
        strings = [form for form in forms if type_of(form) in ("string", None)]
        others = [form for form in forms if type_of(form) not in ("string", None)]
        values = [self._string(form, syntax.after_value, syntax.padding) for form in strings]
        # Any text is a free string, so the other types need no rule beside one.
        if others and not any(form.keys() <= _NEUTRAL for form in strings):
            ending = rules.sequence(syntax.padding + syntax.after_value)
            values.append(f"{self._json({'anyOf': others} if strings else schema)} {ending}")
        head = f"{rules.sequence(syntax.before_key)} {key} {rules.sequence(syntax.after_key)}"
        return f'{head} {literal(syntax.padding)} {either(*values)} "\\n"?'

    def _gemma_value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._gemma_rules:
            name = self._gemma_rules[key] = self._rules.reserve()
            forms = alternatives(schema, self._root)
            self._rules.define(name, either(*map(self._gemma_form, forms)))
        return self._gemma_rules[key]

    def _gemma_form(self, schema: Schema) -> str:
        match type_of(schema):
            case None:
                self._check(schema, set())
                return self._gemma_value(_ANY_VALUE)
            case "string":
                return f"{self._rules.marker(GEMMA_QUOTE)} {self._string(schema, GEMMA_QUOTE)}"
            case "object":
                # Gemma's template sorts the keys, so the model has learned to write them so.
                members = self._members(schema, self._gemma_member, '","', sort=True)
                return f'"{{" {members} "}}"'
            case "array":
                return f'"[" {self._gemma_items(schema)} "]"'
        return self._json(schema)

    def _gemma_member(self, key: str, schema: Any) -> str:
        return f'{key} ":" {self._gemma_value(schema)}'

    def _gemma_items(self, schema: Schema) -> str:
        self._check(schema, _OF_ARRAYS)
        least, most = _bounds(schema, "minItems", "maxItems")
        if most == 0:
            return ""
        item = self._gemma_value(schema.get("items"))
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f'("," {item}){count}'
        return f"({item} {more}){'' if least else '?'}"
