"""What the cases share: prompts, and the services as real processes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.cpu_time import with_children
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.simulated import Simulation
from benchmarks.timing import generate
from draftwire import Client
from draftwire_cli.pair import Service, free_address
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_serving.config import DraftConfig, VerifierConfig

_PACKAGE_FOLDERS = ("cli", "common", "draft_service", "hip_ext", "verifier_service")


@dataclass(frozen=True)
class Rig:
    """The models and prompts of a run. It starts services, each through the command `launcher`."""

    target_model: str
    draft_model: str
    questions: Sequence[str]
    llama_cpp: LlamaCpp | None
    other_checkout: Path | None = None
    vllm: Path | None = None
    simulation: Simulation = field(default_factory=Simulation)
    repeats: int = 2
    launcher: Sequence[str] = ()

    def from_checkout(self, folder: Path) -> Rig:
        """Returns a rig whose services run the code in `folder`.

        Their settings travel in `DRAFTWIRE_*` variables, which every version reads.
        """
        path = os.pathsep.join(str(folder / name) for name in _PACKAGE_FOLDERS)
        return replace(self, launcher=(*self.launcher, "env", f"PYTHONPATH={path}"))

    def _pinned(self, core: int | None) -> list[str]:
        return [*self.launcher, *(() if core is None else ("taskset", "--cpu-list", str(core)))]

    @cached_property
    def prompts(self) -> list[list[int]]:
        render = Checkpoint.find(self.target_model).tokenizer().apply_chat_template
        chats = ([{"role": "user", "content": question}] for question in self.questions)
        return [render(chat, add_generation_prompt=True, return_dict=False) for chat in chats]

    def long_text(self, length: int, offset: int = 0) -> list[int]:
        """Returns `length` ids of the prompts laid end to end, and repeated as needed."""
        ids = [token for prompt in self.prompts for token in prompt]
        return [ids[(offset + index) % len(ids)] for index in range(length)]

    @contextmanager
    def verifier(self, cache_gib: int, core: int | None = None, **flags: Any) -> Iterator[Service]:
        config = VerifierConfig(
            target_model=self.target_model,
            listen=free_address(),
            cache_size=cache_gib << 30,
            **flags,
        )
        with Service(config, "warning", launcher=self._pinned(core)) as service:
            service.wait_ready()
            yield service

    @contextmanager
    def client(
        self, verifier_address: str, core: int | None = None, **flags: Any
    ) -> Iterator[Client]:
        """Starts a draft service with these flags, and yields a client of it."""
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


def memory_gib(service: Service, kind: str) -> float:
    """Returns the resident size of a service's processes: at peak for "VmHWM", and now for "VmRSS"."""
    kib = 0
    for process in with_children(service.process.pid):
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        kib += next(int(line.split()[1]) for line in lines if line.startswith(kind))
    return kib / 2**20
