"""Loads the draft model."""

from __future__ import annotations

from dataclasses import dataclass

from draftwire_draft.drafting.vocabulary import DraftVocabulary
from draftwire_engine import devices
from draftwire_engine.cache.blocks import blocks_for
from draftwire_engine.cache.sizing import Load
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.loader import load_model
from draftwire_engine.runner import Runner
from draftwire_serving.config import DraftConfig
from draftwire_speculation.forest import MAX_NODES
from draftwire_speculation.proposers.draft_model import MAX_CHUNK_ROWS

_MOST_STREAMS = 64  # only caps a tiny model's cache, which would otherwise fill its whole budget
# Windows and recurrent states get room for this many streams, as far as the cache's size allows.
_STREAMS_WITH_STATE = 256
# The share of its threads that the draft loads with, since the target may be loading on the same cores.
_LOADING_THREADS = 0.5


@dataclass(frozen=True)
class LoadedDraft:
    runner: Runner
    vocabulary: DraftVocabulary


def load_draft(config: DraftConfig) -> LoadedDraft | None:
    if config.draft_model is None:
        return None
    device = devices.choose_device(config.or_default("draft_device"), "--draft-device")
    devices.claim(device, config.draft_threads)
    checkpoint = Checkpoint.find(
        config.draft_model, config.draft_revision, **config.checkpoint_permissions
    )
    vocabulary = DraftVocabulary(config.draft_model, checkpoint.tokenizer().get_vocab())
    with devices.share_of_threads(_LOADING_THREADS):
        model = load_model(
            checkpoint,
            device,
            graphs=config.graphs,
            quantise=config.or_default("draft_quantization") == "auto",
        )
        most_blocks = _MOST_STREAMS * blocks_for(model.context_length + MAX_NODES)
        runner = Runner(
            model,
            config.or_default("draft_cache_size"),
            most_blocks,
            Load(_STREAMS_WITH_STATE, MAX_CHUNK_ROWS),
        )
    if config.require_fast_paths:
        runner.require_fast_paths()
    runner.log_summary(config.draft_model)
    return LoadedDraft(runner, vocabulary)
