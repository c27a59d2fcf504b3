"""Finds the mistakes in a pair's settings before the target's weights download or load.

It runs in the engine's process, which has imported transformers and read the target's tokenizer by
then. The draft service would find the same mistakes, but only once the verifier was ready.
"""

from __future__ import annotations

import filecmp
import logging
from dataclasses import replace
from typing import Any

import torch

from draftwire_draft.drafting.vocabulary import DraftVocabulary
from draftwire_draft.text.chat.template import ChatSettings, load_template
from draftwire_engine import devices
from draftwire_engine.errors import StartupError
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.loader import check_placement
from draftwire_engine.quantization.formats import quantization_config
from draftwire_serving.config import DraftConfig, VerifierConfig

logger = logging.getLogger(__name__)

# What the draft service's GPU runtime, graphs and activations are taken to need.
_DRAFT_OVERHEAD_BYTES = 3 << 29


def preflight(
    draft: DraftConfig,
    gpu_memory_utilization: float | None,
    quantization: str | None,
    config: VerifierConfig,
    target: Checkpoint,
    tokenizer: Any,
) -> VerifierConfig:
    """Raises `StartupError` for a mistake. Returns `config` with the verifier's share of its GPU."""
    if quantization:
        _check_quantization(quantization, target)
    if (chat := ChatSettings.of(draft)) != ChatSettings():
        load_template(tokenizer, chat)
    target_devices = devices.rank_devices(config.device, config.tensor_parallel)
    draft_bytes = _check_draft(draft, target, tokenizer, target_devices) if draft.draft_model else 0
    if gpu_memory_utilization is None:
        return config
    gpu_bytes = devices.gpu_memory_bytes(target_devices[0])
    return with_gpu_share(config, gpu_memory_utilization, gpu_bytes, draft_bytes)


def _check_quantization(method: str, target: Checkpoint) -> None:
    stored = quantization_config(target.config).get("quant_method")
    if method != stored:
        state = f"is stored as {stored}" if stored else "is not quantised"
        raise StartupError(
            f"--quantization {method}: {target.name} {state}, and quantising it would change its "
            "output; serve a checkpoint that was saved in that form"
        )


def _check_draft(
    config: DraftConfig, target: Checkpoint, tokenizer: Any, target_devices: list[torch.device]
) -> int:
    """Raises unless the draft can guess for the target. Returns the bytes it takes on their devices."""
    device = devices.choose_device(config.or_default("draft_device"), "--draft-device")
    name = str(config.draft_model)
    draft = Checkpoint.find(name, config.draft_revision, **config.checkpoint_permissions)
    check_placement(draft, device)
    # Most pairs have the very same file, which is much quicker to compare than to load.
    same, _, _ = filecmp.cmpfiles(draft.folder, target.folder, ["tokenizer.json"], shallow=False)
    if not same:
        vocabulary = DraftVocabulary(name, draft.tokenizer().get_vocab())
        if mismatch := vocabulary.differences_from(tokenizer.get_vocab()):
            raise StartupError(mismatch)
    weight_bytes = sum(path.stat().st_size for path in draft.weight_files)
    each_worker: int = weight_bytes + config.or_default("draft_cache_size") + _DRAFT_OVERHEAD_BYTES
    return config.workers * each_worker if device in target_devices else 0


def with_gpu_share(
    config: VerifierConfig, utilization: float, gpu_bytes: int | None, draft_bytes: int
) -> VerifierConfig:
    """Gives the verifier what the draft leaves of --gpu-memory-utilization."""
    if gpu_bytes is None:
        logger.info("--gpu-memory-utilization has no effect on a CPU, where --cache-size counts.")
        return config
    if config.cache_size is not None or config.memory_fraction is not None:
        logger.info("--gpu-memory-utilization gives way to --cache-size and --memory-fraction.")
        return config
    fraction = utilization - draft_bytes / gpu_bytes
    if fraction <= 0:
        raise StartupError(
            f"--gpu-memory-utilization {utilization:g} leaves nothing for the target: the draft "
            f"needs {draft_bytes / 2**30:.1f} GiB"
        )
    logger.info(
        "The target gets %.3f of the GPU, and the draft %d MiB.", fraction, draft_bytes >> 20
    )
    return replace(config, memory_fraction=fraction)
