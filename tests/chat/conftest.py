"""Tiny random models over SmolLM2's tokenizer, with Qwen's markers added to it."""

import copy
import functools
import shutil
from contextlib import contextmanager

import pytest
from tokenizers import AddedToken

from draftwire.v1.verifier_pb2 import GetModelInfoResponse
from draftwire_cli.flags import DEFAULT_DRAFT
from draftwire_draft.chat.template import ChatSettings
from draftwire_draft.target import Target
from draftwire_engine.checkpoint import Checkpoint
from draftwire_verifier.target import tokenizer_files
from tests.chat.templates import HERMES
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
        lambda *settings: Target.build(info, files, None, ChatSettings(*settings))
    )


@pytest.fixture(scope="package")
async def services(zoo, tokenizer, tmp_path_factory):
    folders, hermes = [], copy.copy(tokenizer)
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
        engine, ids = services.verifier.engine, [*tokenizer.encode(text), EOS]
        forward = engine.runner.forward

        def scripted(segments):
            logits, row = forward(segments), 0
            for segment in segments:
                (request,) = (
                    r for r in engine.scheduler.running if r.table.blocks is segment.blocks
                )
                for kept in segment.kept_rows:
                    index = segment.positions()[kept] + 1 - request.prompt_length
                    logits[row, ids[min(index, len(ids) - 1)]] += 100
                    row += 1
            return logits

        engine.runner.forward = scripted
        try:
            yield
        finally:
            del engine.runner.forward

    return saying
