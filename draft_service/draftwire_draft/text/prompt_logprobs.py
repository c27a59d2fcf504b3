"""Holds a prompt's logprobs between the verifier that computes them and the client that reads them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from itertools import islice

from draftwire.v1.generation_pb2 import GenerateRequest
from draftwire.v1.verifier_pb2 import PromptLogprobs, VerifyStart
from draftwire_draft.text.processor import RequestProcessor
from draftwire_draft.text.records import Logprob
from draftwire_serving.options import check_prompt_logprobs
from draftwire_serving.wire import MalformedMessageError


class PromptLogprobQueue:
    """Takes the pieces from any number of verifiers in turn, and gives out each token's logprob once.

    A piece stays packed until its client is ready for it.
    """

    def __init__(
        self, start: VerifyStart, vocabulary_size: int, bytes_of: Callable[[int], bytes]
    ) -> None:
        self._prompt = start.prompt_token_ids
        self._width = 1 + min(start.prompt_logprobs, vocabulary_size)
        self._vocabulary_size = vocabulary_size
        self._bytes_of = bytes_of
        self._num_received = start.prompt_logprobs_from
        self._pieces: deque[PromptLogprobs] = deque()
        if not self._num_received:
            # No verifier sends the first token, since nothing predicts it.
            self._pieces.append(PromptLogprobs(ranks=[0], token_ids=self._prompt[:1], logprobs=[0]))
            self._num_received = 1

    @classmethod
    def for_request(
        cls, request: GenerateRequest, start: VerifyStart, target: RequestProcessor
    ) -> PromptLogprobQueue | None:
        """Returns a queue if the request wants prompt logprobs, and asks for them in `start`."""
        if not request.HasField("prompt_logprobs"):
            return None
        start.prompt_logprobs = request.prompt_logprobs
        start.prompt_logprobs_from = request.resume.prompt_logprobs
        check_prompt_logprobs(start, "resume.prompt_logprobs")
        return cls(start, target.info.vocabulary_size, target.grammars.compiler.bytes_of)

    @property
    def has_piece(self) -> bool:
        return bool(self._pieces)

    def ask_for_rest(self, start: VerifyStart) -> None:
        """Makes a start message ask for the logprobs that have not come yet, if there are any."""
        start.prompt_logprobs_from = self._num_received
        if self._num_received == len(self._prompt):
            start.ClearField("prompt_logprobs")

    def put(self, piece: PromptLogprobs) -> None:
        """Raises `MalformedMessageError` unless the piece continues the prompt."""
        end = piece.position + len(piece.ranks)
        if not (
            piece.position == self._num_received < end
            and len(piece.token_ids) == len(piece.logprobs) == len(piece.ranks) * self._width
            and piece.token_ids[:: self._width] == self._prompt[piece.position : end]
            and 0 <= min(piece.token_ids) <= max(piece.token_ids) < self._vocabulary_size
        ):
            raise MalformedMessageError("the logprobs do not fit the prompt")
        self._num_received = end
        self._pieces.append(piece)

    def take(self) -> list[Logprob]:
        """Returns the oldest piece, with the text of its tokens."""
        piece = self._pieces.popleft()
        entries = map(
            Logprob, piece.token_ids, piece.logprobs, map(self._bytes_of, piece.token_ids)
        )
        return [
            next(entries)._replace(top=list(islice(entries, self._width - 1)), rank=rank)
            for rank in piece.ranks
        ]
