"""A target model as the draft service knows it: enough to turn a request into a start message."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from draftwire import options
from draftwire.errors import StartupError
from draftwire.v1.generation_pb2 import GenerateRequest
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, VerifyStart
from draftwire_draft.prompts import PromptEncoder
from draftwire_draft.transcript import Transcript
from draftwire_draft.vocabulary import DraftVocabulary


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
class Target:
    info: GetModelInfoResponse
    tokenizer: Tokenizer
    prompts: PromptEncoder
    mismatch: str | None  # why the draft model cannot guess for it

    @classmethod
    def build(
        cls, info: GetModelInfoResponse, files: Mapping[str, bytes], draft: DraftVocabulary | None
    ) -> Target:
        tokenizer = load_tokenizer(files)
        return cls(
            info,
            tokenizer.backend_tokenizer,
            PromptEncoder(tokenizer, info.context_length),
            draft.mismatch_with(tokenizer.get_vocab()) if draft else None,
        )

    def prepare(self, request: GenerateRequest) -> tuple[VerifyStart, Transcript]:
        sampling = options.resolve_sampling(request.sampling, self.info)
        prompt_field, prompt = self.prompts.encode(request)
        start = VerifyStart(
            model_fingerprint=self.info.fingerprint,
            prompt_token_ids=prompt,
            output_token_ids=request.resume.output_token_ids,
            sampling=sampling,
            stopping=request.stopping,
            speculation=request.speculation,
            cache_salt=request.cache_salt,
        )
        options.check_start(start, self.info, prompt_field, "resume.output_token_ids")
        transcript = Transcript(self.tokenizer, self.info, start, request.resume.text_bytes)
        start.stopping.ClearField("stop_strings")
        return start, transcript
