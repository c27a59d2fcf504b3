"""A target model as the draft service knows it: enough to turn a request into a start message."""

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
from draftwire_draft.text.prompts import PromptEncoder
from draftwire_draft.text.transcript import ReplyParsers, Transcript
from draftwire_engine.errors import StartupError
from draftwire_engine.grammar import GrammarCompiler
from draftwire_serving import options
from draftwire_serving.grammars import GrammarPool

_PROMPT_ENDING = 16  # ids, enough for a marker that is spelled out


def load_tokenizer(files: Mapping[str, bytes]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            if Path(name).name != name or name in ("", ".."):
                raise StartupError(f"the verifier sent a tokenizer file named {name!r}")
            (Path(folder) / name).write_bytes(data)
        try:
            return PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # tokenizers raises plain Exception
            raise StartupError(f"the verifier's tokenizer does not load: {error}") from error


@dataclass(frozen=True)
class ProcessedRequest:
    start: VerifyStart
    transcript: Transcript
    prediction: list[int]


@dataclass(frozen=True)
class RequestProcessor:
    info: GetModelInfoResponse
    tokenizer: Tokenizer
    prompts: PromptEncoder
    grammars: GrammarPool
    mismatch: str | None  # why the draft model cannot guess for it

    @classmethod
    def build(
        cls,
        info: GetModelInfoResponse,
        files: Mapping[str, bytes],
        draft: DraftVocabulary | None,
        chat: ChatSettings,
    ) -> RequestProcessor:
        tokenizer = load_tokenizer(files)
        try:
            prompts = PromptEncoder(tokenizer, info.context_length, chat)
            if chat.template and prompts.template:
                prompts.template.render({"conversation": [{"role": "user", "content": "a"}]})
        except InvalidFieldError as error:
            raise StartupError(str(error).replace("chat.messages", "--chat-template")) from error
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
        )

    def prepare(self, request: GenerateRequest) -> ProcessedRequest:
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
        start.grammar, reading = self._reply_form(request, start)
        options.check_start(start, self.info, prompt_field, "resume.output_token_ids")
        transcript = Transcript(
            self.tokenizer, self.info, start, request.resume.text_bytes, reading
        )
        start.stopping.ClearField("stop_strings")
        predicted = (
            self.prompts.encode_text("prediction", request.prediction) if request.prediction else []
        )
        return ProcessedRequest(
            start, transcript, [own for own in predicted if own < self.info.vocabulary_size]
        )

    def _reply_form(self, request: GenerateRequest, start: VerifyStart) -> tuple[str, ReplyParsers]:
        """The grammar that the reply must follow, and how to read it."""
        template = self.prompts.template if request.HasField("chat") else None
        tools, form = Tools.of(request.chat), template.tool_format if template else None
        thinking, calls, markers = Thinking.NO, None, list[str]()
        if template and template.reasons:
            thinking = Thinking.after(
                self.tokenizer.decode(start.prompt_token_ids[-_PROMPT_ENDING:], False)
            )
            markers += THINK_OPEN, THINK_CLOSE
        if form and tools.callable:
            sampling = start.sampling  # the calls' ids must come out the same after a resume
            id_seed = repr((sampling.seed, sampling.choice, list(start.prompt_token_ids))).encode()
            calls = CallParser(form, {own["name"] for own in tools.callable}, id_seed)
            markers += CALL_OPEN, CALL_CLOSE
        ids = {own: id_ for own in markers if (id_ := self.tokenizer.token_to_id(own)) is not None}
        special = {own: id_ for own, id_ in ids.items() if self.grammars.compiler.is_special(id_)}
        reading = ReplyParsers(
            thinking, calls, {id_: own for own, id_ in ids.items()}, self.grammars.compiler.bytes_of
        )
        return grammar_for(request.structure, tools, form, thinking, special), reading
