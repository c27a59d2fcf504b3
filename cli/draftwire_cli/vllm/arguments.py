"""Reads a command line and a --config file by vLLM's rules, without knowing what the flags mean."""

from __future__ import annotations

import enum
import json
import re
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import yaml

# YAML takes an unquoted key that begins with * or ! for an alias or a tag, and its errors name those.
_QUOTED_NAME = re.compile(r"(?:(?<=alias)|(?<=tag)|(?<=handle)) ['\"].*")


class Takes(enum.Enum):
    """What follows a flag, and so the type of its value."""

    NOTHING = enum.auto()  # a bool, which is False after --no-NAME
    VALUE = enum.auto()  # a str
    VALUES = enum.auto()  # a list of str


class Source(enum.IntEnum):
    """Where a value came from. A later source overrides an earlier one."""

    DEFAULT = enum.auto()
    VARIABLE = enum.auto()
    FILE = enum.auto()
    COMMAND_LINE = enum.auto()


@dataclass(frozen=True)
class Given:
    """A flag or a variable, with its value. `name` has a flag's long, positive spelling."""

    name: str
    value: Any
    source: Source


LookUp = Callable[[str], tuple[str, Takes] | None]
"""Returns a flag's long spelling and what it takes, or None if there is no such flag."""


class Arguments:
    """Collects flags by name. Of two values for one flag, the later counts."""

    def __init__(self, look_up: LookUp, known_flags: Sequence[str]) -> None:
        self.given: dict[str, Given] = {}
        self._look_up = look_up
        self._known_flags = known_flags

    def read_command_line(self, words: Sequence[str]) -> None:
        """Reads flags. One word that belongs to no flag is the value of --model."""
        rest = deque(words)
        has_model = False
        while rest:
            word = rest.popleft()
            if word.startswith("-"):
                self._read_flag(word, rest)
            elif has_model:
                raise click.UsageError(f"{word!r} is neither a flag nor a flag's value")
            else:
                has_model = True
                self._add("--model", [], word, Source.COMMAND_LINE)

    def _read_flag(self, word: str, rest: deque[str]) -> None:
        spelling, equals, attached = word.partition("=")
        name, keys, takes, is_negated = self._resolve(spelling)
        value: Any
        if takes is Takes.NOTHING:
            if equals:
                raise click.UsageError(f"{spelling} takes no value")
            value = not is_negated
        else:
            # An unset shell variable leaves a flag with no value, and it must not take the next flag.
            if not equals and (not rest or self._is_flag(rest[0])):
                raise click.UsageError(f"{spelling} needs a value")
            value = attached if equals else rest.popleft()
        if takes is Takes.VALUES:
            value = [value]
            while rest and not equals and not rest[0].startswith("-"):
                value.append(rest.popleft())
        self._add(name, keys, value, Source.COMMAND_LINE)

    def _is_flag(self, word: str) -> bool:
        with suppress(click.UsageError):
            return word.startswith("-") and bool(self._resolve(word.partition("=")[0]))
        return False

    def read_file(self, path: str) -> None:
        """Reads a YAML file whose keys are long flags. Call it before the command line is read."""
        try:
            content = Path(path).read_bytes()
            typed = yaml.safe_load(content) or {}
            # As the user wrote them: YAML would turn `off` into False, and the revision 0123 into 83.
            spelled = yaml.load(content, yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            # Its own message quotes the line, which may hold a key.
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            problem = _QUOTED_NAME.sub("", error.problem or "it is not YAML")
            raise click.UsageError(f"--config {path}{line}: {problem}") from None
        except (OSError, RecursionError, ValueError, yaml.YAMLError) as error:
            raise click.UsageError(f"--config: {error}") from error
        if not isinstance(typed, dict):
            raise click.UsageError(f"--config: {path} must map flags to their values")
        for key, value in typed.items():
            try:
                name, keys, takes, is_negated = self._resolve(f"--{str(key).removeprefix('--')}")
                if name == "--config":
                    raise click.UsageError("a file cannot name another")
                # A template with an unset variable leaves this, and an API key must not vanish so.
                if value is None and spelled.get(key) == "":
                    raise click.UsageError(f"{key} needs a value, or null to leave it unset")
                if value is not None:
                    value = _file_value(key, takes, value, spelled.get(key, value))
                    self._add(name, keys, not value if is_negated else value, Source.FILE)
            except click.UsageError as error:
                raise click.UsageError(f"--config {path}: {error.format_message()}") from error

    def _resolve(self, spelling: str) -> tuple[str, list[str], Takes, bool]:
        """Returns a flag's name, the keys after its dots, what it takes, and if it began with --no-."""
        flag, *keys = spelling.split(".")
        flag = flag.replace("_", "-")
        if found := self._look_up(flag):
            if keys and found[1] is not Takes.VALUE:
                raise click.UsageError(f"{flag} takes no JSON, so it has no key {keys[0]}")
            return found[0], keys, found[1], False
        positive = self._look_up("--" + flag[len("--no-") :]) if flag.startswith("--no-") else None
        if positive and positive[1] is Takes.NOTHING and not keys:
            return positive[0], [], Takes.NOTHING, True
        raise click.NoSuchOption(flag, possibilities=self._known_flags)

    def _add(self, name: str, keys: Sequence[str], value: Any, source: Source) -> None:
        if name == "--config" and name in self.given:
            raise click.UsageError("--config is given twice, and only one file can be read")
        if keys:
            earlier = self.given[name].value if name in self.given else "{}"
            value = _with_key(name, earlier, keys, value)
        self.given[name] = Given(name, value, source)


def _file_value(key: str, takes: Takes, typed: Any, spelled: Any) -> Any:
    """Returns a value of the file as the command line would have given it."""
    if takes is Takes.NOTHING:
        if not isinstance(typed, bool):
            raise click.UsageError(f"{key} must be true or false")
        return typed
    if takes is Takes.VALUES:
        return [str(member) for member in (spelled if isinstance(spelled, list) else [spelled])]
    if isinstance(typed, list):
        return ",".join(map(str, spelled))
    try:
        return json.dumps(typed) if isinstance(typed, dict) else str(spelled)
    except (TypeError, ValueError) as error:
        raise click.UsageError(f"{key} cannot be written as JSON: {error}") from error


def json_object(text: str) -> dict[str, Any]:
    """Parses a flag's JSON object. Raises `ValueError` for any other text."""
    try:
        parsed = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{text!r} is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{text!r} is not a JSON object")
    return parsed


def _with_key(name: str, text: str, keys: Sequence[str], value: Any) -> str:
    """Returns the JSON object `text` with one nested key set, for --flag.key=value."""
    try:
        whole = json_object(text)
    except ValueError as error:
        raise click.UsageError(f"{name}: {error}") from None
    inner = whole
    for key in keys[:-1]:
        if not isinstance(inner.get(key), dict):
            inner[key] = {}
        inner = inner[key]
    # A value that is not JSON is a string.
    with suppress(RecursionError, ValueError):
        value = json.loads(value)
    inner[keys[-1]] = value
    return json.dumps(whole)
