"""How a setting is declared: once, with its default, its valid values and its help.

The command line builds its flags from these declarations, and a config checks its fields against
them, so a config that is built in code obeys the same ranges.
"""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import click

from draftwire.address import GRPC_SCHEMES, Address
from draftwire.transport import split_addresses
from draftwire_engine.errors import StartupError


@dataclass(frozen=True)
class Kind:
    """The values that a setting may take, and the word that stands for them in `--help`."""

    # A click type, or a function that raises ValueError. It takes text or a parsed value.
    parse: click.ParamType[Any] | Callable[[Any], Any]
    metavar: str | None = None


@dataclass(frozen=True)
class Setting:
    """One setting's declaration.

    With `track_unset`, the config holds None unless a value was given, so that it can tell a value
    that equals the default from no value. Read such a setting with `Config.or_default`.
    """

    kind: Kind
    help: str
    default: Any = None
    required: bool = False
    track_unset: bool = False
    secret: bool = False

    def field(self) -> Any:
        """Returns the dataclass field that holds this setting."""
        default = None if self.track_unset else self.default
        return dataclasses.field(default=default, repr=not self.secret, metadata={"setting": self})

    def parse(self, value: Any) -> Any:
        """Returns `value` as the setting's type. Raises `click.BadParameter` if it is invalid."""
        return click.types.convert_type(self.kind.parse).convert(value, None, None)


def setting(kind: Kind, help_text: str, default: Any = None, **traits: bool) -> Any:
    """Declares a field of a `Config`. `traits` are the boolean attributes of `Setting`."""
    return Setting(kind, help_text, default, **traits).field()


def flag_name(name: str) -> str:
    """Returns the flag of the setting called `name`."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Config:
    """A group of settings that is checked when it is built. Raises `StartupError` for a bad one."""

    def __post_init__(self) -> None:
        for name, declared in self.settings().items():
            value = getattr(self, name)
            if value is None:
                if declared.required:
                    raise StartupError(f"{flag_name(name)} is required")
                if declared.default is None or declared.track_unset:
                    continue
                value = declared.default
            try:
                object.__setattr__(self, name, declared.parse(value))
            except click.BadParameter as error:
                raise StartupError(f"{flag_name(name)}: {error.message}") from None

    @classmethod
    def settings(cls) -> dict[str, Setting]:
        """Returns the declaration of each field, by name."""
        return {field.name: field.metadata["setting"] for field in dataclasses.fields(cls)}

    def changed_flags(self) -> list[str]:
        """Returns the flags that would give this config, with the values of secrets left out."""
        flags = []
        for name, declared in self.settings().items():
            value = getattr(self, name)
            if value is None or (value == declared.default and not declared.track_unset):
                continue
            if declared.kind is SWITCH:
                flags.append(flag_name(name if value else f"no_{name}"))
            else:
                flags.append(f"{flag_name(name)}={'***' if declared.secret else repr(value)}")
        return flags

    def or_default(self, name: str) -> Any:
        """Returns the value of a `track_unset` setting, or its default if none was given."""
        value = getattr(self, name)
        declared = self.settings()[name]
        return declared.parse(declared.default) if value is None else value


def byte_size(text: str | int) -> int:
    """Parses a size such as 4096, 2GB or 1.5 KiB into bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(text).strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512MiB or 2GiB")
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    exponent = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * base**exponent)


def scaled_number(text: str | int) -> int:
    """Parses a whole number as vLLM does: 2k is 2,000 and 2K is 2,048, and so on for m, g and t."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", str(text).strip())
    if match:
        number, suffix = match.groups()
        base = 1024 if suffix.isupper() else 1000
        value = Fraction(number) * base ** ("kmgt".index(suffix.lower()) + 1 if suffix else 0)
        if value.denominator == 1:
            return int(value)
    raise ValueError(f"{text!r} is not a whole number such as 4096, 32k or 32K")


def _context_length(text: str | int) -> int | str:
    if text in ("auto", "-1"):
        return "auto"
    if (tokens := scaled_number(text)) < 1:
        raise ValueError("must be at least 1")
    return tokens


def _generation_config(text: str) -> str:
    if text not in ("auto", "vllm") and not Path(text, "generation_config.json").is_file():
        raise ValueError(f"{text!r} is not auto, vllm or a folder with a generation_config.json")
    return text


def _fraction(text: str | float) -> float:
    if not 0 < float(text) <= 1:
        raise ValueError(f"{text!r} is not above 0 and at most 1")
    return float(text)


def _json_object(text: str) -> str:
    if not isinstance(json.loads(text), dict):
        raise ValueError(f"{text!r} is not a JSON object")
    return text


def _address(text: str) -> str:
    if text.startswith(("http://", "https://")):
        raise ValueError(f"{text!r} is a URL; give only HOST:PORT")
    if not text.startswith(GRPC_SCHEMES):
        Address.parse(text)
    return text


def _addresses(text: str) -> str:
    return ",".join(map(_address, split_addresses(text)))


def seconds(at_least: float = 0) -> Kind:
    """Returns the kind of a finite duration in seconds."""

    def parse(text: str | float) -> float:
        if not 0 <= float(text) < math.inf:
            raise ValueError(f"{text!r} is not a number of seconds")
        if float(text) < at_least:
            raise ValueError(f"must be at least {at_least:g} seconds")
        return float(text)

    return Kind(parse, "SECONDS")


def integer(at_least: int, at_most: int | None = None) -> Kind:
    """Returns the kind of a whole number in a range."""
    return Kind(click.IntRange(at_least, at_most))


def one_of(*choices: str) -> Kind:
    """Returns the kind of a word from a fixed list."""
    return Kind(click.Choice(choices))


def text(metavar: str | None = None) -> Kind:
    """Returns the kind of any string."""
    return Kind(click.STRING, metavar)


ADDRESS = Kind(_address, "HOST:PORT")
ADDRESSES = Kind(_addresses, "HOST:PORT[,...]")
CONTEXT_LENGTH = Kind(_context_length, "TOKENS|auto")
EXISTING_FILE = Kind(click.Path(exists=True, dir_okay=False))
FILE = Kind(click.Path(dir_okay=False))
FRACTION = Kind(_fraction, "SHARE")
GENERATION_CONFIG = Kind(_generation_config, "auto|vllm|FOLDER")
JSON_OBJECT = Kind(_json_object, "JSON")
SIZE = Kind(byte_size, "SIZE")
SWITCH = Kind(click.BOOL)
