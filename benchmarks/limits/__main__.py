"""Runs the checks, prints their figures, and fails if one misses its bound."""

from __future__ import annotations

import sys

import click

from draftwire_cli import process

process.prepare("warning")

from benchmarks.limits import bodies, load  # noqa: E402  torch reads the environment

_CHECKS = {"bodies": bodies.run, "memory": load.memory, "growth": load.growth, "burst": load.burst}


@click.command()
@click.argument("checks", nargs=-1, type=click.Choice(list(_CHECKS)))
def main(checks: tuple[str, ...]) -> None:
    """Runs CHECKS, or all of them, on real processes. It needs Linux."""
    misses = []
    for name in checks or _CHECKS:
        print(f"\n{name}: {_CHECKS[name].__doc__}", flush=True)
        for line, is_within_bound in _CHECKS[name]():
            print(f"  {line}{'' if is_within_bound else '  MISSED'}", flush=True)
            if not is_within_bound:
                misses.append(name)
    sys.exit(f"Missed a bound: {', '.join(dict.fromkeys(misses))}" if misses else 0)


main()
