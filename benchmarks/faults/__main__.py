from __future__ import annotations

import sys

import click

from benchmarks.faults.run import ROUND_SIZE, run


@click.command()
@click.option("--rounds", type=click.IntRange(min=1), default=50)
@click.option(
    "--round-size", type=click.IntRange(1, 256), default=ROUND_SIZE, help="Generations in each."
)
@click.option("--seed", type=int, default=0)
def main(rounds: int, round_size: int, seed: int) -> None:
    """Fails if a generation is wrong, lost or hung, a block leaks, or memory grows."""
    report = run(rounds, seed, print, round_size)
    print(report)
    sys.exit("; ".join(report.problems()) or 0)


main()
