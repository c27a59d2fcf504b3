"""Rewrites a JSON Schema for llguidance. Whatever fits the result also fits the original."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

# Keywords whose value is a schema or a list of schemas.
_HOLDS_SCHEMAS = {
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "items",
    "oneOf",
    "prefixItems",
}
# Keywords whose value maps names to schemas.
_NAMES_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
# llguidance refuses these keywords, but with these values they restrict nothing.
_ALLOWS_ALL: dict[str, tuple[Any, ...]] = {
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "minProperties": (0,),
    "not": (False,),
    "propertyNames": ({"type": "string"}, {}, True),
    "unevaluatedItems": ({}, True),
    "unevaluatedProperties": ({}, True),
    "uniqueItems": (False,),
}
# These keywords are for readers, and would only count against a grammar's size.
_ANNOTATIONS = {"$comment", "default", "description", "examples", "title"}
# Any other format, such as pydantic's "path", is only a label.
_STANDARD_FORMAT = re.compile(
    r"date|time|date-time|duration|(idn-)?(email|hostname)|ipv[46]|[ui]ri(-reference)?|uri-template"
    r"|uuid|(relative-)?json-pointer|regex"
)
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# llguidance follows these keywords only with some values: a pattern may have no lookaround or
# backreference, for example. Each maps to the type that it applies to.
_DOUBTFUL = {
    "pattern": "string",
    "minLength": "string",
    "patternProperties": "object",
    "multipleOf": "number",
    "minimum": "number",
    "exclusiveMinimum": "number",
    "maximum": "number",
    "exclusiveMaximum": "number",
}
# This is the largest power of ten in a 64-bit integer.
_LARGEST_BOUND = 10**18
# No reply is this long, and llguidance refuses much larger counts.
_LARGEST_COUNT = 2**31 - 1
# With any of these keywords, an object may have properties that `properties` does not list.
_OPENS_AN_OBJECT = {
    "$ref",
    "additionalProperties",
    "allOf",
    "anyOf",
    "minProperties",
    "oneOf",
    "patternProperties",
}


def enforceable(schema: Any, can_follow: Callable[[Schema], bool] | None = None) -> Any:
    """Returns a copy of `schema` in forms that llguidance takes.

    `can_follow` asks for best effort, so the copy may allow more. It is given each doubtful keyword
    as a schema of its own, and those that it refuses are left out.
    """
    if isinstance(schema, list):
        return [enforceable(member, can_follow) for member in schema]
    if not isinstance(schema, dict):
        return schema
    result: Schema = {}
    for keyword, value in schema.items():
        if keyword in _HOLDS_SCHEMAS:
            result[keyword] = enforceable(value, can_follow)
        elif keyword in _NAMES_SCHEMAS and isinstance(value, dict):
            result[keyword] = {
                name: enforceable(member, can_follow) for name, member in value.items()
            }
        elif keyword not in _ANNOTATIONS and not _allows_all(keyword, value):
            result[keyword] = value
    _resolve_format(result)
    _require_tag(result)
    if can_follow:
        _leave_out_unenforceable(result, can_follow)
    _narrow_bounds(result)
    return result


def as_arguments(parameters: Schema | None) -> Schema:
    """Returns the schema of a call's arguments: only the listed ones, unless it allows more."""
    schema: Schema = {"type": "object", **(parameters or {"properties": {}})}
    listed = schema.get("properties")
    required = schema.get("required", [])
    lists_all = (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(str(name) in listed for name in required)
    )
    if lists_all and not schema.keys() & _OPENS_AN_OBJECT:
        schema["additionalProperties"] = False
    return schema


def _allows_all(keyword: str, value: Any) -> bool:
    if keyword == "propertyNames" and isinstance(value, dict):
        value = {name: member for name, member in value.items() if name not in _ANNOTATIONS}
    if keyword in ("maxLength", "maxItems", "maxProperties"):
        return isinstance(value, int | float) and value >= _LARGEST_COUNT
    return value in _ALLOWS_ALL.get(keyword, ())


def _leave_out_unenforceable(schema: Schema, can_follow: Callable[[Schema], bool]) -> None:
    for keyword in [keyword for keyword in _DOUBTFUL if keyword in schema]:
        value = schema[keyword]
        if keyword == "patternProperties" and isinstance(value, dict):
            # Its values may refer to definitions, and only its keys are in doubt.
            value = dict.fromkeys(value, True)
        is_huge = isinstance(value, int | float) and abs(value) > _LARGEST_BOUND
        if is_huge or not can_follow({"type": _DOUBTFUL[keyword], keyword: value}):
            del schema[keyword]
            if keyword == "patternProperties":
                # It would now forbid the properties that the patterns allowed.
                schema.pop("additionalProperties", None)


def _resolve_format(schema: Schema) -> None:
    """Drops a format that is not standard. A UUID of one version becomes a pattern."""
    name = schema.get("format")
    if isinstance(name, str) and not _STANDARD_FORMAT.fullmatch(name):
        del schema["format"]
        if version := re.fullmatch(r"uuid([1-8])", name):
            schema.setdefault("pattern", _UUID % version[1])


def _narrow_bounds(schema: Schema) -> None:
    """Clamps huge bounds. Generated schemas give a type's whole range, which llguidance refuses."""
    for keyword in ("maximum", "exclusiveMaximum"):
        if isinstance(schema.get(keyword), int | float):
            schema[keyword] = min(schema[keyword], _LARGEST_BOUND)
    for keyword in ("minimum", "exclusiveMinimum"):
        if isinstance(schema.get(keyword), int | float):
            schema[keyword] = max(schema[keyword], -_LARGEST_BOUND)


def _require_tag(schema: Schema) -> None:
    """Requires a discriminated union's tag, without which its members do not exclude each other."""
    match schema.get("discriminator"), schema.get("required", []):
        case {"propertyName": str(tag)}, list(required) if tag not in required:
            schema["required"] = [*required, tag]
