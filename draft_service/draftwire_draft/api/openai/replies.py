"""Turns a generation's responses into OpenAI's JSON, as chunks or as one whole reply."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from draftwire import FINISH_REASON_STOP, GenerateRequest
from draftwire.messages import join_calls
from draftwire.v1.generation_pb2 import GenerationFinish, ToolCall
from draftwire_draft.api.openai.schema import ChatBody, CompletionBody
from draftwire_draft.text.records import Logprob, Response

Json = dict[str, Any]
# JSON has no infinity, so an impossible token gets this, as it does at OpenAI.
_LOWEST_LOGPROB = -9999.0
_FINGERPRINT_LENGTH = 16


def _token_text(entry: Logprob) -> str:
    """Returns a token's text. Part of a character is spelled as at OpenAI, so that no two collide."""
    try:
        return entry.text.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.text)


def _characters_begun(token: bytes) -> int:
    """Counts the bytes that do not continue a UTF-8 character."""
    return sum(byte & 0xC0 != 0x80 for byte in token)


def _logprob(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _chat_logprob(entry: Logprob) -> Json:
    return {"token": _token_text(entry), "logprob": _logprob(entry), "bytes": list(entry.text)}


def _tool_call(call: ToolCall, with_index: bool) -> Json:
    """Returns a call, or a streamed piece of one. Only the first piece has the name and id."""
    position: Json = {"index": call.index} if with_index else {}
    if not call.name:
        return position | {"function": {"arguments": call.arguments}}
    return position | {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _finish_reason(response: Response) -> str | None:
    if response.finish is None:
        return None
    if response.finish.reason != FINISH_REASON_STOP:
        return "length"
    return "tool_calls" if response.finish.tool_calls else "stop"


def _joined(responses: Sequence[Response]) -> Response:
    """Returns all the responses of one choice as one."""
    return Response(
        start=responses[0].start,
        text="".join(response.text for response in responses),
        reasoning="".join(response.reasoning for response in responses),
        logprobs=[entry for response in responses for entry in response.logprobs],
        tool_calls=[call for response in responses for call in response.tool_calls],
        finish=responses[-1].finish,
    )


class ReplyBuilder:
    """Builds the JSON for all the choices of one HTTP request.

    A reply that is not streamed is merged into one large response, and then written like a chunk.
    """

    def __init__(
        self,
        body: ChatBody | CompletionBody,
        requests: Sequence[GenerateRequest],
        model: str,
        request_id: str,
    ) -> None:
        self._body = body
        self._requests = requests
        self._is_chat = isinstance(body, ChatBody)
        if self._is_chat:
            id_prefix = "chatcmpl"
            kind = "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            id_prefix = "cmpl"
            kind = "text_completion"
        self._envelope = {
            "id": f"{id_prefix}-{request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        # Each of these has an entry for each choice.
        self._usage = [GenerationFinish() for _ in requests]
        self._responses: list[list[Response]] = [[] for _ in requests]
        self._text_offsets: Counter[int] = Counter()

    def add(self, index: int, response: Response) -> Json | None:
        """Takes a response of choice `index`. Returns its chunk, if there is one to stream."""
        body = self._body
        usage = self._usage[index]
        if response.start:
            usage.prompt_tokens = len(response.start.prompt_token_ids)
            fingerprint = response.start.model_fingerprint
            self._envelope["system_fingerprint"] = fingerprint[:_FINGERPRINT_LENGTH]
            if isinstance(body, CompletionBody) and body.echo:
                response.text = self._requests[index].text
        usage.output_tokens += len(response.token_ids)
        if response.finish:
            usage.MergeFrom(response.finish)
        if body.stream:
            return self._chunk(index, response)
        self._responses[index].append(response)
        return None

    def finish(self) -> Json:
        """Returns the whole reply, or a stream's last chunk, which has only the usage."""
        merged = [] if self._body.stream else map(_joined, self._responses)
        choices = [self._choice(index, response) for index, response in enumerate(merged)]
        totals = {"usage": self._total_usage(), "speculation": self._speculation()}
        return self._envelope | {"choices": choices} | totals

    def _chunk(self, index: int, response: Response) -> Json | None:
        opens_chat = self._is_chat and response.start
        content = response.text or response.reasoning or response.tool_calls or response.logprobs
        if not (opens_chat or content or response.finish):
            return None
        chunk: Json = {**self._envelope, "choices": [self._choice(index, response)]}
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._total_usage()
        elif self._body.stream_options.include_usage:
            chunk["usage"] = None
        return chunk

    def _choice(self, index: int, response: Response) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": _finish_reason(response)}
        if self._requests[index].sampling.HasField("top_logprobs"):
            choice["logprobs"] = self._logprobs(index, response.logprobs)
        if not self._is_chat:
            return choice | {"text": response.text}
        key = "delta" if self._body.stream else "message"
        return choice | {key: self._message(response)}

    def _message(self, response: Response) -> Json:
        message: Json = {"role": "assistant", "content": ""} if response.start else {}
        if response.text:
            message["content"] = response.text
        if response.reasoning:
            # vLLM has used both names.
            message |= {"reasoning": response.reasoning, "reasoning_content": response.reasoning}
        if response.tool_calls:
            calls = join_calls(response.tool_calls)
            message["tool_calls"] = [_tool_call(call, self._body.stream) for call in calls]
            message["content"] = response.text or None
        return message

    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json:
        """Returns logprobs in the chat API's shape, or in the completions API's."""
        if self._is_chat:
            content = [
                _chat_logprob(entry) | {"top_logprobs": list(map(_chat_logprob, entry.top))}
                for entry in entries
            ]
            return {"content": content}
        offsets = []
        top_logprobs = []
        for entry in entries:
            offsets.append(self._text_offsets[index])
            self._text_offsets[index] += _characters_begun(entry.text)
            # If two tokens have the same text, the likelier one is kept.
            likeliest: Json = {}
            for top in entry.top:
                likeliest.setdefault(_token_text(top), _logprob(top))
            top_logprobs.append(likeliest | {_token_text(entry): _logprob(entry)})
        return {
            "tokens": list(map(_token_text, entries)),
            "token_logprobs": list(map(_logprob, entries)),
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }

    def _speculation(self) -> Json:
        """Counts the guesses. They are not in `usage`, whose every number some tools take for a cost."""
        return {
            "drafted_tokens": sum(usage.drafted_tokens for usage in self._usage),
            "accepted_tokens": sum(usage.accepted_tokens for usage in self._usage),
        }

    def _total_usage(self) -> Json:
        choices = self._usage
        # The `n` choices of a prompt are adjacent, and the prompt counts once.
        prompts = choices[:: self._body.n]
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        cached_tokens = sum(usage.cached_tokens for usage in prompts)
        output_tokens = sum(usage.output_tokens for usage in choices)
        predicted = choices if self._body.prediction else []
        drafted_tokens = sum(usage.drafted_tokens for usage in predicted)
        accepted_tokens = sum(usage.accepted_tokens for usage in predicted)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": sum(usage.reasoning_tokens for usage in choices),
                "accepted_prediction_tokens": accepted_tokens,
                "rejected_prediction_tokens": drafted_tokens - accepted_tokens,
            },
        }
