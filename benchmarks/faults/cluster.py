"""Real processes on tiny models, each behind a network that can be cut."""

from __future__ import annotations

import signal
import string
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.proxy import Proxy
from draftwire_cli.evaluate.sides import scrape
from draftwire_cli.pair import Service, free_address
from draftwire_serving.config import DraftConfig, VerifierConfig

ALPHABET = string.ascii_letters + "éß水火🙂🙃 \n"
FAULTS = ("kill", "freeze", "drain", "cut off")
STALL_SECONDS = 4.0
# These gauges must be zero when a service is idle.
_HELD = (
    "draftwire_kv_cache_usage",
    "draftwire_draft_cache_usage",
    "draftwire_requests_running",
    "draftwire_requests_waiting",
    "draftwire_streams",
)


@torch.no_grad()
def save_pair(target: Path, draft: Path) -> None:
    """Saves a random Llama over bytes, so that characters span tokens, and a noisy copy as its draft."""
    pieces = [f"<0x{byte:02X}>" for byte in sorted(set(ALPHABET.encode()))]
    backend = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    shape: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(0)
    model: Any = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(pieces), initializer_range=0.2, **shape)
    )
    for folder in (target, draft):
        model.save_pretrained(folder)
        PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)


class Node:
    """One service's process and the network before it, which can suffer a fault and be healed."""

    def __init__(self, config: VerifierConfig | DraftConfig, stack: ExitStack) -> None:
        self._config = config
        self._process = stack.enter_context(ExitStack())
        self.network = stack.enter_context(Proxy(config.listen))
        self._start()
        stack.callback(lambda: self.service.process.send_signal(signal.SIGCONT))

    def _start(self) -> None:
        self.service = self._process.enter_context(Service(self._config, "error"))

    def suffer(self, fault: str) -> None:
        if fault == "cut off":
            self.network.silence()
        else:
            signals = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}
            self.service.process.send_signal(signals[fault])

    def heal(self, fault: str) -> None:
        if fault == "cut off":
            self.network.reset()
        elif fault == "freeze":
            self.service.process.send_signal(signal.SIGCONT)
        else:
            self._process.close()
            self._start()

    def metrics(self) -> dict[str, float]:
        return scrape(str(self._config.metrics_listen))


class Cluster:
    """Two verifiers with small caches, so that they also preempt, and two draft services."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        target = folder / "target"
        draft = folder / "draft"
        save_pair(target, draft)

        def shared() -> dict[str, Any]:
            return {"listen": free_address(), "metrics_listen": free_address(), "grace_period": 0.1}

        verifier: dict[str, Any] = {
            "target_model": str(target),
            "threads": 1,
            "cache_size": 2 << 20,
        }
        self.verifiers = [Node(VerifierConfig(**verifier, **shared()), stack) for _ in range(2)]
        drafting: dict[str, Any] = {
            "verifier_address": ",".join(node.network.address for node in self.verifiers),
            "draft_model": str(draft),
            "draft_threads": 1,
            "draft_cache_size": 2 << 20,
            "stall_timeout": STALL_SECONDS,
        }
        self.drafts = [Node(DraftConfig(**drafting, **shared()), stack) for _ in range(2)]
        self.address = ",".join(node.network.address for node in self.drafts)

    def settle(self, seconds: float = 60) -> list[str]:
        """Waits until all is up and idle. Returns what is still held or missing after `seconds`."""
        nodes = self.verifiers + self.drafts
        for node in nodes:
            node.service.wait_ready()
        deadline = time.monotonic() + seconds
        while True:
            left = [
                f"{name} is {value}"
                for metrics in map(Node.metrics, nodes)
                for name in (*_HELD, "draftwire_verifiers{down}")
                if (value := metrics.get(name))
            ]
            if not left or time.monotonic() > deadline:
                return left
            time.sleep(0.1)
