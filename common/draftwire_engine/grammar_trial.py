"""Tries grammars in a disposable process, before a service compiles them itself.

llguidance recurses on a grammar's definitions, and some grammars of a few bytes take it gigabytes.
Neither a stack overflow nor a runaway compile can be stopped inside a process, and no inspection of
the text finds them all. So each new grammar is first compiled in a child with small limits.

Run as a program, this file is a server that forks one such child for each trial. The services do not
fork, since gRPC does not survive it. The server exits when its standard input closes.
"""

from __future__ import annotations

import atexit
import functools
import os
import pickle
import queue
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# A request compiles its grammar four times: each service tries it, and then compiles it.
CPU_SECONDS = 0.7
MEMORY_BYTES = 160 << 20
# This is a quarter of what a thread has by default, which leaves the services a wide margin.
STACK_BYTES = 2 << 20
# llguidance takes a token whose bytes begin with this for a special token, which has no text.
SPECIAL_PREFIX = b"\xff"

_EXCESSES = {
    signal.SIGPROF: f"it takes more than {CPU_SECONDS:g} s to compile",
    # Rust aborts when an allocation fails.
    signal.SIGABRT: f"it takes more than {MEMORY_BYTES >> 20} MiB to compile",
    signal.SIGSEGV: "its definitions are nested too deeply",
}


class Vocabulary(NamedTuple):
    """As much of a tokenizer as a grammar can refer to."""

    size: int
    eos_id: int
    special_tokens: tuple[tuple[int, bytes], ...]


class Outcome(NamedTuple):
    """A trial's result: the limit that it went past, or else whether each grammar compiled."""

    excess: str = ""
    compiled: tuple[bool, ...] = ()


def new_matcher(tokens: LLTokenizer, lark: str) -> LLMatcher:
    """Compiles a grammar. If llguidance refuses it, the matcher has an error."""
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokens, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
    # The first mask is the slowest, and shows whether the grammar allows any text at all.
    matcher.compute_bitmask()
    return matcher


class _ByteTokenizer:
    """The target's special tokens at their own ids, and then one token for each byte."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._first_byte_id = vocabulary.size
        self.eos_token_id = vocabulary.eos_id
        self.bos_token_id = None
        self.tokens = [b""] * vocabulary.size + [bytes([byte]) for byte in range(256)]
        for token_id, spelling in vocabulary.special_tokens:
            self.tokens[token_id] = SPECIAL_PREFIX + spelling

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte_id + byte for byte in text]


@functools.lru_cache(maxsize=4)
def _tokens_for(vocabulary: Vocabulary) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_ByteTokenizer(vocabulary)))


def _compile_within_limits(tokens: LLTokenizer, grammars: Sequence[str]) -> bytes:
    """Returns a byte for each grammar, which is 1 if it compiles. Past a limit, the process dies."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The call fails where the limit is already lower, or where the system has no such limit.
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    # This timer counts processor time, so a busy host refuses no more grammars than an idle one.
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        matchers = (new_matcher(tokens, lark) for lark in grammars)
        return thread.submit(bytes, (not matcher.is_error() for matcher in matchers)).result()


def _try_in_child(vocabulary: Vocabulary, grammars: Sequence[str]) -> Outcome:
    tokens = _tokens_for(vocabulary)
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.write(writing, _compile_within_limits(tokens, grammars))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        compiled = tuple(map(bool, pipe.read()))
    _, status = os.waitpid(child, 0)
    if len(compiled) == len(grammars):
        return Outcome(compiled=compiled)
    excesses: dict[int, str] = {int(number): text for number, text in _EXCESSES.items()}
    return Outcome(excesses.get(os.WTERMSIG(status), "it is too complex to compile"))


def _serve() -> None:
    # Plain tuples cross the pipes, since this module has another name in the server.
    with suppress(EOFError):
        while True:
            vocabulary, grammars = pickle.load(sys.stdin.buffer)
            pickle.dump(tuple(_try_in_child(Vocabulary(*vocabulary), grammars)), sys.stdout.buffer)
            sys.stdout.buffer.flush()


class _Server:
    """A running trial server, for one thread at a time."""

    def __init__(self) -> None:
        # In a session of its own, it does not get the terminal's signals.
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def run(self, vocabulary: Vocabulary, grammars: Sequence[str]) -> Outcome:
        process = self._process
        assert process.stdin
        assert process.stdout
        pickle.dump((tuple(vocabulary), list(grammars)), process.stdin)
        process.stdin.flush()
        return Outcome(*pickle.load(process.stdout))

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


class TrialPool:
    """Runs trials from any thread, on at most `size` servers, each started when it is first needed."""

    def __init__(self, size: int) -> None:
        # The last server to be used is the next, so that a light load starts only one.
        self._idle: queue.LifoQueue[_Server | None] = queue.LifoQueue()
        for _ in range(size):
            self._idle.put(None)
        atexit.register(self._close)

    def run(self, vocabulary: Vocabulary, grammars: Sequence[str]) -> Outcome:
        """Compiles the grammars in one child, so that they share its limits."""
        server = self._idle.get()
        try:
            if server:
                with suppress(EOFError, BrokenPipeError):
                    return server.run(vocabulary, grammars)
                # Something has killed it since its last trial.
                server.close()
                server = None
            server = _Server()
            return server.run(vocabulary, grammars)
        finally:
            self._idle.put(server)

    def _close(self) -> None:
        while not self._idle.empty():
            if server := self._idle.get():
                server.close()


if __name__ == "__main__":
    _serve()
