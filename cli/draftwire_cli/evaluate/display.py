"""What `draftwire evaluate` shows in the terminal."""

from __future__ import annotations

from contextlib import ExitStack

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from draftwire_cli.evaluate import tables
from draftwire_cli.evaluate.findings import Findings
from draftwire_cli.service_logs import LogEntry
from draftwire_cli.terminal import printable


class Display:
    """Shows progress: as a bar on a terminal, and elsewhere as a line for each step."""

    def __init__(self, stack: ExitStack) -> None:
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        description = TextColumn("{task.description}", markup=False)
        columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), description
        self._bar = stack.enter_context(Progress(*columns, console=self._console, transient=True))
        self._task = self._bar.add_task("Starting the services", total=None)
        self._measuring = False

    def log(self, entry: LogEntry) -> None:
        if not entry.is_progress:
            self._console.print(Text(printable(entry.message), "yellow"))
        elif not self._measuring:
            self._bar.update(self._task, description=printable(entry.message))

    def begin(self, steps: int) -> None:
        self._measuring = True
        self._bar.update(self._task, total=steps + 1, description="Warming up")

    def advance(self, description: str) -> None:
        self._bar.update(self._task, advance=1, description=printable(description))
        if not self._console.is_terminal:
            self._console.print(Text(printable(description)))


def show(findings: Findings) -> None:
    """Prints the tables, the remarks and the recommendation."""
    console = Console(highlight=False)
    if not console.is_terminal:
        # A log has no edge to wrap at.
        console.width = 200
    for title, header, rows in tables.tables(findings):
        columns = (
            Column(Text(printable(label)), justify="right" if label else "left", overflow="fold")
            for label in header
        )
        table = Table(*columns, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        console.print(Text(f"\n{title}", "bold"), table, sep="\n")
    console.print()
    for remark in tables.remarks(findings):
        console.print(Text(printable(remark)), soft_wrap=True)
    console.print(Text(f"\n{printable(findings.recommendation)}", "bold"), soft_wrap=True)
