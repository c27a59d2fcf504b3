"""The pydantic models from which every API's request bodies are built."""

from __future__ import annotations

import functools
import itertools
import logging
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticCustomError

logger = logging.getLogger(__name__)

# No field or type has a longer name. An error or a log line quotes no more of an unknown one.
_MAX_NAME_LENGTH = 128
# An object can have 100,000 unknown fields, and only this many of them are logged.
_MAX_LOGGED_FIELDS = 16
# A warning is not repeated while it is among this many of the latest.
_REMEMBERED_WARNINGS = 1024

JsonObject = dict[str, Any]
T = TypeVar("T")
# By default, pydantic makes an error for every bad item, and a body can have millions.
Items = Annotated[list[T], Field(fail_fast=True)]


@dataclass(frozen=True)
class Parsing:
    """The context of a validation."""

    ignores_unknown_fields: bool = False


@functools.lru_cache(_REMEMBERED_WARNINGS)
def warn_once(message: str, name: str) -> None:
    """Logs a warning about a name that a client sent, which it probably sends in every request."""
    logger.warning(message, name)


@functools.cache
def _names_of(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


class StrictModel(BaseModel):
    """An object that refuses unknown fields, and treats a null as an absent field."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _relevant_fields(cls, given: Any, info: ValidationInfo) -> Any:
        """Drops nulls, and all unknown fields but the first, which is enough for an error."""
        if not isinstance(given, dict):
            return given
        known = _names_of(cls)
        fields = {name: given[name] for name in known if given.get(name) is not None}
        if cls.model_config["extra"] == "ignore":
            return fields
        present = (name for name, value in given.items() if value is not None)
        unknown = (name[:_MAX_NAME_LENGTH] for name in present if name not in known)
        if not (info.context and info.context.ignores_unknown_fields):
            return dict.fromkeys(itertools.islice(unknown, 1), True) | fields
        for name in itertools.islice(unknown, _MAX_LOGGED_FIELDS):
            warn_once("Ignoring the unknown field %r in requests (--ignore-unknown-fields).", name)
        return fields


class LenientModel(StrictModel):
    """An object that ignores unknown fields.

    Applications send replies back as they got them, with whatever their client added.
    """

    model_config = ConfigDict(extra="ignore")


def by_type(*models: type[BaseModel], default: str | None = None) -> PlainValidator:
    """Validates a union as the one member that the object's `type` names.

    Unlike pydantic's own unions, it adds nothing to an error's location.
    """
    model_of = {
        name: model for model in models for name in get_args(model.model_fields["type"].annotation)
    }

    def validate(given: Any, info: ValidationInfo) -> BaseModel:
        if not isinstance(given, dict):
            raise PydanticCustomError("not_an_object", "must be an object")
        name = given.get("type") or default
        if not (isinstance(name, str) and name in model_of):
            raise PydanticCustomError(
                "unsupported_type",
                "its type is {given}, and only these are supported: {known}",
                {"known": ", ".join(model_of), "given": repr(name)[:_MAX_NAME_LENGTH]},
            )
        return model_of[name].model_validate(given | {"type": name}, context=info.context)

    return PlainValidator(validate)
