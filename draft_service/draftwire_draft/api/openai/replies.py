"""Turns a generation's responses into OpenAI's JSON, as chunks or as one whole reply."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from draftwire import FINISH_REASON_LENGTH, FINISH_REASON_STOP, GenerateRequest
from draftwire.errors import InvalidFieldError, RequestError
from draftwire.messages import join_calls
from draftwire.v1.generation_pb2 import GenerationFinish, GenerationStart, ToolCall
from draftwire_draft.api.openai.errors import error_body
from draftwire_draft.api.openai.logprobs import CompletionLogprobs, chat_logprobs, ranked_logprobs
from draftwire_draft.api.openai.schema import ChatBody, CompletionBody
from draftwire_draft.text.records import Response

Json = dict[str, Any]
# A reply that is not streamed is held whole, at up to 900 bytes for each logprob of its prompts.
MAX_PROMPT_LOGPROBS = 180_000
# Each choice of a text completion can repeat its prompt. These bound all the copies together.
MAX_REPEATED_TOKENS = 1 << 20
MAX_ECHOED_CHARACTERS = 8 << 20
_FINGERPRINT_LENGTH = 16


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


def _stop_reason(response: Response) -> str | int | None:
    """Returns the stop string or stop id that ended a choice, as vLLM does."""
    if response.finish is None:
        return None
    if response.finish.HasField("stop_token_id"):
        return response.finish.stop_token_id
    return response.finish.stop_string or None


def joined(responses: Sequence[Response]) -> Response:
    """Returns all the responses of one choice as one."""
    return Response(
        start=responses[0].start,
        text="".join(response.text for response in responses),
        reasoning="".join(response.reasoning for response in responses),
        token_ids=[token_id for response in responses for token_id in response.token_ids],
        logprobs=[entry for response in responses for entry in response.logprobs],
        prompt_logprobs=[entry for response in responses for entry in response.prompt_logprobs],
        tool_calls=[call for response in responses for call in response.tool_calls],
        finish=responses[-1].finish,
    )


def _without_output(response: Response) -> Response:
    """Returns a response as it would be if no token had been generated."""
    if finish := response.finish:
        finish = GenerationFinish(reason=FINISH_REASON_LENGTH, cached_tokens=finish.cached_tokens)
    return Response(response.start, prompt_logprobs=response.prompt_logprobs, finish=finish)


class ReplyBuilder:
    """Builds the JSON for all the choices of one HTTP request.

    A reply that is not streamed is merged into one large response, and then written like a chunk.
    """

    streams_overflow = False

    def __init__(
        self,
        body: ChatBody | CompletionBody,
        requests: Sequence[GenerateRequest],
        model: str,
        request_id: str,
        prompt_text: Callable[[GenerationStart], str] = lambda start: "",
    ) -> None:
        """`prompt_text` decodes a prompt that was given as ids or truncated, for `echo`."""
        self._prompt_text = prompt_text
        self.is_large = False
        self._num_prompt_logprobs = 0
        self._num_repeated_tokens = 0
        self._num_echoed_characters = 0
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
        self._logprobs = [CompletionLogprobs(request.sampling.top_logprobs) for request in requests]

    def add(self, index: int, response: Response) -> list[Json]:
        """Takes a response of choice `index`. Returns its chunk, if there is one to stream."""
        body = self._body
        usage = self._usage[index]
        if response.start and index % body.n == 0:
            # A prompt's first choice starts alone, so a refusal here spares the work of the others.
            num_tokens = len(response.start.prompt_token_ids) * (1 if self._is_chat else body.n)
            self._count_repeated_tokens(num_tokens)
            self._count_prompt_logprobs(self._requests[index], num_tokens)
        if response.start:
            usage.prompt_tokens = len(response.start.prompt_token_ids)
            fingerprint = response.start.model_fingerprint
            self._envelope["system_fingerprint"] = fingerprint[:_FINGERPRINT_LENGTH]
        if isinstance(body, CompletionBody) and body.echo:
            response = self._with_echo(body, index, response)
        usage.output_tokens += len(response.token_ids)
        if response.finish:
            usage.MergeFrom(response.finish)
        if body.stream:
            return self._chunks(index, response)
        self._responses[index].append(response)
        return []

    def last_events(self) -> list[Json | str]:
        return [self.finish(), "[DONE]"] if self._body.stream_options.include_usage else ["[DONE]"]

    def error_events(self, error: RequestError) -> list[Json]:
        return [error_body(error)]

    def finish(self) -> Json:
        """Returns the whole reply, or a stream's last chunk, which has only the usage."""
        merged = [] if self._body.stream else list(map(joined, self._responses))
        choices = [self._choice(index, response) for index, response in enumerate(merged)]
        totals = {"usage": self._total_usage(), "speculation": self._speculation()}
        reply: Json = self._envelope | {"choices": choices} | totals
        if self._is_chat and merged:
            reply |= self._prompt_ids(merged[0])
        if (num_top := self._body.prompt_logprobs) is not None:
            # A chat's choices share their prompt, so vLLM puts its logprobs beside them.
            for holder, response in zip(
                [reply] if self._is_chat else choices, merged, strict=False
            ):
                holder["prompt_logprobs"] = ranked_logprobs(response.prompt_logprobs, num_top)
        return reply

    def _with_echo(self, body: CompletionBody, index: int, response: Response) -> Response:
        """Puts the prompt's text and logprobs before the choice's own."""
        if body.only_echoes:
            response = _without_output(response)
        if response.start:
            sent_text = "" if body.truncate_prompt_tokens else self._requests[index].text
            response.text = sent_text or self._prompt_text(response.start)
            self._logprobs[index].echoed_text = response.text
            self._num_echoed_characters += len(response.text)
            if self._num_echoed_characters > MAX_ECHOED_CHARACTERS:
                problem = f"one reply repeats at most {MAX_ECHOED_CHARACTERS} characters of prompts"
                raise InvalidFieldError("echo", problem)
        if body.echoes_logprobs:
            response.logprobs[:0] = response.prompt_logprobs
        return response

    def _count_repeated_tokens(self, num_tokens: int) -> None:
        """Raises if the choices would repeat too much of their prompts, as text or as ids."""
        body = self._body
        if self._is_chat or not (body.echo or body.return_token_ids):
            return
        self._num_repeated_tokens += num_tokens
        if self._num_repeated_tokens > MAX_REPEATED_TOKENS:
            problem = f"one reply repeats at most {MAX_REPEATED_TOKENS} tokens of its prompts"
            raise InvalidFieldError("echo" if body.echo else "return_token_ids", problem)

    def _count_prompt_logprobs(self, request: GenerateRequest, num_tokens: int) -> None:
        """Raises if the reply could not be held in memory."""
        body = self._body
        if body.stream or not request.HasField("prompt_logprobs"):
            return
        self.is_large = True
        # A token with no alternative takes nearly as much memory as a token with one.
        per_token = 1 + max(request.prompt_logprobs, 1)
        echoes_logprobs = isinstance(body, CompletionBody) and body.echoes_logprobs
        num_copies = echoes_logprobs + (body.prompt_logprobs is not None)
        self._num_prompt_logprobs += num_tokens * per_token * num_copies
        if self._num_prompt_logprobs > MAX_PROMPT_LOGPROBS:
            raise InvalidFieldError(
                "echo" if body.prompt_logprobs is None else "prompt_logprobs",
                f"one reply holds at most {MAX_PROMPT_LOGPROBS} logprobs of its prompts; ask for "
                "fewer alternatives or prompts, or stream a text completion with echo",
            )

    def _chunks(self, index: int, response: Response) -> list[Json]:
        opens_chat = self._is_chat and response.start
        content = response.text or response.reasoning or response.tool_calls or response.logprobs
        has_ids = self._body.return_token_ids and (response.start or response.token_ids)
        if not (opens_chat or content or has_ids or response.finish):
            return []
        chunk: Json = {**self._envelope, "choices": [self._choice(index, response)]}
        if opens_chat:
            chunk |= self._prompt_ids(response)
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._total_usage()
        elif self._body.stream_options.include_usage:
            chunk["usage"] = None
        return [chunk]

    def _prompt_ids(self, response: Response) -> Json:
        """Returns the prompt's ids, if they are wanted. They go in a chat's reply, and a text's choice."""
        if self._body.return_token_ids and response.start:
            return {"prompt_token_ids": list(response.start.prompt_token_ids)}
        return {}

    def _choice(self, index: int, response: Response) -> Json:
        choice: Json = {
            "index": index,
            "logprobs": None,
            "finish_reason": _finish_reason(response),
            "stop_reason": _stop_reason(response),
        }
        if self._body.return_token_ids:
            choice["token_ids"] = response.token_ids
        if self._requests[index].sampling.HasField("top_logprobs"):
            write = chat_logprobs if self._is_chat else self._logprobs[index].write
            choice["logprobs"] = write(response.logprobs)
        if not self._is_chat:
            return choice | {"text": response.text} | self._prompt_ids(response)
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
