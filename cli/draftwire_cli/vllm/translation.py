"""What vLLM's flags turn into, and the three things that can be done with one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import click

from draftwire_cli.vllm.arguments import Given
from draftwire_serving.settings import flag_name


class Choice(NamedTuple):
    """A setting's value, and the flag or variable that chose it."""

    value: Any
    origin: Given


@dataclass
class Translation:
    """The settings, variables and log lines that a command line comes to."""

    # Every flag and variable that was given, for the rules that depend on another one.
    given: Mapping[str, Given]
    settings: dict[str, Choice] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    notes: list[tuple[int, str]] = field(default_factory=list)

    def value_of(self, name: str, default: Any = None) -> Any:
        """Returns the value that was given for a flag or a variable."""
        return self.given[name].value if name in self.given else default

    def set(self, setting: str, value: Any, origin: Given) -> None:
        """Sets one of our settings, unless a source that ranks higher has done so."""
        earlier = self.settings.get(setting)
        if earlier and earlier.origin.source == origin.source and str(earlier.value) != str(value):
            raise click.UsageError(
                f"{earlier.origin.name} and {origin.name} both set {flag_name(setting)}; give only one"
            )
        if not earlier or earlier.origin.source <= origin.source:
            self.settings[setting] = Choice(value, origin)

    def note(self, origin: Given, text: str, level: int = logging.INFO) -> None:
        self.notes.append((level, f"{origin.name} {text}"))


class Rule(Protocol):
    """What is done with one of vLLM's flags or variables."""

    @property
    def summary(self) -> str:
        """A sentence for --help."""

    def apply(self, given: Given, translation: Translation) -> None:
        """Raises `ValueError` with the reason if the value cannot be honoured."""


@dataclass(frozen=True)
class Means:
    """The flag is honoured as one of our settings. `convert` may raise `ValueError`."""

    setting: str
    convert: Callable[[Any], Any] = lambda value: value
    remark: str = ""

    @property
    def summary(self) -> str:
        return self.remark or f"The same as {flag_name(self.setting)}."

    def apply(self, given: Given, translation: Translation) -> None:
        translation.set(self.setting, self.convert(given.value), given)


@dataclass(frozen=True)
class Exports:
    """The flag is honoured as an environment variable of both services."""

    variable: str

    @property
    def summary(self) -> str:
        return f"Sets {self.variable}."

    def apply(self, given: Given, translation: Translation) -> None:
        translation.environment[self.variable] = given.value


@dataclass(frozen=True)
class Noted:
    """The flag is accepted and logged. It could change only speed or logs."""

    reason: str

    @property
    def summary(self) -> str:
        return f"No effect: {self.reason}."

    def apply(self, given: Given, translation: Translation) -> None:
        translation.note(given, f"has no effect: {self.reason}.")


@dataclass(frozen=True)
class Refused:
    """The flag is refused, except with the values in `unless`, which ask for what happens anyway."""

    reason: str
    unless: Collection[str | bool] = (False,)

    @property
    def summary(self) -> str:
        values = [value for value in self.unless if isinstance(value, str)]
        return f"Refused{' unless ' + ' or '.join(values) if values else ''}: {self.reason}."

    def apply(self, given: Given, translation: Translation) -> None:
        if given.value not in self.unless:
            raise ValueError(f"it is not supported, because {self.reason}")


@dataclass(frozen=True)
class Handled:
    """The flag is honoured by a function, whose docstring is its summary."""

    function: Callable[[Given, Translation], None]

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").partition("\n")[0]

    def apply(self, given: Given, translation: Translation) -> None:
        self.function(given, translation)
