"""Runs the generations of one HTTP request together: one for each choice of each prompt."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext

from draftwire import GenerateRequest
from draftwire.v1.generation_pb2 import GenerationFinish, GenerationStart
from draftwire_draft.api.service import GenerationService
from draftwire_draft.generation.report import finish_name
from draftwire_draft.text.records import Response
from draftwire_serving.tasks import in_background
from draftwire_serving.telemetry.calls import Call

# Takes a choice's index, and its next response.
WriteChoice = Callable[[int, Response], Awaitable[None]]


class Choices:
    """The requests of one call, of which each run of `n` has the same prompt.

    A prompt's first choice starts alone, and the others then take its token ids. So the prompt is
    rendered and tokenized once, and a bad one is refused once.
    """

    def __init__(
        self, service: GenerationService, call: Call, requests: Sequence[GenerateRequest], n: int
    ) -> None:
        self._service = service
        self._call = call
        self._requests = requests
        self._n = n
        self._starts: list[asyncio.Future[GenerationStart]] = [
            asyncio.Future() for _ in requests[::n]
        ]
        self._finishes = [GenerationFinish() for _ in requests]

    def __len__(self) -> int:
        return len(self._requests)

    async def generate(self, write: WriteChoice) -> None:
        """Runs every choice to its end. If one fails, the others are cancelled."""
        jobs = (self._generate(index, write) for index in range(len(self._requests)))
        async with in_background(*jobs) as tasks:
            await asyncio.gather(*tasks)
        if len(self._requests) > 1:
            self._add_totals_to_span()

    async def _generate(self, index: int, write: WriteChoice) -> None:
        request = self._requests[index]
        prompt_index, choice = divmod(index, self._n)
        first_start = self._starts[prompt_index]
        if choice > 0:
            start = await asyncio.shield(first_start)
            request.resume.prompt_token_ids.MergeFrom(start.prompt_token_ids)
            request.resume.model_fingerprint = start.model_fingerprint

        async def note_and_write(response: Response) -> None:
            if response.start and choice == 0:
                first_start.set_result(response.start)
            if response.finish:
                self._finishes[index] = response.finish
            await write(index, response)

        call = self._call
        is_alone = len(self._requests) == 1
        attributes = {"draftwire.choice": index}
        with nullcontext(call) if is_alone else call.part("choice", attributes) as part:
            await self._service.generate(request, part, note_and_write)

    def _add_totals_to_span(self) -> None:
        """Describes the whole reply on the call's span. Each choice has described itself on its own."""
        finishes = self._finishes
        prompts = finishes[:: self._n]
        self._call.span.set_attributes(
            {
                "gen_ai.request.choice.count": self._n,
                "gen_ai.response.finish_reasons": list(map(finish_name, finishes)),
                "gen_ai.usage.input_tokens": sum(finish.prompt_tokens for finish in prompts),
                "gen_ai.usage.output_tokens": sum(finish.output_tokens for finish in finishes),
            }
        )
