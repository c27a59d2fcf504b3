"""Turns a generation's verdicts into the responses that its client sees."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from draftwire.errors import InvalidFieldError
from draftwire.messages import join_calls
from draftwire.v1 import options_pb2
from draftwire.v1.generation_pb2 import GenerateResponse, GenerationFinish
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, Verdict, VerifyStart
from draftwire_draft.text.chat.calls import CallParser
from draftwire_draft.text.chat.reasoning import THINK, Markers, ReasoningSplitter, Thinking
from draftwire_draft.text.detokenizer import Detokenizer
from draftwire_draft.text.stop_strings import StopMatcher


def committed_ids(verdict: Verdict) -> list[int]:
    """Returns the tokens that a pass committed: the accepted guesses, then the target's next token."""
    correction = [verdict.correction_token_id] if verdict.HasField("correction_token_id") else []
    return [*verdict.accepted_token_ids, *correction]


@dataclass(frozen=True)
class ReplyParsers:
    """What a transcript needs to find reasoning and tool calls in a reply, and to spell logprobs."""

    thinking: Thinking = Thinking.NO
    calls: CallParser | None = None
    # The text of tokens such as `<think>`, which the detokenizer would skip if they are special.
    markers: Mapping[int, str] = field(default_factory=dict)
    bytes_of: Callable[[int], bytes] = lambda token_id: b""
    think_markers: Markers = THINK
    drops_first_space: bool = False

    def new_splitter(self) -> ReasoningSplitter:
        return ReasoningSplitter(self.thinking, self.think_markers, self.drops_first_space)


class Transcript:
    """Turns one generation's tokens into text, reasoning, tool calls, logprobs and usage.

    Each token passes through the detokenizer, the reasoning splitter, the stop strings and the call
    parser, in that order. A stop string never cuts a call. When one matches, the rest of the
    verdict is dropped from the ids, the logprobs and the usage too.

    For a resumed generation it replays the output so far, of which `text_bytes` were delivered.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        model: GetModelInfoResponse,
        start: VerifyStart,
        text_bytes: int = 0,
        parsers: ReplyParsers | None = None,
    ) -> None:
        self._parsers = parsers or ReplyParsers()
        self._detokenizer = Detokenizer(tokenizer)
        self._splitter = self._parsers.new_splitter()
        self._matcher = StopMatcher(list(start.stopping.stop_strings))
        self._has_stop_strings = bool(start.stopping.stop_strings)
        self._silent_ids = {*model.eos_token_ids, *start.stopping.stop_token_ids}
        self._min_tokens = start.stopping.min_tokens
        self._usage = GenerationFinish(prompt_tokens=len(start.prompt_token_ids))
        self._undelivered = self._replay(start.output_token_ids, text_bytes)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has matched."""
        return self._matcher.matched is not None

    def respond(self, verdict: Verdict) -> GenerateResponse:
        """Returns the client's response for one verdict. The last one carries `finish`."""
        response = GenerateResponse(text=self._undelivered, drafted_tokens=verdict.verified_nodes)
        self._undelivered = ""
        for index, token_id in enumerate(committed_ids(verdict)):
            if self.stopped:
                break
            response.text += self._push(token_id, response)
            response.token_ids.append(token_id)
            if index < len(verdict.accepted_token_ids):
                response.accepted_tokens += 1
                response.accepted_text_bytes = len(response.text.encode())
        self._add_logprobs(verdict, response)
        self._count_pass(verdict, response)
        if self.stopped or verdict.finish_reason:
            self._finish(verdict, response)
        calls = join_calls(response.tool_calls)
        response.ClearField("tool_calls")
        response.tool_calls.extend(calls)
        return response

    def _replay(self, token_ids: Iterable[int], text_bytes: int) -> str:
        """Reads a resumed generation's output, and returns its text after the first `text_bytes`."""
        pieces = []
        for token_id in token_ids:
            if self.stopped:
                raise InvalidFieldError("resume.output_token_ids", "goes on after a stop string")
            pieces.append(self._push(token_id, GenerateResponse()))
        text = "".join(pieces).encode()
        # A reply that had finished has also delivered what was held back.
        if text_bytes > len(text):
            text += self._flush(GenerateResponse()).encode()
        if not 0 <= text_bytes <= len(text):
            raise InvalidFieldError(
                "resume.text_bytes", f"the resumed ids have {len(text)} bytes of text"
            )
        try:
            return text[text_bytes:].decode()
        except UnicodeDecodeError:
            raise InvalidFieldError("resume.text_bytes", "falls inside a character") from None

    def _push(self, token_id: int, response: GenerateResponse) -> str:
        """Reads one token. Adds its reasoning and calls to `response`, and returns its text."""
        usage = self._usage
        usage.output_tokens += 1
        was_thinking = self._splitter.state == Thinking.YES
        reasoning, text = self._splitter.push(self._detokenize(token_id))
        response.reasoning += reasoning
        if was_thinking or self._splitter.state == Thinking.YES:
            usage.reasoning_tokens = usage.output_tokens

        may_stop = usage.output_tokens > self._min_tokens
        calls = self._parsers.calls
        if not calls:
            return self._matcher.push(text, may_stop)
        if not self._has_stop_strings:
            return self._extract_calls(text, response)
        # A call may begin inside a token, so the characters go through one at a time.
        shown = ""
        for character in text:
            if self.stopped:
                break
            safe = self._matcher.push(character, may_stop and not calls.in_call)
            shown += self._extract_calls(safe, response)
        return shown

    def _detokenize(self, token_id: int) -> str:
        if token_id in self._silent_ids:
            return ""
        if token_id in self._parsers.markers:
            return self._detokenizer.flush() + self._parsers.markers[token_id]
        return self._detokenizer.push(token_id)

    def _extract_calls(self, text: str, response: GenerateResponse) -> str:
        """Moves the calls in `text` to `response`, and returns the rest."""
        if calls := self._parsers.calls:
            text, pieces = calls.push(text)
            response.tool_calls.extend(pieces)
            self._usage.tool_calls = calls.count
        return text

    def _flush(self, response: GenerateResponse) -> str:
        """Returns the text that each stage held back, now that nothing more will come."""
        text = ""
        if not self.stopped:
            text = self._matcher.flush()
            for reasoning, answer in (
                self._splitter.push(self._detokenizer.flush()),
                self._splitter.flush(),
            ):
                response.reasoning += reasoning
                text += answer
        text = self._extract_calls(text, response)
        if self._parsers.calls:
            text += self._parsers.calls.flush()
        return text

    def _add_logprobs(self, verdict: Verdict, response: GenerateResponse) -> None:
        response.logprobs.extend(verdict.logprobs[: len(response.token_ids)])
        for logprob in response.logprobs:
            logprob.text = self._parsers.bytes_of(logprob.token_id)
            for top in logprob.top:
                top.text = self._parsers.bytes_of(top.token_id)

    def _count_pass(self, verdict: Verdict, response: GenerateResponse) -> None:
        """Adds a pass to the usage. The first is the prefill, so its time is not counted."""
        usage = self._usage
        if not usage.target_passes:
            usage.cached_tokens = verdict.cached_tokens
        else:
            for total, part in (
                (usage.verify_time, verdict.timings.forward_pass),
                (usage.wait_time, verdict.timings.before_pass),
            ):
                total.FromNanoseconds(total.ToNanoseconds() + part.ToNanoseconds())
        if response.token_ids:
            usage.target_passes += 1
        usage.drafted_tokens += verdict.verified_nodes
        usage.accepted_tokens += response.accepted_tokens

    def _finish(self, verdict: Verdict, response: GenerateResponse) -> None:
        response.text += self._flush(response)
        usage = self._usage
        usage.reason = options_pb2.FINISH_REASON_STOP if self.stopped else verdict.finish_reason
        calls = self._parsers.calls
        if calls and usage.reason == options_pb2.FINISH_REASON_STOP:
            self._extract_calls(calls.calls_ending(self._splitter.unclosed_thought), response)
            if calls.in_arguments:
                # A caller must not be told to run half a call.
                usage.tool_calls = 0
        usage.stop_string = self._matcher.matched or ""
        response.finish.CopyFrom(usage)
