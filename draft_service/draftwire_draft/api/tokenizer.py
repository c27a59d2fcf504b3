"""The bodies and answers of the routes that use only the target's tokenizer. It does no I/O."""

from __future__ import annotations

from pydantic import StrictInt

from draftwire import GenerateRequest
from draftwire.errors import InvalidFieldError
from draftwire_draft.api.anthropic.requests import messages_requests
from draftwire_draft.api.anthropic.schema import CountTokensBody
from draftwire_draft.api.json_models import Items, JsonObject
from draftwire_draft.api.openai.bodies import validated
from draftwire_draft.api.openai.requests import chat_requests
from draftwire_draft.api.openai.schema import ChatBody, Message, ModelBody, ReasoningEffort
from draftwire_draft.text.processor import RequestProcessor
from draftwire_draft.text.tokenizing import Overflow
from draftwire_serving import options


class TokenizeBody(ModelBody):
    """The body of `/tokenize`, which has either a prompt or a chat."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    messages: Items[Message] | None = None
    tools: Items[JsonObject] | None = None
    documents: Items[JsonObject] | None = None
    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class DetokenizeBody(ModelBody):
    tokens: Items[StrictInt]


_FIELDS_OF_A_TEXT = {"model", "prompt", "add_special_tokens", "return_token_strs"}


def _prompt_ids(target: RequestProcessor, request: GenerateRequest) -> list[int]:
    """Returns the ids that a generation would have. Callers count them to learn whether they fit."""
    return target.prompts.encode(request, target.info.cache_tokens, Overflow.KEEP_ALL)[1]


def _request_for(body: TokenizeBody, context_length: int) -> GenerateRequest:
    if (body.prompt is None) == (body.messages is None):
        raise InvalidFieldError("body", "it must have either prompt or messages")
    if body.prompt is None:
        fields = body.model_dump(exclude_unset=True, exclude={"return_token_strs"})
        return chat_requests(validated(ChatBody, fields), context_length)[0]
    if chat_fields := body.model_fields_set - _FIELDS_OF_A_TEXT:
        raise InvalidFieldError(min(chat_fields), "goes with messages, and not with prompt")
    return GenerateRequest(text=body.prompt, add_special_tokens=body.add_special_tokens)


def tokenize(body: TokenizeBody, target: RequestProcessor) -> JsonObject:
    max_model_len = options.max_model_len(target.info)
    token_ids = _prompt_ids(target, _request_for(body, max_model_len))
    spellings = (
        list(map(target.tokenizer.id_to_token, token_ids)) if body.return_token_strs else None
    )
    return {
        "count": len(token_ids),
        "max_model_len": max_model_len,
        "tokens": token_ids,
        "token_strs": spellings,
    }


def detokenize(body: DetokenizeBody, target: RequestProcessor) -> JsonObject:
    options.check_token_ids("tokens", body.tokens, target.info.vocabulary_size)
    target.check_text_size("tokens", body.tokens)
    # Unlike `decode`, the batch call releases the GIL.
    (text,) = target.tokenizer.decode_batch([body.tokens], skip_special_tokens=False)
    return {"prompt": text}


def count_tokens(body: CountTokensBody, target: RequestProcessor) -> JsonObject:
    (request,) = messages_requests(body, options.max_model_len(target.info))
    return {"input_tokens": len(_prompt_ids(target, request))}
