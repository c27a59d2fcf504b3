"""Turns a generation's verdicts into the responses that its client sees."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from draftwire.errors import InvalidFieldError
from draftwire.messages import join_calls
from draftwire.v1 import options_pb2
from draftwire.v1.generation_pb2 import GenerateResponse, GenerationFinish
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, Verdict, VerifyStart
from draftwire_draft.text.chat.calls import CallParser
from draftwire_draft.text.chat.reasoning import ReasoningSplitter, Thinking
from draftwire_draft.text.detokenizer import Detokenizer, StopMatcher


def committed_ids(verdict: Verdict) -> list[int]:
    correction = [verdict.correction_token_id] if verdict.HasField("correction_token_id") else []
    return [*verdict.accepted_token_ids, *correction]


@dataclass(frozen=True)
class ReplyParsers:
    """What to look for in a reply's text."""

    thinking: Thinking = Thinking.NO
    calls: CallParser | None = None
    markers: Mapping[int, str] = field(
        default_factory=dict
    )  # they have text even if they are special
    bytes_of: Callable[[int], bytes] = lambda token_id: b""


class Transcript:
    """Walks each verdict token by token. Ids, logprobs and usage end where the walk does.

    Text loses its reasoning first, then meets the stop strings, and then loses its tool calls.
    A stop string never cuts a call.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        model: GetModelInfoResponse,
        start: VerifyStart,
        text_bytes: int = 0,
        reading: ReplyParsers | None = None,
    ) -> None:
        """Replays the output of a resumed generation, of which `text_bytes` were delivered."""
        self._reading = reading or ReplyParsers()
        self._detokenizer = Detokenizer(tokenizer)
        self._splitter = ReasoningSplitter(self._reading.thinking)
        self._matcher = StopMatcher(list(start.stopping.stop_strings))
        self._silent_ids = {*model.eos_token_ids, *start.stopping.stop_token_ids}
        self._min_tokens = start.stopping.min_tokens
        self._usage = GenerationFinish(prompt_tokens=len(start.prompt_token_ids))

        pieces = []
        for token in start.output_token_ids:
            if self.stopped:
                raise InvalidFieldError("resume.output_token_ids", "goes on after a stop string")
            pieces.append(self._push(token, GenerateResponse()))
        self._undelivered = "".join(pieces)
        self._skip(text_bytes)

    @property
    def stopped(self) -> bool:
        return self._matcher.matched is not None

    def _push(self, token: int, response: GenerateResponse) -> str:
        """Adds its reasoning and calls to `response`, and returns its text."""
        usage, was_thinking = self._usage, self._splitter.state == Thinking.YES
        usage.output_tokens += 1
        if token in self._silent_ids:
            text = ""
        elif token in self._reading.markers:
            text = self._detokenizer.flush() + self._reading.markers[token]
        else:
            text = self._detokenizer.push(token)
        reasoning, text = self._splitter.push(text)
        response.reasoning += reasoning
        if was_thinking or self._splitter.state == Thinking.YES:
            usage.reasoning_tokens = usage.output_tokens
        may_stop, calls = usage.output_tokens > self._min_tokens, self._reading.calls
        if not calls:
            return self._matcher.push(text, may_stop)
        shown = ""
        for character in text:  # a call may begin inside a token
            if not self.stopped:
                safe = self._matcher.push(character, may_stop and not calls.in_call)
                shown += self._without_calls(safe, response)
        return shown

    def _without_calls(self, text: str, response: GenerateResponse) -> str:
        if calls := self._reading.calls:
            text, pieces = calls.push(text)
            response.tool_calls.extend(pieces)
            self._usage.tool_calls = calls.count
        return text

    def _rest(self, response: GenerateResponse) -> str:
        """What was held back, now that nothing more will come."""
        text = ""
        if not self.stopped:
            text = self._matcher.flush()
            for reasoning, answer in (
                self._splitter.push(self._detokenizer.flush()),
                self._splitter.flush(),
            ):
                response.reasoning += reasoning
                text += answer
        text = self._without_calls(text, response)
        return text + self._reading.calls.flush() if self._reading.calls else text

    def _skip(self, text_bytes: int) -> None:
        if text_bytes > len(self._undelivered.encode()):  # a finished reply gave out what was held
            self._undelivered += self._rest(GenerateResponse())
        encoded = self._undelivered.encode()
        if not 0 <= text_bytes <= len(encoded):
            raise InvalidFieldError(
                "resume.text_bytes", f"the resumed ids have {len(encoded)} bytes of text"
            )
        try:
            self._undelivered = encoded[text_bytes:].decode()
        except UnicodeDecodeError:
            raise InvalidFieldError("resume.text_bytes", "falls inside a character") from None

    def respond(self, verdict: Verdict) -> GenerateResponse:
        response = GenerateResponse(text=self._undelivered, drafted_tokens=verdict.verified_nodes)
        self._undelivered = ""
        for index, token in enumerate(committed_ids(verdict)):
            if self.stopped:
                break
            response.text += self._push(token, response)
            response.token_ids.append(token)
            if index < len(verdict.accepted_token_ids):
                response.accepted_tokens += 1
                response.accepted_text_bytes = len(response.text.encode())
        response.logprobs.extend(verdict.logprobs[: len(response.token_ids)])
        for logprob in response.logprobs:
            logprob.text = self._reading.bytes_of(logprob.token_id)
            for top in logprob.top:
                top.text = self._reading.bytes_of(top.token_id)

        usage = self._usage
        if not usage.target_passes:
            usage.cached_tokens = verdict.cached_tokens
        else:
            for total, part in (
                (usage.verify_time, verdict.timings.forward_pass),
                (usage.wait_time, verdict.timings.before_pass),
            ):
                total.FromNanoseconds(total.ToNanoseconds() + part.ToNanoseconds())
        usage.target_passes += bool(response.token_ids)
        usage.drafted_tokens += verdict.verified_nodes
        usage.accepted_tokens += response.accepted_tokens
        if self.stopped or verdict.finish_reason:
            response.text += self._rest(response)
            usage.reason = options_pb2.FINISH_REASON_STOP if self.stopped else verdict.finish_reason
            usage.stop_string = self._matcher.matched or ""
            response.finish.CopyFrom(usage)
        calls = join_calls(response.tool_calls)
        response.ClearField("tool_calls")
        response.tool_calls.extend(calls)
        return response
