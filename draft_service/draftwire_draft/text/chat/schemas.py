"""Rewrites a JSON Schema for llguidance. Whatever fits the result also fits the original."""

from __future__ import annotations

import re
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
_ALLOWS_ALL = {"uniqueItems": False, "propertyNames": {"type": "string"}}
# Any other format, such as pydantic's "path", is only a label.
_STANDARD_FORMAT = re.compile(
    r"date|time|date-time|duration|(idn-)?(email|hostname)|ipv[46]|[ui]ri(-reference)?|uri-template"
    r"|uuid|(relative-)?json-pointer|regex"
)
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# llguidance has no lookaround, and pydantic writes one for a Decimal.
_LOOKAROUND = re.compile(r"\(\?<?[=!]|(?<!\\)\\[bB]")
# This is the largest power of ten in a 64-bit integer.
_LARGEST_BOUND = 10**18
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


def enforceable(schema: Any, best_effort: bool = False) -> Any:
    """Returns a copy of `schema` in forms that llguidance takes.

    With `best_effort`, a pattern that it cannot follow is left out, so the copy may allow more.
    """
    if isinstance(schema, list):
        return [enforceable(member, best_effort) for member in schema]
    if not isinstance(schema, dict):
        return schema
    result: Schema = {}
    for keyword, value in schema.items():
        if keyword in _HOLDS_SCHEMAS:
            result[keyword] = enforceable(value, best_effort)
        elif keyword in _NAMES_SCHEMAS and isinstance(value, dict):
            result[keyword] = {
                name: enforceable(member, best_effort) for name, member in value.items()
            }
        elif keyword not in _ALLOWS_ALL or value != _ALLOWS_ALL[keyword]:
            result[keyword] = value
    _resolve_format(result)
    _narrow_bounds(result)
    _require_tag(result)
    if best_effort and _LOOKAROUND.search(str(result.get("pattern"))):
        del result["pattern"]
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
