"""Turns a generation's responses into Anthropic's events, or into one whole message."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence

from draftwire import FINISH_REASON_STOP, GenerateRequest
from draftwire.errors import InvalidFieldError, RequestError
from draftwire.v1.generation_pb2 import GenerationFinish, GenerationStart
from draftwire.v1.verifier_pb2 import GetModelInfoResponse
from draftwire_draft.api import carried_reasoning
from draftwire_draft.api.anthropic.errors import error_body
from draftwire_draft.api.anthropic.schema import MessagesBody
from draftwire_draft.api.openai.replies import Json
from draftwire_draft.api.parts import Events, Kind, Part, PartsBuilder
from draftwire_draft.text.json_input import parse_object


def _input_of(call: Part) -> Json:
    """Returns a call's arguments. They must be an object, so any other text is put inside one."""
    try:
        return parse_object("input", call.text or "{}")
    except InvalidFieldError:
        return {"INVALID_JSON": call.text}


def _usage(prompt_tokens: int, cached_tokens: int = 0, output_tokens: int = 0) -> Json:
    """Returns the usage. Unlike OpenAI's, its `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }


def _delta_event(part: Part, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": delta}


class MessageBuilder(PartsBuilder):
    """Builds one message. A stream learns how much of its prompt was cached only in `message_delta`."""

    def __init__(
        self,
        body: MessagesBody,
        requests: Sequence[GenerateRequest],
        model: str,
        request_id: str,
        model_info: Callable[[str], GetModelInfoResponse],
    ) -> None:
        super().__init__(body.stream)
        servers_limit = model_info(model).max_output_tokens or body.max_tokens
        self._max_tokens = min(body.max_tokens, servers_limit)
        self._hides_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._parts: list[Part] = []
        self._message: Json = {
            "id": f"msg_{request_id}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def error_events(self, error: RequestError) -> list[Json]:
        return [error_body(error)]

    def _whole(self) -> Json:
        return self._message | {"content": list(map(self._block, self._parts))}

    def _started(self, start: GenerationStart) -> Events:
        self._message["usage"] = _usage(len(start.prompt_token_ids))
        yield {"type": "message_start", "message": self._whole()}

    def _opened(self, part: Part) -> Events:
        self._parts.append(part)
        yield {
            "type": "content_block_start",
            "index": part.index,
            "content_block": self._block(part),
        }

    def _extended(self, part: Part, piece: str) -> Events:
        if part.kind == Kind.TEXT:
            yield _delta_event(part, type="text_delta", text=piece)
        elif part.kind == Kind.CALL:
            yield _delta_event(part, type="input_json_delta", partial_json=piece)
        elif not self._hides_thinking:
            yield _delta_event(part, type="thinking_delta", thinking=piece)

    def _closed(self, part: Part) -> Events:
        if part.kind == Kind.REASONING:
            yield _delta_event(part, type="signature_delta", signature=self._signature(part))
        yield {"type": "content_block_stop", "index": part.index}

    def _finished(self, finish: GenerationFinish) -> Events:
        ending = {
            "stop_reason": self._stop_reason(finish),
            "stop_sequence": finish.stop_string or None,
        }
        usage = _usage(finish.prompt_tokens, finish.cached_tokens, finish.output_tokens)
        self._message |= {**ending, "usage": usage}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def _stop_reason(self, finish: GenerationFinish) -> str:
        if finish.reason != FINISH_REASON_STOP:
            is_at_limit = finish.output_tokens >= self._max_tokens
            return "max_tokens" if is_at_limit else "model_context_window_exceeded"
        if finish.tool_calls:
            return "tool_use"
        return "stop_sequence" if finish.stop_string else "end_turn"

    def _block(self, part: Part) -> Json:
        if part.kind == Kind.TEXT:
            return {"type": "text", "text": part.text}
        if part.kind == Kind.CALL:
            return {
                "type": "tool_use",
                "id": part.call_id,
                "name": part.name,
                "input": _input_of(part),
            }
        thinking = "" if self._hides_thinking else part.text
        signature = self._signature(part) if part.pieces else ""
        return {"type": "thinking", "thinking": thinking, "signature": signature}

    def _signature(self, part: Part) -> str:
        """Returns a signature, without which clients drop the block. It carries reasoning that is hidden."""
        if self._hides_thinking:
            return carried_reasoning.pack(part.text)
        return hashlib.sha256(part.text.encode()).hexdigest()
