"""Tiny random models over SmolLM2's tokenizer, with Qwen's markers added to it."""

import copy
import functools
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
from tokenizers import AddedToken

from draftwire.v1.verifier_pb2 import GetModelInfoResponse
from draftwire_cli.flags import DEFAULT_DRAFT
from draftwire_draft.text.chat.template import ChatSettings
from draftwire_draft.text.processor import RequestProcessor
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_verifier.loading import tokenizer_files
from tests.chat.templates import HERMES
from tests.support.passes import Intercept
from tests.support.services import serve
from tests.support.tiny import EOS

MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


@pytest.fixture(scope="package")
def tokenizer():
    made = Checkpoint.find(DEFAULT_DRAFT).tokenizer()
    made.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    return made


@pytest.fixture(scope="package")
def target_with(tokenizer):
    """The draft service's view of a model with this template. None is SmolLM2's own."""
    info = GetModelInfoResponse(
        vocabulary_size=len(tokenizer), context_length=4096, cache_tokens=4096, eos_token_ids=[EOS]
    )
    files = tokenizer_files(tokenizer)
    return functools.cache(
        lambda *settings: RequestProcessor.build(info, files, None, ChatSettings(*settings))
    )


@pytest.fixture(scope="package")
async def services(zoo, tokenizer, tmp_path_factory):
    folders = []
    hermes = copy.copy(tokenizer)
    hermes.chat_template = HERMES
    for noise in (0.0, 0.1):
        source = zoo.model(noise=noise, vocab_size=len(tokenizer), max_position_embeddings=2048)
        folders.append(str(shutil.copytree(source, tmp_path_factory.mktemp("chat") / "model")))
        hermes.save_pretrained(folders[-1])
    async with serve(*folders, http="127.0.0.1:0", served_model_name="tiny,alias") as running:
        yield running


@pytest.fixture
def says(services, tokenizer):
    """Within the block the target wants to say `text`, as far as a grammar lets it."""

    @contextmanager
    def saying(text):
        engine = services.verifier.engine
        ids = [*tokenizer.encode(text), EOS]

        def scripted(segments, run):
            logits = run()
            prompt_length = added.call_args.args[0].prompt_length
            positions = [s.positions()[row] for s in segments for row in s.logits_indices]
            for row, position in enumerate(positions):
                logits[row, ids[min(position + 1 - prompt_length, len(ids) - 1)]] += 100
            return logits

        with (
            mock.patch.object(engine, "add", wraps=engine.add) as added,
            Intercept(engine.runner, scripted),
        ):
            yield

    return saying
