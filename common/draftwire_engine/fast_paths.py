"""Checks a fast path at start-up and records the result, in the same way on every device."""

from __future__ import annotations

import logging
from collections.abc import Callable

from draftwire_engine import distributed
from draftwire_engine.errors import MismatchError, StartupError

logger = logging.getLogger(__name__)

FastPaths = dict[str, bool]
"""Each fast path that was tried, by name: True if it is on, and False if it was turned off."""


def check_fast_path(
    fast_paths: FastPaths, name: str, check: Callable[[], None], *, fallback: str, advice: str = ""
) -> bool:
    """Runs `check`, records in `fast_paths` whether it passed, and returns that.

    A failure is logged with `fallback`, a clause that says what runs instead. Every tensor-parallel
    rank must call this, and all get the same answer. An error that the other ranks may not have
    met stops the start, with `advice` on how to avoid it.
    """
    problem = None
    try:
        check()
    except Exception as error:  # A compiler or a driver can raise anything.
        if distributed.size() > 1 and not isinstance(error, MismatchError):
            # The other ranks may be waiting in a collective, so they cannot vote.
            message = f"the check of {name} failed on one rank: {error}"
            raise StartupError(f"{message}; {advice}" if advice else message) from error
        problem = f"{type(error).__name__}: {error}"
        logger.debug("The check of %s failed.", name, exc_info=True)

    fast_paths[name] = bool(distributed.all_reduce_min(problem is None))
    if not fast_paths[name]:
        logger.warning(
            "FAST PATH OFF: %s failed its check (%s). %s, more slowly.",
            name,
            problem_among_ranks(problem),
            fallback,
        )
    return fast_paths[name]


def problem_among_ranks(problem: str | None) -> str | None:
    """Returns this rank's problem, or else the first that another had. Every rank must call it.

    Only rank 0's warnings are logged, so it has to speak for the others.
    """
    problems = enumerate(distributed.all_gather(problem))
    return problem or next((f"on rank {rank}, {other}" for rank, other in problems if other), None)
