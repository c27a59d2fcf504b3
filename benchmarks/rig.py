"""What the cases share: prompts, and the services as real processes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.llama_cpp import LlamaCpp
from draftwire import Client
from draftwire_cli.evaluate.measure import generate
from draftwire_cli.pair import Service, free_address
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_serving.config import DraftConfig, VerifierConfig


@dataclass(frozen=True)
class Rig:
    target_model: str
    draft_model: str
    questions: Sequence[str]
    llama_cpp: LlamaCpp | None
    launcher: Sequence[str] = ()

    def _pinned(self, core: int | None) -> list[str]:
        return [*self.launcher, *(() if core is None else ("taskset", "--cpu-list", str(core)))]

    @cached_property
    def prompts(self) -> list[list[int]]:
        render = Checkpoint.find(self.target_model).tokenizer().apply_chat_template
        chats = ([{"role": "user", "content": question}] for question in self.questions)
        return [render(chat, add_generation_prompt=True, return_dict=False) for chat in chats]

    def long_text(self, length: int, offset: int = 0) -> list[int]:
        """The prompts end to end, repeated as needed."""
        ids = [token for prompt in self.prompts for token in prompt]
        return [ids[(offset + index) % len(ids)] for index in range(length)]

    @contextmanager
    def verifier(self, cache_gib: int, core: int | None = None) -> Iterator[Service]:
        config = VerifierConfig(
            target_model=self.target_model, listen=free_address(), cache_size=cache_gib << 30
        )
        with Service(config, "warning", launcher=self._pinned(core)) as service:
            service.wait_ready()
            yield service

    @contextmanager
    def client(
        self, verifier_address: str, core: int | None = None, **flags: Any
    ) -> Iterator[Client]:
        """A client of a new draft service."""
        settings: dict[str, Any] = {"draft_model": self.draft_model, **flags}
        config = DraftConfig(verifier_address=verifier_address, listen=free_address(), **settings)
        with Service(config, "warning", launcher=self._pinned(core)) as service:
            service.wait_ready()
            with Client(service.address) as client:
                yield client

    def cache_prompts(self, *clients: Client) -> None:
        """Fills both services' prefix caches, so that a case spends its time on decoding."""
        for client in clients:
            for prompt in self.prompts:
                generate(client, prompt, max_tokens=3, max_draft_tokens=1)


def memory_gib(service: Service, field: str) -> float:
    """VmHWM is the peak resident size since the process began, and VmRSS the current one."""
    lines = Path(f"/proc/{service.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 2**20
