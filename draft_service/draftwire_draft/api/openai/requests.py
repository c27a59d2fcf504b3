"""Turns an OpenAI request body into one `GenerateRequest` for each choice."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from typing import Any, cast

from draftwire import GenerateRequest, Prompt, build_request
from draftwire.errors import InvalidFieldError, InvalidOptionError
from draftwire_draft.api.openai import schema
from draftwire_draft.api.openai.bodies import validated
from draftwire_draft.api.openai.schema import (
    ChatBody,
    CompletionBody,
    ConversationBody,
    GenerationBody,
    text_of,
)
from draftwire_draft.text.prompts import MAX_MESSAGES
from draftwire_serving.options import check_count, max_prompt_bytes

# The body's fields that `build_request` takes under the same name and with the same meaning.
_PASSED_THROUGH = {
    "add_special_tokens",
    "bad_words",
    "cache_salt",
    "frequency_penalty",
    "ignore_eos",
    "include_stop_str_in_output",
    "logit_bias",
    "max_draft_tokens",
    "max_tokens",
    "min_p",
    "min_tokens",
    "presence_penalty",
    "priority",
    "prompt_logprobs",
    "repetition_penalty",
    "skip_special_tokens",
    "stop_token_ids",
    "truncate_prompt_tokens",
}
# A random seed has as many bits as a JSON number holds exactly.
_RANDOM_SEED_BITS = 53
# To vLLM and llama.cpp, this seed means none.
_NO_SEED = -1
# Each choice has its own copy of its prompt and options. This bounds them together.
MAX_CHOICES_BYTES = 8 << 20


def _structured_output_options(body: GenerationBody) -> dict[str, Any]:
    """Returns the options for the one kind of structured output that the body asks for, if any."""
    response_format = body.response_format
    named_schema = response_format.json_schema
    extension = body.structured_outputs
    if (response_format.type == "json_schema") != (named_schema is not None):
        raise InvalidFieldError("response_format", 'json_schema goes with the type "json_schema"')

    # Beside a schema, the type "json_object" only repeats that the reply is JSON.
    has_schema = extension.schema_ is not None or body.guided_json is not None
    any_object = (response_format.type == "json_object" and not has_schema) or extension.json_object
    candidates = [
        ("json_schema", named_schema.definition if named_schema else None),
        ("json_schema", extension.schema_),
        ("json_schema", body.guided_json),
        ("json_object", any_object or None),
        ("regex", extension.regex),
        ("regex", body.guided_regex),
        ("choices", extension.choice),
        ("choices", body.guided_choice),
        ("grammar", extension.grammar),
    ]
    given = [(name, value) for name, value in candidates if value is not None]
    if len(given) > 1:
        field = "structure" if response_format.type == "text" else "response_format"
        raise InvalidFieldError(field, "only one kind of structured output may be set")
    best_effort = not named_schema.strict if named_schema else None
    return {**dict(given), "best_effort": best_effort}


def _seed_for_prompt(body: GenerationBody) -> int:
    """Returns the body's seed, or a new one, so that equal unseeded prompts get different replies."""
    if body.seed is None or body.seed == _NO_SEED:
        return secrets.randbits(_RANDOM_SEED_BITS)
    return body.seed % 2**64


def _temperature_and_top_p(body: GenerationBody) -> dict[str, Any]:
    """Returns those two options. A `top_p` of 0 keeps only the likeliest token, which is greedy."""
    if body.top_p == 0:
        # A temperature that is out of range stays, and is refused.
        return {"temperature": min(body.temperature or 0, 0)}
    return {"temperature": body.temperature, "top_p": body.top_p}


def _choices(first: GenerateRequest, count: int) -> list[GenerateRequest]:
    return [first, *(build_request(first, choice=choice) for choice in range(1, count))]


def _requests(
    body: GenerationBody, prompts: Sequence[Prompt], context_length: int, **route_options: Any
) -> list[GenerateRequest]:
    """Returns `n` adjacent requests for each prompt. `route_options` override the shared fields."""
    choice_count = len(prompts) * body.n
    if choice_count > schema.MAX_CHOICES:
        raise InvalidFieldError("n", f"times the prompts, it may be at most {schema.MAX_CHOICES}")
    # Each choice tokenizes and indexes the prediction for itself, so they share its limit.
    prediction_length = max_prompt_bytes(context_length) // choice_count
    options: dict[str, Any] = {
        **body.model_dump(include=_PASSED_THROUGH),
        **_structured_output_options(body),
        **_temperature_and_top_p(body),
        "top_k": 0 if body.top_k == -1 else body.top_k,
        "stop_strings": body.stop or None,
        "prediction": body.prediction and body.prediction.opening(prediction_length),
        **route_options,
    }
    if body.stream and body.prompt_logprobs is not None:
        raise InvalidFieldError("prompt_logprobs", "cannot be streamed")
    if body.best_of not in (None, body.n):
        raise InvalidFieldError("best_of", "is supported only if it equals n")
    requests: list[GenerateRequest] = []
    size = 0
    for prompt in prompts:
        try:
            first = build_request(prompt, seed=_seed_for_prompt(body), choice=0, **options)
        except InvalidOptionError as error:
            raise InvalidFieldError(error.option, error.problem) from None
        size += body.n * first.ByteSize()
        if size > MAX_CHOICES_BYTES and choice_count > 1:
            problem = f"the prompts and options of all choices may have {MAX_CHOICES_BYTES} bytes"
            raise InvalidFieldError("n" if body.n > 1 else "prompt", problem)
        requests += _choices(first, body.n)
    return requests


def _template_variables(body: ChatBody) -> dict[str, Any] | None:
    """Returns the caller's variables, over those that the body's other fields set."""
    variables = body.chat_template_kwargs or {}
    if effort := body.reasoning_effort:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none", **variables}
    if body.documents:
        if "documents" in variables:
            raise InvalidFieldError("documents", "they are in chat_template_kwargs too")
        variables = {**variables, "documents": body.documents}
    return variables or None


def chat_requests(body: ChatBody, context_length: int) -> list[GenerateRequest]:
    """Returns the requests for a body of `/v1/chat/completions`."""
    if body.top_logprobs and not body.logprobs:
        raise InvalidFieldError("top_logprobs", "needs logprobs")
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise InvalidFieldError("max_tokens", "differs from max_completion_tokens")
    messages = [
        {
            **message.model_dump(include={"role", "name", "tool_calls", "tool_call_id"}),
            "content": text_of(message.content) or message.refusal,
            "reasoning": message.reasoning or message.reasoning_content,
        }
        for message in body.messages
    ]
    if not messages:
        raise InvalidFieldError("messages", "there must be at least one")
    # vLLM lets a tool leave out its type, and puts it first. Templates print the keys in order.
    tools = [tool if "type" in tool else {"type": "function", **tool} for tool in body.tools]
    choice = body.tool_choice
    budget = body.thinking_token_budget
    requests = _requests(
        body,
        [messages],
        context_length,
        max_tokens=next(iter(limits), None),
        top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        tools=tools,
        tool_choice=choice if isinstance(choice, str) else choice.model_dump(),
        parallel_tool_calls=body.parallel_tool_calls,
        chat_template_kwargs=_template_variables(body),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        thinking_token_budget=None if budget == schema.NO_BUDGET else budget,
    )
    # The reply has its prompt's logprobs once, so the other choices can use the cached prompt.
    for request in requests[1:]:
        request.ClearField("prompt_logprobs")
    return requests


def requests_as_chat(
    body: ConversationBody, context_length: int, variables: Mapping[str, Any], **chat_fields: Any
) -> list[GenerateRequest]:
    """Returns the requests for another API's body, given the chat's fields that it translates to.

    `variables` go to the template, unless they are None or the caller has set them.
    """
    check_count("chat.messages", len(chat_fields["messages"]), MAX_MESSAGES)
    shared = {name: getattr(body, name) for name in ConversationBody.model_fields}
    given = {name: value for name, value in variables.items() if value is not None}
    shared["chat_template_kwargs"] = given | (body.chat_template_kwargs or {})
    return chat_requests(validated(ChatBody, shared | chat_fields), context_length)


def completion_requests(body: CompletionBody, context_length: int) -> list[GenerateRequest]:
    """Returns the requests for a body of `/v1/completions`, whose prompt may be a batch."""
    is_batch = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    prompts = cast("Sequence[Prompt]", body.prompt if is_batch else [body.prompt])
    options: dict[str, Any] = {"top_logprobs": body.logprobs}
    if body.echoes_logprobs:
        options["prompt_logprobs"] = max(body.logprobs or 0, body.prompt_logprobs or 0)
    if body.only_echoes:
        # A generation has at least one token. The reply leaves it out.
        options["max_tokens"] = 1
    return _requests(body, prompts, context_length, **options)
