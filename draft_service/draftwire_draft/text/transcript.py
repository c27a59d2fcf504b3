"""Turns a generation's committed tokens into the responses that its client sees."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from draftwire.durations import to_duration
from draftwire.errors import InvalidFieldError
from draftwire.messages import join_calls
from draftwire.v1.generation_pb2 import GenerationFinish, SourceUsage
from draftwire.v1.options_pb2 import FINISH_REASON_STOP, FinishReason
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, VerifyStart
from draftwire_draft.text.chat.formats.harmony import HarmonySplitter
from draftwire_draft.text.chat.formats.parser import AnyCallParser
from draftwire_draft.text.chat.reasoning import HARMONY, THINK, Markers, ReasoningSplitter, Thinking
from draftwire_draft.text.detokenizer import Detokenizer, TokenTexts
from draftwire_draft.text.records import Commit, Logprob, Response, Scores
from draftwire_draft.text.stop_strings import StopMatcher
from draftwire_serving.options import ending_ids, stop_ids
from draftwire_speculation.forest import Source

# The pieces of a resumed reply's calls take far more memory than its text, so they are dropped this often.
_REPLAYED_AT_ONCE = 256


@dataclass(frozen=True)
class ReplyParsers:
    """What a transcript needs to find reasoning and tool calls in a reply, and to spell logprobs."""

    thinking: Thinking = Thinking.NO
    calls: AnyCallParser | None = None
    # The text of special tokens that the detokenizer must not skip, such as `<think>`.
    markers: Mapping[int, str] = field(default_factory=dict)
    bytes_of: Callable[[int], bytes] = lambda token_id: b""
    think_markers: Markers = THINK
    drops_first_space: bool = False
    skips_special_tokens: bool = True

    def new_splitter(self) -> ReasoningSplitter | HarmonySplitter:
        if self.think_markers == HARMONY:
            return HarmonySplitter(self.thinking, reads_calls=bool(self.calls))
        return ReasoningSplitter(self.thinking, self.think_markers, self.drops_first_space)

    @property
    def passes_text_through(self) -> bool:
        return not (self.calls or self.drops_first_space) and self.thinking == Thinking.NO


@dataclass(slots=True)
class _Usage:
    """The running totals of a `GenerationFinish`."""

    prompt_tokens: int
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    target_passes: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    verify_seconds: float = 0.0
    wait_seconds: float = 0.0
    # A byte for each guess, which is cheaper in every pass than a count for each source.
    verified_sources: bytearray = field(default_factory=bytearray)
    accepted_sources: bytearray = field(default_factory=bytearray)

    def by_source(self) -> list[SourceUsage]:
        return [
            SourceUsage(
                source=source.label,
                drafted_tokens=count,
                accepted_tokens=self.accepted_sources.count(source),
            )
            for source in Source
            if (count := self.verified_sources.count(source))
        ]


class Transcript:
    """Turns one generation's tokens into text, reasoning, tool calls, logprobs and usage.

    `add` takes each pass's tokens, and `respond` returns all that is new as one response. How the
    passes are grouped into responses makes no difference to the reply.

    Each token passes through the detokenizer, the reasoning splitter, the stop strings and the call
    parser, in that order. A stop string never cuts a call. When one matches, the rest of the
    pass is dropped from the ids, the logprobs and the usage too.

    For a resumed generation it replays the output so far, of which `text_bytes` were delivered.
    """

    def __init__(
        self,
        token_texts: TokenTexts,
        model: GetModelInfoResponse,
        start: VerifyStart,
        text_bytes: int = 0,
        parsers: ReplyParsers | None = None,
    ) -> None:
        self.output_ids: list[int] = []  # those that have been read, resumed ones included
        self.is_complete = False  # the next response is the last
        self.undelivered_tokens = 0
        self._parsers = parsers or ReplyParsers()
        self._detokenizer = Detokenizer(token_texts)
        self._splitter = self._parsers.new_splitter()
        keeps_stop = start.stopping.include_stop_str_in_output
        self._matcher = StopMatcher(list(start.stopping.stop_strings), keeps_stop)
        self._has_stop_strings = bool(start.stopping.stop_strings)
        # Most replies need no stage after the detokenizer.
        self._is_plain_text = self._parsers.passes_text_through and not self._has_stop_strings
        self._stop_ids = frozenset(start.stopping.stop_token_ids) - frozenset(model.eos_token_ids)
        # With `ignore_eos`, an EOS is a special token like any other.
        silent_ids = stop_ids if self._parsers.skips_special_tokens else ending_ids
        self._silent_ids = frozenset() if keeps_stop else silent_ids(start.stopping, model)
        self._min_tokens = start.stopping.min_tokens
        self._usage = _Usage(len(start.prompt_token_ids))
        self._finish_reason = 0
        self._unread: list[Commit] = []
        # The next response, and the pieces of its two strings.
        self._response = Response()
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._replay(start.output_token_ids, text_bytes)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has matched."""
        return self._matcher.matched is not None

    def add(self, commit: Commit) -> None:
        """Takes a pass's tokens. They are read at once only if they could complete a stop string."""
        self.undelivered_tokens += len(commit.token_ids)
        if self._has_stop_strings:
            self._read(commit)
        else:
            self._unread.append(commit)
        if commit.finish_reason:
            self._finish_reason = commit.finish_reason
            self.is_complete = True

    def respond(self) -> Response:
        """Returns what has been added since the last response. The last one carries `finish`."""
        for commit in self._unread:
            self._read(commit)
        self._unread.clear()
        self.undelivered_tokens = 0
        if self.is_complete:
            self._text.append(self._flush())
            self._response.finish = self._finish()
        return self._take_response()

    def _take_response(self) -> Response:
        response = self._response
        response.text = "".join(self._text)
        response.reasoning = "".join(self._reasoning)
        if response.tool_calls:
            response.tool_calls = join_calls(response.tool_calls)
        self._response = Response()
        self._text.clear()
        self._reasoning.clear()
        return response

    def _replay(self, token_ids: Sequence[int], text_bytes: int) -> None:
        """Reads a resumed generation's output, and keeps only its text after the first `text_bytes`."""
        for first in range(0, len(token_ids), _REPLAYED_AT_ONCE):
            piece = token_ids[first : first + _REPLAYED_AT_ONCE]
            if self._read_tokens(piece) < len(piece):
                raise InvalidFieldError("resume.output_token_ids", "goes on after a stop string")
            self._response.tool_calls.clear()
        text = "".join(self._text).encode()
        # A reply that had finished has also delivered what was held back.
        if text_bytes > len(text):
            text += self._flush().encode()
        if not 0 <= text_bytes <= len(text):
            raise InvalidFieldError(
                "resume.text_bytes", f"the resumed ids have {len(text)} bytes of text"
            )
        self._take_response()
        try:
            self._text.append(text[text_bytes:].decode())
        except UnicodeDecodeError:
            raise InvalidFieldError("resume.text_bytes", "falls inside a character") from None

    def _read(self, commit: Commit) -> None:
        """Adds one pass to the next response."""
        response = self._response
        num_accepted = 0
        if commit.num_accepted:
            num_accepted = self._read_tokens(commit.token_ids[: commit.num_accepted])
            if not response.passes:
                response.accepted_text_bytes = len("".join(self._text).encode())
        num_tokens = num_accepted + self._read_tokens(commit.token_ids[commit.num_accepted :])
        if commit.logprobs:
            response.logprobs += map(self._spell, commit.logprobs[:num_tokens])
        if num_tokens:
            response.passes += 1
            response.drafted_tokens += commit.num_verified
            response.accepted_tokens += num_accepted
            self._count_pass(commit, num_accepted)

    def _read_tokens(self, token_ids: Sequence[int]) -> int:
        """Reads tokens until a stop string has matched, and returns how many it read."""
        if self._is_plain_text:
            self.output_ids += token_ids
            self._response.token_ids += token_ids
            self._text += map(self._detokenize, token_ids)
            return len(token_ids)
        count = 0
        for token_id in token_ids:
            if self.stopped:
                break
            count += 1
            self.output_ids.append(token_id)
            self._response.token_ids.append(token_id)
            self._text.append(self._push(token_id))
        if self.stopped:
            self.is_complete = True
        return count

    def _push(self, token_id: int) -> str:
        """Reads one token. Keeps its reasoning and calls, and returns its text."""
        was_thinking = self._splitter.state == Thinking.YES
        reasoning, text = self._splitter.push(self._detokenize(token_id))
        if was_thinking or self._splitter.state == Thinking.YES:
            self._usage.reasoning_tokens = len(self.output_ids)
        if reasoning:
            self._reasoning.append(reasoning)

        may_stop = len(self.output_ids) > self._min_tokens
        calls = self._parsers.calls
        if not calls:
            return self._matcher.push(text, may_stop) if self._has_stop_strings else text
        if not self._has_stop_strings:
            return self._extract_calls(text)
        stays_in_call = calls.only_extends_arguments(self._matcher.held + text)
        if stays_in_call or not (may_stop and self._matcher.is_completed_by(text)):
            return self._extract_calls(self._matcher.push(text, may_stop=False))
        # The match may be inside a call, which can begin or end at any character of the token.
        shown = ""
        for character in text:
            if self.stopped:
                break
            safe = self._matcher.push(character, not calls.in_call)
            shown += self._extract_calls(safe)
        return shown

    def _detokenize(self, token_id: int) -> str:
        if token_id in self._silent_ids:
            return ""
        if token_id in self._parsers.markers:
            return self._detokenizer.flush() + self._parsers.markers[token_id]
        return self._detokenizer.push(token_id)

    def _extract_calls(self, text: str) -> str:
        """Moves the calls in `text` to the next response, and returns the rest."""
        if calls := self._parsers.calls:
            text, pieces = calls.push(text)
            self._response.tool_calls += pieces
        return text

    def _flush(self) -> str:
        """Returns the text that each stage held back, now that nothing more will come."""
        text = ""
        if not self.stopped:
            text = self._matcher.flush()
            for reasoning, answer in (
                self._splitter.push(self._detokenizer.flush()),
                self._splitter.flush(),
            ):
                self._reasoning.append(reasoning)
                text += answer
        text = self._extract_calls(text)
        if self._parsers.calls:
            text += self._parsers.calls.flush()
        return text

    def _spell(self, scores: Scores) -> Logprob:
        bytes_of = self._parsers.bytes_of
        (token_id, logprob), *alternatives = scores
        top = [Logprob(other, value, bytes_of(other)) for other, value in alternatives]
        return Logprob(token_id, logprob, bytes_of(token_id), top)

    def _count_pass(self, commit: Commit, num_accepted: int) -> None:
        """Adds a pass to the usage. The first is the prefill, so its time is not counted."""
        usage = self._usage
        if usage.target_passes:
            usage.verify_seconds += commit.pass_seconds
            usage.wait_seconds += commit.seconds_before_pass
        else:
            usage.cached_tokens = commit.cached_tokens
        usage.target_passes += 1
        usage.drafted_tokens += commit.num_verified
        usage.accepted_tokens += num_accepted
        if commit.verified_sources:
            usage.verified_sources += commit.verified_sources
            usage.accepted_sources += commit.accepted_sources[:num_accepted]

    def _finish(self) -> GenerationFinish:
        usage = self._usage
        reason = FINISH_REASON_STOP if self.stopped else FinishReason.ValueType(self._finish_reason)
        return GenerationFinish(
            reason=reason,
            stop_string=self._matcher.matched or "",
            stop_token_id=next(iter(self._stop_ids.intersection(self.output_ids[-1:])), None),
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            output_tokens=len(self.output_ids),
            reasoning_tokens=usage.reasoning_tokens,
            tool_calls=self._close_calls(reason),
            target_passes=usage.target_passes,
            drafted_tokens=usage.drafted_tokens,
            accepted_tokens=usage.accepted_tokens,
            sources=usage.by_source(),
            verify_time=to_duration(usage.verify_seconds),
            wait_time=to_duration(usage.wait_seconds),
        )

    def _close_calls(self, reason: FinishReason.ValueType) -> int:
        """Takes the calls that end an unclosed thought, and returns how many calls the caller can run."""
        calls = self._parsers.calls
        if calls is None:
            return 0
        if reason == FINISH_REASON_STOP:
            self._extract_calls(calls.calls_ending(self._splitter.unclosed_thought))
            if calls.in_arguments:
                # A caller must not be told to run half a call.
                return 0
        return calls.count
