"""Validates and tokenizes a request for one target model, and prepares to read its reply."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from draftwire.errors import InvalidFieldError
from draftwire.v1.generation_pb2 import GenerateRequest
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, VerifyStart
from draftwire_draft.drafting.vocabulary import DraftVocabulary
from draftwire_draft.text.chat.calls import CallParser
from draftwire_draft.text.chat.reasoning import THINK_CLOSE, THINK_OPEN, Thinking
from draftwire_draft.text.chat.structure import grammar_for
from draftwire_draft.text.chat.template import ChatSettings
from draftwire_draft.text.chat.tools import CALL_CLOSE, CALL_OPEN, Tools
from draftwire_draft.text.detokenizer import TokenTexts
from draftwire_draft.text.prompts import PromptEncoder
from draftwire_draft.text.transcript import ReplyParsers, Transcript
from draftwire_engine.errors import StartupError
from draftwire_engine.grammar import GrammarCompiler
from draftwire_serving import options
from draftwire_serving.grammars import GrammarPool

# A prompt's last ids show whether it opens the reasoning. This many hold a marker that is spelled out.
_PROMPT_ENDING_TOKENS = 16


def load_tokenizer(files: Mapping[str, bytes]) -> Any:
    """Loads a transformers tokenizer from the files that a verifier sent."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            if Path(name).name != name or name in ("", ".."):
                raise StartupError(f"the verifier sent a tokenizer file named {name!r}")
            (Path(folder) / name).write_bytes(data)
        try:
            return PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:
            # The tokenizers library raises a plain Exception.
            raise StartupError(f"the verifier's tokenizer does not load: {error}") from error


@dataclass(frozen=True)
class ProcessedRequest:
    """A request that is ready to run: the verifier's first message, and the reader of its verdicts."""

    start: VerifyStart
    transcript: Transcript
    prediction: list[int]


@dataclass(frozen=True)
class RequestProcessor:
    """Holds a target model's tokenizer, template and limits, and prepares requests with them."""

    info: GetModelInfoResponse
    tokenizer: Tokenizer
    prompts: PromptEncoder
    grammars: GrammarPool
    # Why the draft model cannot guess for this target, or None if it can.
    mismatch: str | None
    token_texts: TokenTexts

    @classmethod
    def build(
        cls,
        info: GetModelInfoResponse,
        files: Mapping[str, bytes],
        draft: DraftVocabulary | None,
        chat: ChatSettings,
    ) -> RequestProcessor:
        """Builds a processor. Raises `StartupError` if the tokenizer or the chat flags do not work."""
        tokenizer = load_tokenizer(files)
        try:
            prompts = PromptEncoder(tokenizer, info.context_length, chat)
            if chat.template and prompts.template:
                prompts.template.render({"conversation": [{"role": "user", "content": "a"}]})
        except InvalidFieldError as error:
            # The sample's messages are sound, so a refusal of them is the template's fault.
            flag = "--chat-template" if error.field == "chat.messages" else error.field
            raise StartupError(f"{flag}: {error.problem}") from error
        return cls(
            info,
            tokenizer.backend_tokenizer,
            prompts,
            GrammarPool(
                GrammarCompiler(
                    tokenizer.backend_tokenizer, info.vocabulary_size, info.eos_token_ids
                )
            ),
            draft.mismatch_with(tokenizer.get_vocab()) if draft else None,
            TokenTexts(tokenizer.backend_tokenizer),
        )

    def prepare(self, request: GenerateRequest) -> ProcessedRequest:
        """Checks and tokenizes a request. Raises `InvalidFieldError` if it cannot be served."""
        sampling = options.resolve_sampling(request.sampling, self.info)
        prompt_field, prompt = self.prompts.encode(request)
        options.check_token_ids(prompt_field, prompt, self.info.vocabulary_size)
        start = VerifyStart(
            model_fingerprint=self.info.fingerprint,
            prompt_token_ids=prompt,
            output_token_ids=request.resume.output_token_ids,
            sampling=sampling,
            stopping=request.stopping,
            speculation=request.speculation,
            cache_salt=request.cache_salt,
        )
        start.grammar, parsers = self._grammar_and_parsers(request, start)
        options.check_start(start, self.info, prompt_field, "resume.output_token_ids")
        transcript = Transcript(
            self.token_texts, self.info, start, request.resume.text_bytes, parsers
        )
        # The transcript matches stop strings, since the verifier sees no text.
        start.stopping.ClearField("stop_strings")
        return ProcessedRequest(start, transcript, self._encode_prediction(request.prediction))

    def _encode_prediction(self, text: str) -> list[int]:
        token_ids = self.prompts.encode_text("prediction", text) if text else []
        return [token_id for token_id in token_ids if token_id < self.info.vocabulary_size]

    def _grammar_and_parsers(
        self, request: GenerateRequest, start: VerifyStart
    ) -> tuple[str, ReplyParsers]:
        """Returns the grammar that the reply must follow, and the parsers that read the reply."""
        template = self.prompts.template if request.HasField("chat") else None
        tools = Tools.of(request.chat)
        tool_format = template.tool_format if template else None
        markers: list[str] = []

        thinking = Thinking.NO
        if template and template.has_reasoning:
            ending = start.prompt_token_ids[-_PROMPT_ENDING_TOKENS:]
            thinking = Thinking.after(self.tokenizer.decode(ending, skip_special_tokens=False))
            markers += [THINK_OPEN, THINK_CLOSE]

        calls = None
        if tool_format and tools.callable:
            # The calls' ids depend on the request alone, so that they are the same after a resume.
            sampling = start.sampling
            id_seed = repr((sampling.seed, sampling.choice, list(start.prompt_token_ids))).encode()
            names = {function["name"] for function in tools.callable}
            calls = CallParser(tool_format, names, id_seed)
            markers += [CALL_OPEN, CALL_CLOSE]

        compiler = self.grammars.compiler
        marker_texts = {}
        special_marker_ids = {}
        for marker in markers:
            token_id = self.tokenizer.token_to_id(marker)
            if token_id is not None:
                marker_texts[token_id] = marker
                if compiler.is_special(token_id):
                    special_marker_ids[marker] = token_id
        grammar = grammar_for(request.structure, tools, tool_format, thinking, special_marker_ids)
        return grammar, ReplyParsers(thinking, calls, marker_texts, compiler.bytes_of)
