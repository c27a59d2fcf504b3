"""Turns a request's prompt into ids, with the target's tokenizer and chat template."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer

from draftwire.errors import InvalidFieldError, Reason
from draftwire.v1.generation_pb2 import Chat, GenerateRequest
from draftwire_draft.text.chat.controls import ControlTokens, ids_of
from draftwire_draft.text.chat.reasoning import THINK_CLOSE, THINK_OPEN
from draftwire_draft.text.chat.template import ChatSettings, ChatTemplate
from draftwire_draft.text.chat.tools import CALL_CLOSE, CALL_OPEN, Tools
from draftwire_serving.options import check_count

MAX_MESSAGES = 4096
# These markers delimit no turn, and templates look for them in a message's text.
_WITHIN_A_TURN = {
    THINK_OPEN,
    THINK_CLOSE,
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


class PromptEncoder:
    """Tokenizes text and chats. A chat's messages can never write the tokens that delimit turns."""

    def __init__(
        self, tokenizer: Any, context_length: int, settings: ChatSettings | None = None
    ) -> None:
        settings = settings or ChatSettings()
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        # A longer text cannot fit even in the longest tokens, so it is refused without tokenizing.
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

    def encode(self, request: GenerateRequest) -> tuple[str, list[int]]:
        """Returns the name of the field that holds the prompt, and the prompt's ids."""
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
                field,
                f"{characters} characters cannot fit in the model's context",
                Reason.CONTEXT_LENGTH_EXCEEDED,
            )

    def _encode_chat(self, chat: Chat) -> list[int]:
        if self.template is None:
            raise InvalidFieldError(
                "chat",
                "the target has no chat template; send text or tokens",
                Reason.NO_CHAT_TEMPLATE,
            )
        if not chat.messages:
            raise InvalidFieldError("chat.messages", "there must be at least one")
        check_count("chat.messages", len(chat.messages), MAX_MESSAGES)
        # A character takes at most four bytes.
        self._check_length("chat.messages", chat.ByteSize() // 4)
        tools = Tools.of(chat).specifications
        inputs = self.template.inputs(chat, tools)
        texts: set[str] = set()

        def collect(text: str) -> str:
            texts.add(text)
            return text

        try:
            _map_strings(inputs, collect)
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
        # The caller's text spells a control token, which must stay ordinary text.
        hidden = _map_strings(inputs, self._controls.hide)
        return self._controls.encode(self.template.render(hidden))
