"""Turns a request's prompt into ids, with the target's tokenizer and chat template."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer

from draftwire.errors import InvalidFieldError, Reason
from draftwire.v1.generation_pb2 import Chat, GenerateRequest
from draftwire_draft.text.chat.controls import ControlTokens
from draftwire_draft.text.chat.reasoning import KNOWN_MARKERS
from draftwire_draft.text.chat.template import ChatSettings, ChatTemplate, load_template
from draftwire_draft.text.chat.tools import CALL_CLOSE, CALL_OPEN, MAX_TOOLS, Tools
from draftwire_draft.text.json_input import Shape
from draftwire_draft.text.tokenizing import Overflow, disable_word_cache, prompt_ids
from draftwire_serving.options import check_count, check_prompt_size

MAX_MESSAGES = 4096
# Each call's result is a message, so a chat has no use for more.
MAX_CALLS = MAX_MESSAGES
# This bounds the JSON of a chat's tools, calls and variables, which a template prints value by value.
MAX_CHAT_VALUES = 100_000
# As `truncate_prompt_tokens`, this keeps as many tokens as fit.
_WHAT_FITS = -1
# These markers delimit no turn, and templates look for them in a message's text.
_WITHIN_A_TURN = {
    *(marker for pair in KNOWN_MARKERS for marker in pair),
    CALL_OPEN,
    CALL_CLOSE,
    "<tool_response>",
    "</tool_response>",
}
# The roles of the chats that are rendered to find the tokens that delimit turns.
_SAMPLE_CHATS = (
    "user",
    "user assistant user",
    "system user",
    "developer user",
    "user assistant tool",
)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of a JSON value, with `change` applied to every string and key."""
    if isinstance(value, dict):
        return {change(key): _map_strings(member, change) for key, member in value.items()}
    if isinstance(value, list):
        return [_map_strings(member, change) for member in value]
    return change(value) if isinstance(value, str) else value


def _check_limits(chat: Chat, context_length: int) -> None:
    """Raises `InvalidFieldError` if a chat is too large to render."""
    check_count("chat.messages", len(chat.messages), MAX_MESSAGES)
    check_count("chat.tools", len(chat.tools), MAX_TOOLS)
    check_prompt_size("chat.messages", chat.ByteSize(), context_length)
    call_count = sum(len(message.tool_calls) for message in chat.messages)
    if call_count > MAX_CALLS:
        problem = f"they have {call_count} tool calls; the limit is {MAX_CALLS}"
        raise InvalidFieldError("chat.messages", problem)
    calls = [call for message in chat.messages for call in message.tool_calls]
    # Some templates repeat a call's name beside each of its results.
    longest_name = max((len(call.name) for call in calls), default=0)
    result_count = sum(message.role == "tool" for message in chat.messages)
    check_prompt_size("chat.messages", longest_name * result_count, context_length)
    arguments = [call.arguments for call in calls]
    values = 0
    for field, texts in (
        ("chat.tools", chat.tools),
        ("chat.template_kwargs", [chat.template_kwargs]),
        ("chat.messages", arguments),
    ):
        values += sum(Shape.of(text.encode()).values for text in texts if text)
        if values > MAX_CHAT_VALUES:
            problem = f"the chat's JSON has too many values; the limit is {MAX_CHAT_VALUES}"
            raise InvalidFieldError(field, problem)


def _drops_first_space(tokenizer: Tokenizer) -> bool:
    """Returns whether the tokenizer decodes a text without its first space, as SentencePiece does."""
    first_word, both_words = (
        tokenizer.encode(text, add_special_tokens=False).ids for text in ("a", "a a")
    )
    second_word = both_words[len(first_word) :]
    return tokenizer.decode(both_words).endswith(" a") and tokenizer.decode(second_word) == "a"


def _added_around_text(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Returns the special tokens that the tokenizer puts before a text, and those after it."""
    sample = tokenizer.encode("a", add_special_tokens=True)
    is_added = sample.special_tokens_mask
    added = list(itertools.compress(sample.ids, is_added))
    num_before = len(list(itertools.takewhile(bool, is_added)))
    return added[:num_before], added[num_before:]


def _description_of(tokenizer: Any, settings: ChatSettings) -> dict[str, Any]:
    """Returns the tokenizer's special tokens and the template in use, as in `tokenizer_config.json`."""
    return {
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token")),
        **tokenizer.special_tokens_map,
        "chat_template": settings.template or tokenizer.chat_template,
        "tokenizer_class": type(tokenizer).__name__,
    }


def _truncation_of(request: GenerateRequest, longest_prompt: int) -> int | None:
    """Returns how many tokens the request's prompt is cut to, if it is to be cut."""
    if not request.HasField("truncate_prompt_tokens"):
        return None
    if request.truncate_prompt_tokens == _WHAT_FITS:
        return longest_prompt
    if request.truncate_prompt_tokens < 1:
        raise InvalidFieldError("truncate_prompt_tokens", f"must be at least 1, or {_WHAT_FITS}")
    return request.truncate_prompt_tokens


class PromptEncoder:
    """Tokenizes text and chats. A chat's messages can never write the tokens that delimit turns."""

    def __init__(
        self, tokenizer: Any, context_length: int, settings: ChatSettings | None = None
    ) -> None:
        settings = settings or ChatSettings()
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        disable_word_cache(self._backend)
        self._context_length = context_length
        self.description = _description_of(tokenizer, settings)
        self._added_around_text = _added_around_text(self._backend)
        self.drops_first_space = _drops_first_space(self._backend)
        self.template = load_template(tokenizer, settings)
        if self.template:
            self._controls = ControlTokens(self._backend, self._control_ids(self.template))

    def _control_ids(self, template: ChatTemplate) -> set[int]:
        """Returns the special tokens, and turn markers that the checkpoint did not flag as special."""
        rendered = "".join(
            template.sample([{"role": role, "content": "a"} for role in roles.split()])
            for roles in _SAMPLE_CHATS
        )

        def delimits_turns(text: str) -> bool:
            return bool(text.strip()) and text in rendered and text not in _WITHIN_A_TURN

        return {
            token_id
            for token_id, token in self._backend.get_added_tokens_decoder().items()
            if token.special or delimits_turns(token.content)
        }

    def encode(
        self,
        request: GenerateRequest,
        cache_tokens: int | None = None,
        overflow: Overflow = Overflow.REFUSE,
    ) -> tuple[str, list[int]]:
        """Returns the name of the field that holds the prompt, and the prompt's ids.

        A prompt that is truncated to what fits must fit in `cache_tokens` too.
        """
        if request.HasField("chat"):
            _check_limits(request.chat, self._context_length)
        if request.resume.prompt_token_ids:
            return "resume.prompt_token_ids", list(request.resume.prompt_token_ids)
        longest_prompt = min(self._context_length - 1, cache_tokens or self._context_length)
        length = _truncation_of(request, longest_prompt)
        field, token_ids = self._tokenize(request, Overflow.KEEP_ENDING if length else overflow)
        adds_special_tokens = request.HasField("text")
        if request.HasField("add_special_tokens") and not request.HasField("tokens"):
            adds_special_tokens = request.add_special_tokens
        before, after = self._added_around_text if adds_special_tokens else ([], [])
        if length is None:
            return field, before + token_ids + after
        num_dropped = max(len(before) + len(token_ids) + len(after) - length, 0)
        return field, (before + token_ids[num_dropped:] + after)[:length]

    def _tokenize(self, request: GenerateRequest, overflow: Overflow) -> tuple[str, list[int]]:
        match request.WhichOneof("prompt"):
            case "tokens":
                return "tokens.ids", list(request.tokens.ids)
            case "text":
                text = request.text
                return "text", prompt_ids(
                    self._backend, "text", text, self._context_length, overflow
                )
            case "chat":
                return "chat.messages", self._encode_chat(request.chat, overflow)
        raise InvalidFieldError("prompt", "set one of text, chat and tokens")

    def _encode_chat(self, chat: Chat, overflow: Overflow) -> list[int]:
        if self.template is None:
            raise InvalidFieldError(
                "chat",
                "the target has no chat template; send text or tokens",
                Reason.NO_CHAT_TEMPLATE,
            )
        if not chat.messages:
            raise InvalidFieldError("chat.messages", "there must be at least one")
        tools = Tools.of(chat).specifications
        inputs = self.template.inputs(chat, tools)
        rendered = self.template.render(inputs)
        check_prompt_size("chat.messages", len(rendered), self._context_length)
        self.template.check_complete(inputs, tools, rendered)
        texts: set[str] = set()

        def collect(text: str) -> str:
            texts.add(text)
            return text

        def tokenize(tokenizer: Tokenizer, text: str) -> list[int]:
            return prompt_ids(tokenizer, "chat.messages", text, self._context_length, overflow)

        _map_strings(inputs, collect)
        if not any(map(self._controls.are_spelled_in, texts)):
            token_ids = tokenize(self._backend, rendered)
            if self._controls.are_all_spelled(token_ids, rendered):
                return token_ids
        # The caller's text would give a control token, and must stay ordinary text.
        hidden = _map_strings(inputs, self._controls.hide)
        return self._controls.encode(self.template.render(hidden), tokenize)
