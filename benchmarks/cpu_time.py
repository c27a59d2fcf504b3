"""Reads how much CPU time processes have used."""

from __future__ import annotations

from collections.abc import Iterable

import psutil


def with_children(pid: int) -> list[psutil.Process]:
    """Returns a process, and then all its descendants."""
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    times = [process.cpu_times() for process in processes]
    return sum(used.user + used.system for used in times)
