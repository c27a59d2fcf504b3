"""Turns a generation's responses into the Responses API's events, or into one whole response."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Sequence
from typing import Any

from draftwire import FINISH_REASON_STOP, GenerateRequest
from draftwire.errors import RequestError
from draftwire.v1.generation_pb2 import GenerationFinish, GenerationStart
from draftwire_draft.api import carried_reasoning
from draftwire_draft.api.openai.errors import error_body
from draftwire_draft.api.openai.logprobs import chat_logprobs
from draftwire_draft.api.openai.replies import Json
from draftwire_draft.api.parts import Events, Kind, Part, PartsBuilder
from draftwire_draft.api.responses import schema
from draftwire_draft.api.responses.schema import ResponsesBody
from draftwire_draft.api.responses.tools import as_custom_input, offered_tools
from draftwire_draft.text.records import Response

_ID_PREFIXES = {Kind.REASONING: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}


def _echoed(body: ResponsesBody) -> Json:
    """Returns the options that a response repeats. Its tools are those that the model was shown."""
    shown = {id(offered.tool) for offered in offered_tools(body)}
    tools = []
    for tool in body.tools:
        if isinstance(tool, schema.Namespace):
            members = [member.model_dump() for member in tool.tools if id(member) in shown]
            tools.append(tool.model_dump(exclude={"tools"}) | {"tools": members})
        elif id(tool) in shown:
            tools.append(tool.model_dump())
    choice = body.tool_choice
    return {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "previous_response_id": None,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "store": False,
        "text": {"format": body.text.format.model_dump(by_alias=True)},
        "tool_choice": choice.type if isinstance(choice, schema.ToolMode) else choice.model_dump(),
        "tools": tools,
        "truncation": body.truncation,
    }


def _usage(finish: GenerationFinish) -> Json:
    return {
        "input_tokens": finish.prompt_tokens,
        "input_tokens_details": {"cached_tokens": finish.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": finish.output_tokens,
        "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
        "total_tokens": finish.prompt_tokens + finish.output_tokens,
    }


class ResponseBuilder(PartsBuilder):
    """Builds one response. An item has the same id in every event, and is whole when it is done."""

    def __init__(
        self, body: ResponsesBody, requests: Sequence[GenerateRequest], model: str, request_id: str
    ) -> None:
        super().__init__(body.stream)
        # Codex learns that it must compact its conversation only from a `response.failed` event.
        self.streams_overflow = body.stream
        self._packs_reasoning = schema.INCLUDE_PACKED_REASONING in body.include
        self._tools = {offered.name: offered for offered in offered_tools(body)}
        # A client may repeat its request id, but items must differ within a conversation.
        self._item_id_stem = uuid.uuid4().hex
        self._sequence_numbers = itertools.count()
        self._has_started = False
        self._items: list[Json] = []
        # The logprobs that no event has carried yet, and those of the open text.
        self._new_logprobs: list[Json] = []
        self._text_logprobs: list[Json] = []
        self._response: Json = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **_echoed(body),
        }

    def error_events(self, error: RequestError) -> list[Json]:
        """Returns an event for OpenAI's clients to raise, and then the one that Codex reads."""
        events = [] if self._has_started else [self._lifecycle_event("created")]
        details = error_body(error)["error"]
        flat = {name: details[name] for name in ("code", "message", "param")}
        self._response["status"] = "failed"
        self._response["error"] = flat | {"code": flat["code"] or "server_error"}
        events.append(self._event("error", **flat, error=details))
        return [*events, self._lifecycle_event("failed")]

    def _read(self, response: Response) -> Events:
        if response.logprobs:
            self._new_logprobs += chat_logprobs(response.logprobs)["content"]
        return super()._read(response)

    def _whole(self) -> Json:
        return self._response | {"output": list(self._items)}

    def _started(self, start: GenerationStart) -> Events:
        self._has_started = True
        self._response |= {"temperature": start.sampling.temperature, "top_p": start.sampling.top_p}
        yield self._lifecycle_event("created")
        yield self._lifecycle_event("in_progress")

    def _opened(self, part: Part) -> Events:
        item = self._item(part, "in_progress", content=[])
        yield self._event("response.output_item.added", output_index=part.index, item=item)
        if part.kind != Kind.CALL:
            yield self._part_event(part, "content_part.added", part=self._content(part))

    def _extended(self, part: Part, piece: str) -> Events:
        if part.kind == Kind.REASONING:
            yield self._part_event(part, "reasoning_text.delta", delta=piece)
        elif part.kind == Kind.TEXT:
            logprobs = self._take_logprobs()
            yield self._part_event(part, "output_text.delta", delta=piece, logprobs=logprobs)
        elif not self._is_custom(part):
            yield self._part_event(part, "function_call_arguments.delta", delta=piece)

    def _closed(self, part: Part) -> Events:
        content = []
        if part.kind == Kind.CALL:
            yield from self._call_closed(part)
        else:
            yield self._text_done_event(part)
            content.append(self._content(part))
            self._text_logprobs = []
            yield self._part_event(part, "content_part.done", part=content[0])
        item = self._item(part, "incomplete" if part.is_cut_short else "completed", content)
        if part.kind == Kind.REASONING and self._packs_reasoning:
            item["encrypted_content"] = carried_reasoning.pack(part.text)
        self._items.append(item)
        yield self._event("response.output_item.done", output_index=part.index, item=item)

    def _finished(self, finish: GenerationFinish) -> Events:
        status = "completed"
        if finish.reason != FINISH_REASON_STOP:
            status = "incomplete"
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._response |= {"status": status, "usage": _usage(finish)}
        yield self._lifecycle_event(status)

    def _text_done_event(self, part: Part) -> Json:
        if part.kind == Kind.REASONING:
            return self._part_event(part, "reasoning_text.done", text=part.text)
        self._take_logprobs()
        logprobs = self._text_logprobs
        return self._part_event(part, "output_text.done", text=part.text, logprobs=logprobs)

    def _call_closed(self, part: Part) -> Events:
        if self._is_custom(part):
            # The text is inside JSON, so it is known only now.
            text = as_custom_input(part.text)
            yield self._part_event(part, "custom_tool_call_input.delta", delta=text)
            yield self._part_event(part, "custom_tool_call_input.done", input=text)
        else:
            yield self._part_event(part, "function_call_arguments.done", arguments=part.text)

    def _take_logprobs(self) -> list[Json]:
        """Moves the new logprobs to the open text, and returns them."""
        taken = self._new_logprobs
        self._new_logprobs = []
        self._text_logprobs += taken
        return taken

    def _is_custom(self, part: Part) -> bool:
        offered = self._tools.get(part.name)
        return offered is not None and isinstance(offered.tool, schema.CustomTool)

    def _item_id(self, part: Part) -> str:
        prefix = "ctc" if self._is_custom(part) else _ID_PREFIXES[part.kind]
        return f"{prefix}_{self._item_id_stem}{part.index}"

    def _content(self, part: Part) -> Json:
        if part.kind == Kind.REASONING:
            return {"type": "reasoning_text", "text": part.text}
        logprobs = list(self._text_logprobs)
        return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": logprobs}

    def _item(self, part: Part, status: str, content: list[Json]) -> Json:
        item: Json = {"id": self._item_id(part), "status": status}
        if part.kind == Kind.REASONING:
            return item | {"type": "reasoning", "summary": [], "content": content}
        if part.kind == Kind.TEXT:
            return item | {"type": "message", "role": "assistant", "content": content}
        offered = self._tools.get(part.name)
        item |= {"call_id": part.call_id, "name": offered.tool.name if offered else part.name}
        if offered and offered.namespace:
            item["namespace"] = offered.namespace
        if self._is_custom(part):
            return item | {"type": "custom_tool_call", "input": as_custom_input(part.text)}
        return item | {"type": "function_call", "arguments": part.text}

    def _event(self, event_type: str, /, **fields: Any) -> Json:
        return {"type": event_type, "sequence_number": next(self._sequence_numbers), **fields}

    def _lifecycle_event(self, name: str) -> Json:
        return self._event(f"response.{name}", response=self._whole())

    def _part_event(self, part: Part, name: str, /, **fields: Any) -> Json:
        if part.kind != Kind.CALL:
            fields["content_index"] = 0
        item_id = self._item_id(part)
        return self._event(f"response.{name}", item_id=item_id, output_index=part.index, **fields)
