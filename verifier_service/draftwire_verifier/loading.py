"""Loads the target model, and gathers what drafters need to know about it."""

from __future__ import annotations

import hashlib
import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from draftwire.v1.verifier_pb2 import GetModelInfoResponse
from draftwire_engine import devices, distributed
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.distributed import Followers
from draftwire_engine.errors import StartupError
from draftwire_engine.grammar import GrammarCompiler
from draftwire_engine.heads.runners import HeadRunner
from draftwire_engine.hybrid_tables import tables_for
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.loader import check_placement
from draftwire_engine.loading.size import check_weights_fit
from draftwire_engine.loading.support import context_length
from draftwire_engine.model import Model
from draftwire_engine.runner import Runner
from draftwire_engine.watchdog import StepWatchdog
from draftwire_serving import wire
from draftwire_serving.config import VerifierConfig
from draftwire_serving.grammars import GrammarPool
from draftwire_serving.phases import phase
from draftwire_speculation.forest import MAX_NODES
from draftwire_verifier.batch_limits import with_batch_limits
from draftwire_verifier.core.engine import Engine
from draftwire_verifier.core.head.drafter import HeadDrafter
from draftwire_verifier.core.profiling import measure_costs
from draftwire_verifier.core.records import StepOutput
from draftwire_verifier.core.scheduler import Scheduler
from draftwire_verifier.core.sequences import Sequences
from draftwire_verifier.generation_defaults import generation_defaults
from draftwire_verifier.rank import find_checkpoint, find_draft_head, load_shard

logger = logging.getLogger(__name__)

Preflight = Callable[[VerifierConfig, Checkpoint, Any], VerifierConfig]
"""Gets the target's checkpoint and tokenizer before its weights load, and may change the config."""


@dataclass(frozen=True)
class LoadedTarget:
    """The target model, ready to run, with what the verifier tells draft services about it."""

    # With the limits that were chosen for the device.
    config: VerifierConfig
    runner: Runner
    info: GetModelInfoResponse
    tokenizer_files: dict[str, bytes]
    # Ids inside the vocabulary's range for which the tokenizer has no token.
    banned_ids: frozenset[int]
    grammars: GrammarPool
    head: HeadRunner | None = None


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    """Serialises the tokenizer, so that a draft service needs no access to the checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        # As Jinja files, named chat templates would go into a subfolder, which is not sent.
        tokenizer.save_pretrained(folder, save_jinja_files=False)
        paths = sorted(path for path in Path(folder).iterdir() if path.is_file())
        return {path.name: path.read_bytes() for path in paths}


def _rounding(config: VerifierConfig, model: Model) -> list[str]:
    """Returns the cache's FP8 type, and what decides the bits that --batch-invariant promises."""
    parts = [str(model.cache_spec.first_layer.fp8_dtype)] if model.cache_spec.is_fp8 else []
    if config.batch_invariant:
        parts += [devices.architecture(model.device), model.kernels, str(config.tensor_parallel)]
    return parts


def _fingerprint(
    checkpoint: Checkpoint, tokenizer: Any, info: GetModelInfoResponse, rounding: list[str]
) -> str:
    """Hashes everything that decides the output. A stream resumes only where this is the same."""
    parts = (
        checkpoint.weights_digest(),
        info.runtime.dtype,
        tokenizer.backend_tokenizer.to_str(),
        repr(tokenizer.chat_template),
        info.default_sampling.SerializeToString(deterministic=True).hex(),
        repr([info.context_length, *info.eos_token_ids]),
    )
    limit = [str(info.max_output_tokens)] if info.max_output_tokens else []
    return hashlib.sha256("\0".join([*parts, *limit, *rounding]).encode()).hexdigest()


def _load_ranks(
    config: VerifierConfig,
    checkpoint: Checkpoint,
    device: torch.device,
    followers: Followers | None,
) -> tuple[Runner, HeadRunner | None]:
    """Loads rank 0's shard of the model, and has the other tensor-parallel ranks load theirs."""
    ranks = config.tensor_parallel
    if device.type == "cpu" and config.memory_fraction is not None:
        raise StartupError("--memory-fraction is for GPUs; on a CPU, set --cache-size")
    devices.claim(device, config.threads, ranks)
    context_length(checkpoint.config, config.context_limit)
    check_placement(checkpoint, device, ranks, config.batch_invariant)
    if gpu_bytes := devices.gpu_memory_bytes(device):
        share = config.or_default("memory_fraction") if config.cache_size is None else 1
        check_weights_fit(checkpoint, config.dtype, ranks, room=share * gpu_bytes)
    head_checkpoint = find_draft_head(config, checkpoint)
    if followers:
        logger.info("Sharding %d weight files over %d ranks", len(checkpoint.weight_files), ranks)
        followers.send((config, checkpoint.revision, followers.meeting_file))
        distributed.join(followers.meeting_file, 0, ranks, device)
    with phase("Loading and checking the target"):
        runner, head = load_shard(config, checkpoint, device, head_checkpoint)
    runner.followers = followers
    if config.require_fast_paths:
        runner.require_fast_paths()
    return runner, head


def _max_running(config: VerifierConfig, runner: Runner) -> int:
    """Returns --max-running, or fewer if the cache has too few recurrent states."""
    wanted: int = config.or_default("max_running")
    states = runner.cache.pools.states
    if 0 < states < wanted:
        logger.warning(
            "At most %d requests run at once, and not %d, as each needs a recurrent state. Raise "
            "--cache-size, or lower --max-running.",
            states,
            wanted,
        )
        return states
    return wanted


def load_target(
    config: VerifierConfig, followers: Followers | None = None, preflight: Preflight | None = None
) -> LoadedTarget:
    """Loads the target model and its tokenizer. Raises `StartupError` if it cannot be served."""
    with phase("Reading the configuration and tokenizer"):
        checkpoint = find_checkpoint(config, config.target_revision)
        tokenizer = checkpoint.tokenizer()
        defaults = generation_defaults(config, checkpoint)
        if preflight:
            config = preflight(config, checkpoint, tokenizer)
    device = devices.rank_devices(config.device, config.tensor_parallel)[0]
    config = with_batch_limits(config, devices.gpu_memory_bytes(device))
    runner, head = _load_ranks(config, checkpoint, device, followers)
    model = runner.model

    token_ids = set(tokenizer.get_vocab().values())
    vocabulary_size = min(max(token_ids) + 1, model.vocab_size)
    info = GetModelInfoResponse(
        model=config.target_model,
        vocabulary_size=vocabulary_size,
        context_length=model.context_length,
        cache_tokens=runner.cache.block_count * BLOCK_SLOTS,
        eos_token_ids=checkpoint.eos_token_ids(tokenizer, vocabulary_size),
        default_sampling=defaults.sampling,
        max_output_tokens=defaults.max_output_tokens,
        max_window_nodes=MAX_NODES,
        runtime=wire.runtime_message(runner.runtime_info()),
        max_running=_max_running(config, runner),
        draft_head=config.draft_head or "",
    )
    info.max_wait.FromNanoseconds(round(config.max_wait * 1e9))
    if config.max_model_len == "auto":
        info.context_length = min(info.context_length, info.cache_tokens)
        logger.info("--max-model-len auto gives a context of %d tokens.", info.context_length)
    with phase("Hashing the weights"):
        info.fingerprint = _fingerprint(checkpoint, tokenizer, info, _rounding(config, model))
    runner.log_summary(config.target_model)
    if info.cache_tokens < info.context_length:
        logger.warning(
            "The KV cache holds %d tokens, so no request can use the whole context of %d. Raise "
            "--cache-size, or lower --max-model-len.",
            info.cache_tokens,
            info.context_length,
        )
    banned_ids = frozenset(range(vocabulary_size)) - token_ids
    grammars = GrammarPool(
        GrammarCompiler(tokenizer.backend_tokenizer, vocabulary_size, info.eos_token_ids)
    )
    return LoadedTarget(
        config, runner, info, tokenizer_files(tokenizer), banned_ids, grammars, head
    )


def build_engine(
    target: LoadedTarget,
    publish: Callable[[StepOutput], object],
    watchdog: StepWatchdog | None = None,
) -> Engine:
    """Times the target's passes, and builds the engine around it. Call it on the engine's thread."""
    runner = target.runner
    max_running = target.info.max_running
    max_rows = target.config.or_default("max_batch_rows")
    # The service admits no more, and always removes a request before it adds one in its place.
    sequences = Sequences(capacity=max_running + target.config.max_queued)
    with phase("Timing the target's passes"):
        cost_model = measure_costs(runner, max_rows)
    tables = tables_for(runner.cache, sequences.inputs)
    scheduler = Scheduler(sequences, tables, cost_model, max_running, max_rows)
    vocab_size = target.info.vocabulary_size
    head = None
    if target.head:
        max_depth = target.config.draft_head_depth
        head = HeadDrafter(target.head, scheduler, runner.backend, vocab_size, max_rows, max_depth)
    return Engine(runner, scheduler, vocab_size, publish, watchdog, head=head)
