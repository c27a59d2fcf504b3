"""Reads from a tool's schema what each argument may be, for the formats that do not write JSON."""

from __future__ import annotations

import ast
import json
from collections.abc import Set
from typing import Any, NoReturn

from draftwire_draft.text.chat.schemas import Schema

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ALL_TYPES = frozenset(_TYPE_NAMES.values())
# A schema that refers to itself has no end of alternatives.
_MAX_STEPS = 256
# Each alternative repeats the keywords beside it. Together they may have this many characters.
_MAX_SIZE = 256 << 10


def _referent(root: Schema, reference: Any) -> Any:
    """Returns the part of `root` that a `$ref` names, or None."""
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
        return None
    part: Any = root
    for key in reference.split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        part = part.get(key) if isinstance(part, dict) else None
    return part


def _split(schema: Schema, root: Schema) -> tuple[Schema, list[Any]] | None:
    """Returns what a schema's simpler forms share and what each adds, or None if it has none."""
    for keyword, value in schema.items():
        if keyword == "$ref":
            members = [_referent(root, value)]
        elif keyword == "type" and isinstance(value, list):
            members = [{"type": name} for name in value]
        elif keyword == "const":
            members = [{"enum": [value]}]
        elif keyword in ("anyOf", "oneOf", "allOf") and isinstance(value, list):
            members = value if keyword != "allOf" or len(value) == 1 else [None]
        else:
            continue
        rest = {key: other for key, other in schema.items() if key != keyword}
        if all(isinstance(member, dict) and _agree(member, rest) for member in members):
            return rest, members
    if "type" in schema:
        return None
    if isinstance(values := schema.get("enum"), list):
        names = dict.fromkeys(_TYPE_NAMES[type(value)] for value in values)
        return schema, [{"type": name} for name in names]
    if "properties" in schema or "items" in schema:
        return schema, [{"type": "object" if "properties" in schema else "array"}]
    return None


def _agree(member: Schema, rest: Schema) -> bool:
    shared = (member.keys() & rest.keys()) - {"default", "description", "title"}
    return all(member[key] == rest[key] for key in shared)


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Returns the schemas, each of one type, of which a value must fit one.

    What cannot be taken apart stays as it is, and may have no type.
    """
    found: list[Schema] = []
    waiting = [schema if isinstance(schema, dict) else {}]
    size = 0
    for _ in range(_MAX_STEPS):
        if not waiting:
            break
        if (forms := _split(waiting[0], root)) is None:
            found.append(waiting.pop(0))
            continue
        shared, members = forms
        size += len(members) * len(repr(shared)) + len(repr(members))
        if size > _MAX_SIZE:
            break
        waiting = waiting[1:] + [shared | member for member in members]
    return found + waiting


def type_of(alternative: Schema) -> str | None:
    name = alternative.get("type")
    return name if isinstance(name, str) and name in ALL_TYPES else None


def properties_of(alternative: Schema) -> Schema:
    properties = alternative.get("properties")
    return properties if isinstance(properties, dict) else {}


def argument_types(parameters: Schema, key: str) -> Set[str]:
    """Returns the types that the argument `key` may have."""
    forms = alternatives(parameters, parameters)
    schemas = (properties_of(form).get(key, form.get("additionalProperties")) for form in forms)
    any_of_them = {"anyOf": [schema for schema in schemas if isinstance(schema, dict)]}
    types: set[str] = set()
    for alternative in alternatives(any_of_them, parameters):
        types |= {name} if (name := type_of(alternative)) else ALL_TYPES
    return types or ALL_TYPES


def quoted(text: str) -> str:
    """Returns a JSON string. A lone surrogate, which a Python literal can spell, is replaced."""
    return json.dumps(text, ensure_ascii=False).encode(errors="replace").decode()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def parse_literal(text: str) -> tuple[Any, str] | None:
    """Returns the value of a JSON or Python literal and its JSON, or None for any other text."""
    text = text.strip()
    try:
        return json.loads(text, parse_constant=_refuse_constant), text
    except (RecursionError, ValueError):
        pass
    try:
        as_json = json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return None
    return json.loads(as_json), as_json.encode(errors="replace").decode()


def typed(text: str, types: Set[str]) -> str:
    """Returns the JSON of a value that was written without quotes.

    It is a string, unless it is a literal of another type, and no string would fit better.
    """
    if literal := parse_literal(text):
        value, as_json = literal
        name = _TYPE_NAMES[type(value)]
        fits = name in types or (name == "integer" and "number" in types)
        if name != "string" and (fits or "string" not in types):
            return as_json
    return quoted(text)
