"""Writes to the terminal: the lines of a report, and text that must not act on the terminal."""

import re

import click

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show_line(name: str, value: object) -> None:
    """Prints one line of a report's section."""
    click.echo(f"  {name:<26}{value}")


def printable(text: str) -> str:
    """Spells out control characters, other than tab and newline."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
