"""Turns a request's prompt into ids, with the target's tokenizer and chat template."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer

from draftwire.errors import InvalidFieldError
from draftwire.v1.generation_pb2 import Chat, GenerateRequest
from draftwire_draft.text.chat.controls import ControlTokens, ids_of
from draftwire_draft.text.chat.reasoning import THINK_CLOSE, THINK_OPEN
from draftwire_draft.text.chat.template import ChatSettings, ChatTemplate
from draftwire_draft.text.chat.tools import CALL_CLOSE, CALL_OPEN, Tools
from draftwire_serving.options import check_count

MAX_MESSAGES = 4096
_WITHIN_A_TURN = {
    THINK_OPEN,
    THINK_CLOSE,
    CALL_OPEN,
    CALL_CLOSE,
    "<tool_response>",
    "</tool_response>",
}  # templates look for these in text
_SAMPLE_CHATS = (
    "user",
    "user assistant user",
    "system user",
    "developer user",
    "user assistant tool",
)


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _with_strings(own, change) for key, own in value.items()}
    if isinstance(value, list):
        return [_with_strings(own, change) for own in value]
    return change(value) if isinstance(value, str) else value


class PromptEncoder:
    def __init__(
        self, tokenizer: Any, context_length: int, settings: ChatSettings | None = None
    ) -> None:
        settings = settings or ChatSettings()
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._max_characters = context_length * max(map(len, tokenizer.get_vocab()))
        self.template: ChatTemplate | None = None
        if settings.template or tokenizer.chat_template:
            self.template = ChatTemplate(tokenizer, settings)
            self._controls = ControlTokens(self._backend, self._control_ids(self.template))
        elif settings != ChatSettings():
            raise InvalidFieldError(
                "--chat-template", "the target has none, and other flags need one"
            )

    def _control_ids(self, template: ChatTemplate) -> set[int]:
        """The special tokens, and turn markers that the checkpoint did not flag as special."""
        chats = ([{"role": role, "content": "a"} for role in own.split()] for own in _SAMPLE_CHATS)
        sample = "".join(map(template.sample, chats))
        return {
            token_id
            for token_id, token in self._backend.get_added_tokens_decoder().items()
            if token.special
            or (
                token.content.strip()
                and token.content in sample
                and token.content not in _WITHIN_A_TURN
            )
        }

    def encode(self, request: GenerateRequest) -> tuple[str, list[int]]:
        """The name of the prompt's field, and its ids."""
        if request.resume.prompt_token_ids:
            return "resume.prompt_token_ids", list(request.resume.prompt_token_ids)
        match request.WhichOneof("prompt"):
            case "tokens":
                return "tokens.ids", list(request.tokens.ids)
            case "text":
                return "text", self.encode_text("text", request.text, add_special_tokens=True)
            case "chat":
                return "chat.messages", self._encode_chat(request.chat)
        raise InvalidFieldError("prompt", "set one of text, chat and tokens")

    def encode_text(self, field: str, text: str, add_special_tokens: bool = False) -> list[int]:
        self._check_length(field, len(text))
        return ids_of(self._backend, text, add_special_tokens)

    def _check_length(self, field: str, characters: int) -> None:
        if characters > self._max_characters:
            raise InvalidFieldError(
                field, f"{characters} characters cannot fit in the model's context"
            )

    def _encode_chat(self, chat: Chat) -> list[int]:
        if self.template is None:
            raise InvalidFieldError("chat", "the target has no chat template; send text or tokens")
        if not chat.messages:
            raise InvalidFieldError("chat.messages", "there must be at least one")
        check_count("chat.messages", len(chat.messages), MAX_MESSAGES)
        self._check_length("chat.messages", chat.ByteSize() // 4)  # a character takes at most four
        tools = Tools.of(chat).specifications
        inputs, texts = self.template.inputs(chat, tools), set[str]()

        def noted(text: str) -> str:
            texts.add(text)
            return text

        try:
            _with_strings(inputs, noted)
        except RecursionError:
            raise InvalidFieldError("chat", "its JSON is nested too deeply") from None
        rendered = self.template.render(inputs)
        self._check_length("chat.messages", len(rendered))
        if not all(tool["function"]["name"] in rendered for tool in tools):
            raise InvalidFieldError(
                "chat.tools", "the template leaves them out of this conversation"
            )
        if not any(map(self._controls.appear_in, texts)):
            return ids_of(self._backend, rendered)
        return self._controls.encode(
            self.template.render(_with_strings(inputs, self._controls.hide))
        )
