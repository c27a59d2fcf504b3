"""Loads the target model, and gathers what drafters need to know about it."""

from __future__ import annotations

import hashlib
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftwire.errors import InvalidFieldError
from draftwire.v1.options_pb2 import SamplingOptions
from draftwire.v1.verifier_pb2 import GetModelInfoResponse
from draftwire_engine import devices, distributed
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.distributed import Followers
from draftwire_engine.errors import StartupError
from draftwire_engine.grammar import GrammarCompiler
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.loader import check_placement
from draftwire_engine.loading.support import context_length
from draftwire_engine.runner import Runner
from draftwire_serving import options, wire
from draftwire_serving.config import VerifierConfig
from draftwire_serving.grammars import GrammarPool
from draftwire_speculation.tree import MAX_NODES
from draftwire_verifier.rank import find_checkpoint, load_shard

logger = logging.getLogger(__name__)

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_KNOWN_KEYS = {*_SAMPLING_KEYS, "do_sample", "eos_token_id"}
_INERT_KEYS = {  # they do not change which tokens are chosen
    *("_from_model_config", "bos_token_id", "cache_implementation", "output_attentions"),
    *("output_hidden_states", "pad_token_id", "transformers_version", "use_cache"),
}


@dataclass(frozen=True)
class LoadedTarget:
    runner: Runner
    info: GetModelInfoResponse
    tokenizer_files: dict[str, bytes]
    banned_ids: frozenset[int]  # gaps among the tokenizer's ids
    grammars: GrammarPool


def default_sampling(stated: dict[str, Any]) -> SamplingOptions:
    """The defaults under a checkpoint's generation_config.json."""
    if unused := sorted(stated.keys() - _KNOWN_KEYS - _INERT_KEYS):
        logger.warning("generation_config.json sets %s, which is not applied.", ", ".join(unused))
    defaults = options.neutral_sampling()
    try:
        defaults.MergeFrom(SamplingOptions(**{key: stated.get(key) for key in _SAMPLING_KEYS}))
        defaults.top_k = max(defaults.top_k, 0)  # some checkpoints write -1 for none
        if stated.get("do_sample") is False:
            defaults.temperature = 0
        options.check_sampling(defaults, vocabulary_size=1)
    except (InvalidFieldError, TypeError, ValueError) as error:
        raise StartupError(f"generation_config.json has a bad value: {error}") from error
    return defaults


def _eos_ids(checkpoint: Checkpoint, tokenizer: Any) -> list[int]:
    for stated in (
        checkpoint.generation_config().get("eos_token_id"),
        getattr(checkpoint.config.get_text_config(), "eos_token_id", None),
        tokenizer.eos_token_id,
    ):
        if stated is not None:
            return [stated] if isinstance(stated, int) else list(stated)
    return []


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    """The tokenizer as it was built, so that a drafter needs neither its class nor the checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder, save_jinja_files=False)  # named ones would go in a folder
        paths = sorted(path for path in Path(folder).iterdir() if path.is_file())
        return {path.name: path.read_bytes() for path in paths}


def _fingerprint(checkpoint: Checkpoint, tokenizer: Any, info: GetModelInfoResponse) -> str:
    parts = (
        checkpoint.weights_digest(),
        info.runtime.dtype,
        tokenizer.backend_tokenizer.to_str(),
        repr(tokenizer.chat_template),
        info.default_sampling.SerializeToString(deterministic=True).hex(),
        repr([info.context_length, *info.eos_token_ids]),
    )
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _load_ranks(
    config: VerifierConfig, checkpoint: Checkpoint, followers: Followers | None
) -> Runner:
    ranks = config.tensor_parallel
    device = devices.rank_devices(config.device, ranks)[0]
    if device.type == "cpu" and config.memory_fraction is not None:
        raise StartupError("--memory-fraction is for GPUs; on a CPU, set --cache-size")
    devices.claim(device, config.threads, ranks)
    context_length(checkpoint.config, config.max_model_len)
    check_placement(checkpoint, device, ranks)
    if followers:
        logger.info("Sharding %d weight files over %d ranks", len(checkpoint.weight_files), ranks)
        followers.send((config, checkpoint.revision, followers.meeting_file))
        distributed.join(followers.meeting_file, 0, ranks, device)
    runner = load_shard(config, checkpoint, device)
    runner.followers = followers
    if config.require_fast_paths:
        runner.require_fast_paths()
    return runner


def load_target(config: VerifierConfig, followers: Followers | None = None) -> LoadedTarget:
    checkpoint = find_checkpoint(config, config.target_revision)
    tokenizer = checkpoint.tokenizer()
    defaults = default_sampling(checkpoint.generation_config())
    runner = _load_ranks(config, checkpoint, followers)
    model = runner.model

    token_ids = set(tokenizer.get_vocab().values())
    vocabulary_size = min(max(token_ids) + 1, model.vocab_size)
    info = GetModelInfoResponse(
        model=config.target_model,
        vocabulary_size=vocabulary_size,
        context_length=model.context_length,
        cache_tokens=runner.cache.block_count * BLOCK_SLOTS,
        eos_token_ids=_eos_ids(checkpoint, tokenizer),
        default_sampling=defaults,
        max_window_nodes=MAX_NODES,
        runtime=wire.runtime_message(runner.runtime_info()),
        max_running=config.max_running,
    )
    info.max_wait.FromNanoseconds(round(config.max_wait * 1e9))
    info.fingerprint = _fingerprint(checkpoint, tokenizer, info)
    runner.log_summary(config.target_model)
    banned_ids = frozenset(range(vocabulary_size)) - token_ids
    grammars = GrammarPool(
        GrammarCompiler(tokenizer.backend_tokenizer, vocabulary_size, info.eos_token_ids)
    )
    return LoadedTarget(runner, info, tokenizer_files(tokenizer), banned_ids, grammars)
