"""Turns a body into one `GenerateRequest` for each choice."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any, cast

from draftwire import GenerateRequest, Prompt, build_request
from draftwire.errors import InvalidFieldError, InvalidOptionError
from draftwire_draft.api.http import schema
from draftwire_draft.api.http.schema import ChatBody, CompletionBody, Shared, text_of

_SAME_NAMES = {
    *("max_tokens", "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "repetition_penalty", "min_tokens", "ignore_eos", "stop_token_ids"),
    *("cache_salt", "max_draft_tokens"),
}


def _structure(body: Shared) -> dict[str, Any]:
    form, extension = body.response_format, body.structured_outputs
    if (form.type == "json_schema") != (form.json_schema is not None):
        raise InvalidFieldError("response_format", 'json_schema goes with the type "json_schema"')
    has_schema = extension.schema_ is not None or body.guided_json is not None
    candidates = [
        ("json_schema", form.json_schema and form.json_schema.definition),
        # Beside a schema it only says that the reply is JSON.
        (
            "json_object",
            (form.type == "json_object" and not has_schema) or extension.json_object or None,
        ),
        *(("json_schema", own) for own in (extension.schema_, body.guided_json)),
        *(("regex", own) for own in (extension.regex, body.guided_regex)),
        *(("choices", own) for own in (extension.choice, body.guided_choice)),
    ]
    if len(given := [(name, value) for name, value in candidates if value is not None]) > 1:
        raise InvalidFieldError("response_format", "only one kind of structured output may be set")
    return {**dict(given), "best_effort": form.json_schema and not form.json_schema.strict}


def _requests(body: Shared, prompts: Sequence[Prompt], **own: Any) -> list[GenerateRequest]:
    if len(prompts) * body.n > schema.MAX_CHOICES:
        raise InvalidFieldError("n", f"times the prompts, it may be at most {schema.MAX_CHOICES}")
    options: dict[str, Any] = {
        **body.model_dump(include=_SAME_NAMES),
        **_structure(body),
        "top_k": 0 if body.top_k == -1 else body.top_k,
        "stop_strings": body.stop or None,
        "prediction": body.prediction and text_of(body.prediction.content),
        **own,
    }
    if body.best_of not in (None, body.n):
        raise InvalidFieldError("best_of", "is supported only if it equals n")
    # Unseeded prompts must not share their noise, or equal ones would get equal replies.
    seeds = [secrets.randbits(53) if body.seed is None else body.seed % 2**64 for _ in prompts]
    try:
        return [
            build_request(prompt, seed=seed, choice=n, **options)
            for prompt, seed in zip(prompts, seeds, strict=True)
            for n in range(body.n)
        ]
    except InvalidOptionError as error:
        raise InvalidFieldError(error.option, error.problem) from None


def chat_requests(body: ChatBody) -> list[GenerateRequest]:
    if body.top_logprobs and not body.logprobs:
        raise InvalidFieldError("top_logprobs", "needs logprobs")
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise InvalidFieldError("max_tokens", "differs from max_completion_tokens")
    messages = [
        {
            **message.model_dump(include={"role", "name", "tool_calls", "tool_call_id"}),
            "content": text_of(message.content),
            "reasoning": message.reasoning or message.reasoning_content,
        }
        for message in body.messages
    ]
    if not messages:
        raise InvalidFieldError("messages", "there must be at least one")
    choice = body.tool_choice
    return _requests(
        body,
        [messages],
        max_tokens=next(iter(limits), None),
        top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        tools=[tool if "type" in tool else {"type": "function", **tool} for tool in body.tools],
        tool_choice=choice if isinstance(choice, str) else choice.model_dump(),
        parallel_tool_calls=body.parallel_tool_calls,
        chat_template_kwargs=body.chat_template_kwargs,
    )


def completion_requests(body: CompletionBody) -> list[GenerateRequest]:
    is_batch = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    prompts = cast("Sequence[Prompt]", body.prompt if is_batch else [body.prompt])
    if body.echo and (body.logprobs is not None or not isinstance(prompts[0], str)):
        raise InvalidFieldError("echo", "is supported only for text, and without logprobs")
    return _requests(body, prompts, top_logprobs=body.logprobs)
