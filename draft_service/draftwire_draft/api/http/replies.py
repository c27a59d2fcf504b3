"""Turns responses into OpenAI's JSON. A whole reply is written as one large response would be."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from draftwire import FINISH_REASON_STOP, GenerateRequest, GenerateResponse
from draftwire.messages import join_calls
from draftwire.v1.generation_pb2 import GenerationFinish, ToolCall
from draftwire.v1.options_pb2 import TokenLogprob, TopLogprob
from draftwire_draft.api.http.schema import ChatBody, CompletionBody

Json = dict[str, Any]
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def _text(entry: TokenLogprob | TopLogprob) -> str:
    return entry.text.decode(errors="replace")


def _logprob(entry: TokenLogprob | TopLogprob) -> float:
    return entry.logprob if entry.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _entry(entry: TokenLogprob | TopLogprob) -> Json:
    return {"token": _text(entry), "logprob": _logprob(entry), "bytes": list(entry.text)}


def _call(call: ToolCall, with_index: bool) -> Json:
    written: Json = {"index": call.index} if with_index else {}
    if not call.name:
        return written | {"function": {"arguments": call.arguments}}
    return written | {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _finish_reason(response: GenerateResponse) -> str | None:
    if not response.HasField("finish"):
        return None
    if response.finish.reason != FINISH_REASON_STOP:
        return "length"
    return "tool_calls" if response.finish.tool_calls else "stop"


class Replies:
    """All the choices of one HTTP request."""

    def __init__(
        self,
        body: ChatBody | CompletionBody,
        requests: Sequence[GenerateRequest],
        model: str,
        request_id: str,
    ) -> None:
        self._body, self._requests, self._is_chat = body, requests, isinstance(body, ChatBody)
        prefix, kind = (
            ("chatcmpl", "chat.completion") if self._is_chat else ("cmpl", "text_completion")
        )
        kind += ".chunk" * (self._is_chat and body.stream)
        self._envelope = {
            "id": f"{prefix}-{request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._usage = [GenerationFinish() for _ in requests]
        self._wholes = [GenerateResponse() for _ in requests]
        self._offsets: Counter[int] = Counter()

    def add(self, index: int, response: GenerateResponse) -> Json | None:
        """Returns its chunk, if the reply streams and there is something to say."""
        usage, body = self._usage[index], self._body
        if response.HasField("start"):
            usage.prompt_tokens = len(response.start.prompt_token_ids)
            self._envelope["system_fingerprint"] = response.start.model_fingerprint[:16]
            if isinstance(body, CompletionBody) and body.echo:
                response.text = self._requests[index].text
        usage.output_tokens += len(response.token_ids)
        usage.MergeFrom(response.finish)
        if not body.stream:
            whole = self._wholes[index]
            text, reasoning = whole.text + response.text, whole.reasoning + response.reasoning
            whole.MergeFrom(response)
            whole.text, whole.reasoning = text, reasoning
            return None
        opens = self._is_chat and response.HasField("start")
        said = response.text or response.reasoning or response.tool_calls or response.logprobs
        if not (opens or said or response.HasField("finish")):
            return None
        chunk = self._envelope | {"choices": [self._choice(index, response)]}
        if body.stream_options.continuous_usage_stats:
            return chunk | {"usage": self._total_usage()}
        return chunk | {"usage": None} if body.stream_options.include_usage else chunk

    def last(self) -> Json:
        """The whole reply, or a stream's chunk of usage."""
        wholes = () if self._body.stream else enumerate(self._wholes)
        return self._envelope | {
            "choices": [self._choice(*own) for own in wholes],
            "usage": self._total_usage(),
        }

    def _choice(self, index: int, response: GenerateResponse) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": _finish_reason(response)}
        if self._requests[index].sampling.HasField("top_logprobs"):
            choice["logprobs"] = self._logprobs(index, response.logprobs)
        if not self._is_chat:
            return choice | {"text": response.text}
        streams = self._body.stream
        message: Json = {"role": "assistant", "content": ""} if response.HasField("start") else {}
        if response.text:
            message["content"] = response.text
        if response.reasoning:  # under vLLM's present name and its former one
            message |= {"reasoning": response.reasoning, "reasoning_content": response.reasoning}
        if response.tool_calls:
            message["tool_calls"] = [_call(own, streams) for own in join_calls(response.tool_calls)]
            message["content"] = response.text or None
        return choice | {"delta" if streams else "message": message}

    def _logprobs(self, index: int, entries: Sequence[TokenLogprob]) -> Json:
        if self._is_chat:
            return {
                "content": [
                    _entry(own) | {"top_logprobs": list(map(_entry, own.top))} for own in entries
                ]
            }
        offsets = []
        for own in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(_text(own))
        return {
            "tokens": list(map(_text, entries)),
            "token_logprobs": list(map(_logprob, entries)),
            "top_logprobs": [
                {_text(top): _logprob(top) for top in own.top} | {_text(own): _logprob(own)}
                for own in entries
            ],
            "text_offset": offsets,
        }

    def _total_usage(self) -> Json:
        def total(field: str, step: int = 1) -> int:
            return sum(getattr(usage, field) for usage in self._usage[::step])

        prompt, output = total("prompt_tokens", self._body.n), total("output_tokens")
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": total("cached_tokens", self._body.n)},
            "completion_tokens_details": {
                "reasoning_tokens": total("reasoning_tokens"),
                "accepted_prediction_tokens": total("accepted_tokens"),
                "rejected_prediction_tokens": total("drafted_tokens") - total("accepted_tokens"),
            },
        }
