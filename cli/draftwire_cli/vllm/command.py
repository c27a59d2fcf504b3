"""A click command that also takes vLLM's flags, and turns them into its own before click parses them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import click

from draftwire_cli.vllm.arguments import Arguments, Given, Source, Takes
from draftwire_cli.vllm.table import API_KEY_VARIABLE, FLAGS, VARIABLES
from draftwire_cli.vllm.translation import Choice, Rule, Translation

_CONFIG = "--config"
_CONFIG_HELP = "A YAML file whose keys are long flags, ours or vLLM's. The command line wins."


@dataclass(frozen=True)
class _Row:
    """A row of `FLAGS`, with its key taken apart."""

    spellings: list[str]
    takes: Takes
    rule: Rule

    @classmethod
    def of(cls, usage: str, rule: Rule) -> _Row:
        *spellings, last = usage.split()
        if last.startswith("-"):
            return cls([*spellings, last], Takes.NOTHING, rule)
        return cls(spellings, Takes.VALUES if last.endswith("...") else Takes.VALUE, rule)

    def matches(self, flag: str) -> bool:
        return any(fnmatchcase(flag, spelling) for spelling in self.spellings)


_ROWS = [_Row.of(usage, rule) for usage, rule in FLAGS.items()]


def _row_for(flag: str) -> _Row | None:
    return next((row for row in _ROWS if row.matches(flag)), None)


def _rule_for(given: Given) -> Rule | None:
    """Returns None for a flag of our own."""
    if given.source is Source.VARIABLE:
        return next(rule for name, rule in VARIABLES.items() if fnmatchcase(given.name, name))
    row = _row_for(given.name)
    return row.rule if row else None


def translation_of(context: click.Context) -> Translation:
    """Returns what a `VllmCommand` made of its arguments."""
    translation: Translation = context.meta[__name__]
    return translation


class VllmCommand(click.Command):
    """Takes MODEL, --config, and vLLM's flags and variables, as well as its own options.

    In order of rank, a setting comes from the command line, the file, a DRAFTWIRE_* variable, a VLLM_*
    variable, or a default.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if asks_for_help := [word for word in args if word in ctx.help_option_names]:
            return super().parse_args(ctx, asks_for_help)
        try:
            translation = self._translate(self._read(args), os.environ)
            own_args = list(self._own_arguments(translation.settings, ctx))
        except click.UsageError as error:
            error.ctx = ctx
            raise
        ctx.meta[__name__] = translation
        return super().parse_args(ctx, own_args)

    @property
    def _options(self) -> dict[str, click.Option]:
        return {param.opts[0]: param for param in self.params if isinstance(param, click.Option)}

    def _look_up(self, flag: str) -> tuple[str, Takes] | None:
        if flag == _CONFIG:
            return flag, Takes.VALUE
        if row := _row_for(flag):
            return (flag if flag.startswith("--") else row.spellings[0]), row.takes
        if option := self._options.get(flag):
            return flag, Takes.NOTHING if option.is_flag else Takes.VALUE
        return None

    def _read(self, args: Sequence[str]) -> dict[str, Given]:
        known_flags = [_CONFIG, *self._options, *(row.spellings[0] for row in _ROWS)]
        arguments = Arguments(self._look_up, sorted(set(known_flags)))
        arguments.read_command_line(args)
        if config := arguments.given.pop(_CONFIG, None):
            arguments.given.clear()
            arguments.read_file(config.value)
            arguments.read_command_line(args)
            del arguments.given[_CONFIG]
        return arguments.given

    def _translate(self, flags: dict[str, Given], environment: Mapping[str, str]) -> Translation:
        is_vllms = not flags.keys() <= self._options.keys()
        variables = {
            name: Given(name, value, Source.VARIABLE)
            for name, value in sorted(environment.items())
            if value and (name == API_KEY_VARIABLE or (is_vllms and name.startswith("VLLM_")))
        }
        translation = Translation(variables | flags)
        for given in translation.given.values():
            rule = _rule_for(given)
            if rule is None:
                translation.set(str(self._options[given.name].name), given.value, given)
                continue
            try:
                rule.apply(given, translation)
            except ValueError as error:
                raise click.UsageError(f"{given.name}: {error}") from None
        return translation

    def _own_arguments(self, settings: Mapping[str, Choice], ctx: click.Context) -> Iterator[str]:
        """Yields the settings as our flags. A bad value is reported under the name that it came by."""
        for option in self._options.values():
            if option.name not in settings:
                continue
            value, origin = settings[option.name]
            if origin.source < Source.FILE and option.resolve_envvar_value(ctx) is not None:
                continue
            if option.is_flag:
                yield option.opts[0] if value else option.secondary_opts[0]
                continue
            try:
                option.type.convert(str(value), None, ctx)
            except click.BadParameter as error:
                raise click.BadParameter(error.message, param_hint=repr(origin.name)) from None
            yield f"{option.opts[0]}={value}"

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[MODEL]", *super().collect_usage_pieces(ctx)]

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("vLLM's flags"):
            rows = [(usage, rule.summary) for usage, rule in FLAGS.items()]
            formatter.write_dl([(f"{_CONFIG} FILE", _CONFIG_HELP), *rows])
        with formatter.section("vLLM's variables"):
            formatter.write_dl([(name, rule.summary) for name, rule in VARIABLES.items()])
