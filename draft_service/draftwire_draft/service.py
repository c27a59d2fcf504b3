"""`GenerationService`: the public API."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import grpc
from tokenizers import Tokenizer

from draftwire import options
from draftwire.errors import InvalidFieldError, RequestError
from draftwire.serving import reports_errors, run_together
from draftwire.v1.generation_pb2 import GenerateRequest, GenerateResponse, GenerationStart
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, Verdict, VerifyStart
from draftwire_draft.drafter import Drafter
from draftwire_draft.link import VerifierLink
from draftwire_draft.prompts import PromptEncoder
from draftwire_draft.transcript import Transcript


@dataclass(frozen=True)
class Backing:
    """All that the service has once it is ready."""

    target: GetModelInfoResponse
    tokenizer: Tokenizer
    prompts: PromptEncoder
    drafter: Drafter | None  # None with neither a model nor the lookup

    def prepare(self, request: GenerateRequest) -> tuple[VerifyStart, Transcript]:
        sampling = options.resolve_sampling(request.sampling, self.target)
        if request.speculation.max_draft_tokens > 0 and self.drafter is None:
            raise InvalidFieldError(
                "speculation.max_draft_tokens", "this service has no draft model or lookup"
            )
        prompt_field, prompt = self.prompts.encode(request)
        start = VerifyStart(
            model_fingerprint=self.target.fingerprint,
            prompt_token_ids=prompt,
            output_token_ids=request.resume.output_token_ids,
            sampling=sampling,
            stopping=request.stopping,
            speculation=request.speculation,
            cache_salt=request.cache_salt,
        )
        options.check_start(start, self.target, prompt_field, "resume.output_token_ids")
        transcript = Transcript(self.tokenizer, self.target, start, request.resume.text_bytes)
        start.stopping.ClearField("stop_strings")
        return start, transcript


class GenerationService:
    """The handler is a coroutine, not a generator: grpc.aio does not close a cancelled generator."""

    def __init__(self, verifier: Any, text_thread: ThreadPoolExecutor) -> None:
        self._verifier = verifier
        self._text_thread = text_thread  # its own, so that replies never queue behind long prompts
        self.backing: Backing | None = None

    @reports_errors
    async def Generate(self, request: GenerateRequest, context: Any) -> None:
        if self.backing is None:
            raise RequestError(grpc.StatusCode.UNAVAILABLE, "the draft service is not ready yet")
        start, transcript = await asyncio.to_thread(self.backing.prepare, request)
        first = GenerateResponse(
            start=GenerationStart(
                seed=start.sampling.seed,
                prompt_token_ids=start.prompt_token_ids,
                sampling=start.sampling,
                model_fingerprint=start.model_fingerprint,
            )
        )
        if transcript.stopped:  # resumed after its stop string
            await context.write(first)
            await context.write(transcript.respond(Verdict()))
            return
        link = VerifierLink(self._verifier, self.backing.drafter, start, context.time_remaining())
        try:
            await run_together(self._relay(link, first, transcript, context), *link.tasks())
        finally:
            link.close()

    async def _relay(
        self, link: VerifierLink, first: GenerateResponse, transcript: Transcript, context: Any
    ) -> None:
        await link.started()
        response, loop = first, asyncio.get_running_loop()
        while not response.HasField("finish"):
            await context.write(response)
            verdict = await link.next_verdict()
            response = await loop.run_in_executor(self._text_thread, transcript.respond, verdict)
        await context.write(response)
