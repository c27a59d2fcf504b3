"""Rewrites a JSON Schema into one that llguidance takes. All that then fits also fits the original."""

from __future__ import annotations

import re
from typing import Any

Schema = dict[str, Any]

_HOLDS_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("allOf", "anyOf", "oneOf"),
}
_NAMES_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_ALLOWS_ALL = {"uniqueItems": False, "propertyNames": {"type": "string"}}
# Any other format, such as pydantic's "path", is only a label.
_STANDARD_FORMAT = re.compile(
    r"date|time|date-time|duration|(idn-)?(email|hostname)|ipv[46]|[ui]ri(-reference)?|uri-template"
    r"|uuid|(relative-)?json-pointer|regex"
)
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_LOOKAROUND = re.compile(r"\(\?<?[=!]|(?<!\\)\\[bB]")  # pydantic writes one for a Decimal
_LARGEST_BOUND = 10**18
_OPENS_AN_OBJECT = {"additionalProperties", "patternProperties", "minProperties"} | {
    *("$ref", "allOf", "anyOf", "oneOf")
}


def enforceable(schema: Any, best_effort: bool = False) -> Any:
    """With `best_effort`, a pattern that llguidance cannot follow is left out too."""
    if isinstance(schema, list):
        return [enforceable(own, best_effort) for own in schema]
    if not isinstance(schema, dict):
        return schema
    result: Schema = {}
    for keyword, value in schema.items():
        if keyword in _HOLDS_SCHEMAS:
            result[keyword] = enforceable(value, best_effort)
        elif keyword in _NAMES_SCHEMAS and isinstance(value, dict):
            result[keyword] = {name: enforceable(own, best_effort) for name, own in value.items()}
        elif keyword not in _ALLOWS_ALL or value != _ALLOWS_ALL[keyword]:
            result[keyword] = value
    _resolve_format(result)
    _narrow_bounds(result)
    _require_tag(result)
    if best_effort and _LOOKAROUND.search(str(result.get("pattern"))):
        del result["pattern"]
    return result


def as_arguments(parameters: Schema | None) -> Schema:
    """A function takes only the arguments that it lists, unless its schema allows more."""
    schema: Schema = {"type": "object", **(parameters or {"properties": {}})}
    listed, required = schema.get("properties"), schema.get("required", [])
    lists_all = (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(str(name) in listed for name in required)
    )
    if lists_all and not schema.keys() & _OPENS_AN_OBJECT:
        schema["additionalProperties"] = False
    return schema


def _resolve_format(schema: Schema) -> None:
    name = schema.get("format")
    if isinstance(name, str) and not _STANDARD_FORMAT.fullmatch(name):
        del schema["format"]
        if version := re.fullmatch(r"uuid([1-8])", name):
            schema.setdefault("pattern", _UUID % version[1])


def _narrow_bounds(schema: Schema) -> None:
    """Generated schemas give a type's whole range, which llguidance cannot write out."""
    for sign, keywords in (
        (1, ("maximum", "exclusiveMaximum")),
        (-1, ("minimum", "exclusiveMinimum")),
    ):
        for keyword in keywords:
            if (
                isinstance(bound := schema.get(keyword), int | float)
                and sign * bound > _LARGEST_BOUND
            ):
                schema[keyword] = sign * _LARGEST_BOUND


def _require_tag(schema: Schema) -> None:
    """A union's members exclude each other only if their tag is written, even one with a default."""
    match schema.get("discriminator"), schema.get("required", []):
        case {"propertyName": str(tag)}, list(required) if tag not in required:
            schema["required"] = [*required, tag]
