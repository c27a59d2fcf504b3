"""Turns a generation's verdicts into the responses that its client sees."""

from __future__ import annotations

from tokenizers import Tokenizer

from draftwire.errors import InvalidFieldError
from draftwire.v1 import options_pb2
from draftwire.v1.generation_pb2 import GenerateResponse, GenerationFinish
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, Verdict, VerifyStart
from draftwire_draft.text import Detokenizer, StopMatcher


def committed_ids(verdict: Verdict) -> list[int]:
    correction = [verdict.correction_token_id] if verdict.HasField("correction_token_id") else []
    return [*verdict.accepted_token_ids, *correction]


class Transcript:
    """Walks each verdict token by token. Ids, logprobs and usage end where the walk does."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        model: GetModelInfoResponse,
        start: VerifyStart,
        text_bytes: int = 0,
    ) -> None:
        """Replays the output of a resumed generation, of which `text_bytes` were delivered."""
        self._detokenizer = Detokenizer(tokenizer)
        self._matcher = StopMatcher(list(start.stopping.stop_strings))
        self._silent_ids = {*model.eos_token_ids, *start.stopping.stop_token_ids}
        self._min_tokens = start.stopping.min_tokens
        self._usage = GenerationFinish(prompt_tokens=len(start.prompt_token_ids))

        pieces = []
        for token in start.output_token_ids:
            if self.stopped:
                raise InvalidFieldError("resume.output_token_ids", "goes on after a stop string")
            pieces.append(self._push(token))
        self._undelivered = "".join(pieces)
        self._skip(text_bytes)

    @property
    def stopped(self) -> bool:
        return self._matcher.matched is not None

    def _push(self, token: int) -> str:
        self._usage.output_tokens += 1
        text = "" if token in self._silent_ids else self._detokenizer.push(token)
        return self._matcher.push(text, may_stop=self._usage.output_tokens > self._min_tokens)

    def _rest(self) -> str:
        return "" if self.stopped else self._matcher.flush() + self._detokenizer.flush()

    def _skip(self, text_bytes: int) -> None:
        if text_bytes > len(self._undelivered.encode()):  # a finished reply gave out what was held
            self._undelivered += self._rest()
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
        response = GenerateResponse(text=self._undelivered)
        self._undelivered = ""
        for index, token in enumerate(committed_ids(verdict)):
            if self.stopped:
                break
            response.text += self._push(token)
            response.token_ids.append(token)
            if index < len(verdict.accepted_token_ids):
                response.accepted_tokens += 1
                response.accepted_text_bytes = len(response.text.encode())
        response.logprobs.extend(verdict.logprobs[: len(response.token_ids)])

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
            response.text += self._rest()
            usage.reason = options_pb2.FINISH_REASON_STOP if self.stopped else verdict.finish_reason
            usage.stop_string = self._matcher.matched or ""
            response.finish.CopyFrom(usage)
        return response
