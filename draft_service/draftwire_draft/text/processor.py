"""Validates and tokenizes a request for one target model, and prepares to read its reply."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from draftwire.errors import InvalidFieldError
from draftwire.v1.generation_pb2 import Chat, GenerateRequest
from draftwire.v1.options_pb2 import StoppingOptions
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, VerifyStart
from draftwire_draft.drafting.vocabulary import DraftVocabulary
from draftwire_draft.text.chat.formats import harmony
from draftwire_draft.text.chat.formats.parser import AnyCallParser, call_markers, call_parser
from draftwire_draft.text.chat.reasoning import HARMONY, THINK, Markers, Thinking
from draftwire_draft.text.chat.recent_grammars import RecentGrammars
from draftwire_draft.text.chat.structure import ReplyFormat
from draftwire_draft.text.chat.template import ChatSettings
from draftwire_draft.text.chat.tools import PYTHON_BRACKETS, PYTHON_TAG, ToolFormat, Tools
from draftwire_draft.text.detokenizer import TokenTexts
from draftwire_draft.text.prompts import PromptEncoder
from draftwire_draft.text.token_rules import bad_word_sequences, thinking_budget
from draftwire_draft.text.tokenizing import prediction_ids
from draftwire_draft.text.transcript import ReplyParsers, Transcript
from draftwire_engine.errors import StartupError
from draftwire_engine.grammar import GrammarCompiler, GrammarError
from draftwire_serving import options
from draftwire_serving.grammars import GrammarPool

# A prompt's last ids show whether it opens the reasoning. This many hold a marker that is spelled out.
_PROMPT_ENDING_TOKENS = 32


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


def _call_parser(
    tool_format: ToolFormat | None, tools: Tools, start: VerifyStart, is_restricted: bool
) -> AnyCallParser | None:
    if not (tool_format and tools.callable):
        return None
    # The calls' ids depend on the request alone, so that they are the same after a resume.
    sampling = start.sampling
    id_seed = repr((sampling.seed, sampling.choice, list(start.prompt_token_ids))).encode()
    parameters = {function["name"]: function.get("parameters") or {} for function in tools.callable}
    return call_parser(tool_format, parameters, id_seed, is_restricted)


def _markers(reasoning: Markers | None, tool_format: ToolFormat | None, tools: Tools) -> list[str]:
    """Returns the texts that a reply's parsers must see, even if they are special tokens."""
    if reasoning == HARMONY:
        return list(harmony.MARKERS)
    of_calls = call_markers(tool_format) if tool_format and tools.callable else ()
    return [*(reasoning.tokens if reasoning else ()), *of_calls]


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
    # The spellings of the tokens that have no text in a reply, by id.
    special_tokens: Mapping[int, str]
    recent_grammars: RecentGrammars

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
        prompts = PromptEncoder(tokenizer, info.context_length, chat)
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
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
            {token_id: token.content for token_id, token in added.items() if token.special},
            RecentGrammars(),
        )

    def prepare(self, request: GenerateRequest) -> ProcessedRequest:
        """Checks and tokenizes a request. Raises `InvalidFieldError` if it cannot be served."""
        sampling = options.resolve_sampling(request.sampling, self.info)
        options.check_stopping(request.stopping, self.info.vocabulary_size)
        options.check_size("structure", request.structure.ByteSize())
        options.check_salt(request.cache_salt)
        prompt_field, prompt = self.prompts.encode(request, self.info.cache_tokens)
        options.check_token_ids(prompt_field, prompt, self.info.vocabulary_size)
        start = VerifyStart(
            model_fingerprint=self.info.fingerprint,
            prompt_token_ids=prompt,
            output_token_ids=request.resume.output_token_ids,
            sampling=sampling,
            stopping=request.stopping,
            speculation=request.speculation,
            cache_salt=request.cache_salt,
            bad_words=bad_word_sequences(self.tokenizer, request.bad_words),
            priority=request.priority,
        )
        self._fit_reply_in_cache(start.stopping, len(prompt))
        options.check_start(start, self.info, prompt_field, "resume.output_token_ids")
        self.check_text_size("resume.output_token_ids", start.output_token_ids)
        start.grammar, parsers = self._grammar_and_parsers(request, start)
        options.check_can_end(start)
        if budget := thinking_budget(
            self.tokenizer, request, parsers.thinking, parsers.think_markers
        ):
            start.thinking_budget.CopyFrom(budget)
        transcript = Transcript(
            self.token_texts, self.info, start, request.resume.text_bytes, parsers
        )
        # The transcript matches stop strings, since the verifier sees no text.
        start.stopping.ClearField("stop_strings")
        start.stopping.ClearField("include_stop_str_in_output")
        return ProcessedRequest(start, transcript, self._encode_prediction(request.prediction))

    def _fit_reply_in_cache(self, stopping: StoppingOptions, prompt_length: int) -> None:
        """Lowers a `max_tokens` that the cache cannot hold. Agents ask for far more than they use."""
        # The last token needs no slot in the cache.
        room = self.info.cache_tokens + 1 - prompt_length
        if 0 < room < min(stopping.max_tokens, self.info.context_length - prompt_length):
            stopping.max_tokens = room
            if stopping.min_tokens > room:
                stopping.min_tokens = room

    def check_text_size(self, field: str, token_ids: Iterable[int]) -> None:
        """Bounds the text of ids that are about to be decoded, since a token can have 100 bytes."""
        bytes_of = self.grammars.compiler.bytes_of
        size = sum(len(bytes_of(id_)) * count for id_, count in Counter(token_ids).items())
        options.check_prompt_size(field, size, self.info.context_length)

    def _encode_prediction(self, text: str) -> list[int]:
        token_ids = prediction_ids(self.tokenizer, text, self.info.context_length)
        return [token_id for token_id in token_ids if token_id < self.info.vocabulary_size]

    def _grammar_and_parsers(
        self, request: GenerateRequest, start: VerifyStart
    ) -> tuple[str, ReplyParsers]:
        """Returns the grammar that the reply must follow, and the parsers that read the reply.

        It adds the ids of the special tokens that the stop strings name to `start`'s stop ids.
        """
        template = self.prompts.template if request.HasField("chat") else None
        tools = Tools.of(request.chat)
        tool_format = template.tool_format if template else None
        think_markers = template.reasoning_markers if template else None
        thinking = self._thinking_after(start.prompt_token_ids, request.chat, think_markers)
        markers = _markers(think_markers, tool_format, tools)
        if think_markers == HARMONY:
            start.stopping.stop_token_ids.extend(self._ids_of([harmony.CALL]).values())
        marker_texts = {token_id: text for text, token_id in self._ids_of(markers).items()}
        skips_special = request.skip_special_tokens or not request.HasField("skip_special_tokens")
        if skips_special:
            self._stop_at_special_tokens(start.stopping, marker_texts)
        else:
            marker_texts |= self._shown_special_tokens(tools)

        compiler = self.grammars.compiler
        marker_ids = self._ids_of([*markers, PYTHON_TAG])
        stop_ids = set(start.stopping.stop_token_ids) - set(self.info.eos_token_ids)
        reply_format = ReplyFormat(
            tool_format,
            thinking,
            think_markers or THINK,
            {text: id_ for text, id_ in marker_ids.items() if compiler.is_special(id_)},
            sorted(filter(compiler.is_special, stop_ids)),
        )
        grammar = self._write_grammar(request, tools, reply_format)
        # In these forms, and within a message, a leading space is a character that must be delivered.
        keeps_space = request.structure.WhichOneof("form") in ("regex", "choices", "grammar")
        keeps_space |= request.chat.continue_final_message
        return grammar, ReplyParsers(
            thinking,
            _call_parser(tool_format, tools, start, is_restricted=bool(grammar)),
            marker_texts,
            compiler.bytes_of,
            reply_format.think,
            drops_first_space=bool(template) and self.prompts.drops_first_space and not keeps_space,
            skips_special_tokens=skips_special,
        )

    def _shown_special_tokens(self, tools: Tools) -> dict[int, str]:
        """Returns the special tokens' spellings, but for those that would turn a call into text."""
        hidden = (PYTHON_TAG, *PYTHON_BRACKETS) if tools.callable else ()
        return {id_: text for id_, text in self.special_tokens.items() if text not in hidden}

    def _thinking_after(
        self, prompt: Sequence[int], chat: Chat, markers: Markers | None
    ) -> Thinking:
        if markers is None:
            return Thinking.NO
        if chat.continue_final_message and chat.messages and (begun := chat.messages[-1].content):
            is_open = begun.rfind(markers.open) > begun.rfind(markers.close)
            return Thinking.YES if is_open else Thinking.NO
        ending = self.tokenizer.decode(prompt[-_PROMPT_ENDING_TOKENS:], skip_special_tokens=False)
        if markers == HARMONY:
            return harmony.thinking_after(ending)
        return Thinking.after(ending, markers)

    def _write_grammar(self, request: GenerateRequest, tools: Tools, form: ReplyFormat) -> str:
        try:
            return self.recent_grammars.grammar_for(
                request.structure, tools, form, self.grammars.compiler.can_compile
            )
        except GrammarError as error:
            field = "structure" if request.HasField("structure") else "chat.tools"
            raise InvalidFieldError(field, str(error)) from None

    def _ids_of(self, texts: Iterable[str]) -> dict[str, int]:
        """Returns the ids of those texts that are single tokens."""
        ids = {text: self.tokenizer.token_to_id(text) for text in texts}
        return {text: token_id for text, token_id in ids.items() if token_id is not None}

    def _stop_at_special_tokens(self, stopping: StoppingOptions, markers: Container[int]) -> None:
        """Makes a stop id of each special token in a stop string, which no text could ever match."""
        if not stopping.stop_strings:
            return
        stop_text = "\0".join(stopping.stop_strings)
        for token_id, spelling in self.special_tokens.items():
            can_be_chosen = token_id < self.info.vocabulary_size
            if spelling in stop_text and can_be_chosen and token_id not in markers:
                stopping.stop_token_ids.append(token_id)
