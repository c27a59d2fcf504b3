"""Each round starts its generations together, and hits a verifier and a draft service mid-stream."""

from __future__ import annotations

import random
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from benchmarks.faults.cluster import ALPHABET, FAULTS, STALL_SECONDS, Cluster, Node
from benchmarks.rig import memory_gib
from draftwire import Client, GenerateRequest, Reply, build_request

ROUND_SIZE = 20
# A larger round has shorter replies, down to a limit of this many tokens, so that it takes no longer.
_ROUND_TOKENS = 5000
_SHORTEST_LIMIT = 40
# A generation that takes more seconds than this counts as hung.
_DEADLINE = 120
# After warming up, the allocator's own noise stays under this factor.
_MEMORY_GROWTH = 1.03


@dataclass
class Report:
    """What happened over all rounds."""

    outcomes: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    # The changes of verifier, in the calls that finished.
    failovers: int = 0
    # The generations that their client took to another draft service.
    resumed: int = 0
    leaks: list[str] = field(default_factory=list)
    # Each service's resident size after each round.
    memory_mib: dict[str, list[int]] = field(default_factory=dict)

    def problems(self) -> list[str]:
        found = [f"{count} {name}" for name, count in self.outcomes.items() if name != "right"]
        for name, sizes in self.memory_mib.items():
            if sizes[-1] > _MEMORY_GROWTH * sizes[len(sizes) // 4]:
                found.append(f"the {name}'s memory grew")
        return found + self.leaks

    def __str__(self) -> str:
        memory = (
            f"{name}: {sizes[len(sizes) // 4]} MiB after a quarter of the rounds, {sizes[-1]} at the end"
            for name, sizes in self.memory_mib.items()
        )
        counts = (
            f"{self.failovers} failovers, {self.resumed} client resumes, {len(self.leaks)} leaks"
        )
        return "\n".join([str(dict(self.outcomes)), str(dict(self.faults)), counts, *memory])


def random_request(rng: random.Random, longest: int) -> GenerateRequest:
    sampled: dict[str, Any] = {
        "temperature": rng.choice([0, 0.7, 1.2]),
        "top_p": rng.choice([None, 0.9]),
        "repetition_penalty": rng.choice([None, 1.2]),
        "frequency_penalty": rng.choice([None, 0.05]),
        "max_draft_tokens": rng.choice([None, 0, 2, 6]),
    }
    return build_request(
        "".join(rng.choices(ALPHABET, k=rng.randint(1, 80))),
        seed=rng.getrandbits(32),
        max_tokens=rng.randint(longest * 2 // 5, longest),
        stop_strings=["".join(rng.choices(ALPHABET, k=2)) for _ in range(4)],
        **sampled,
    )


class Round:
    """A batch of random requests, run once undisturbed and once through faults."""

    def __init__(self, client: Client, rng: random.Random, report: Report, size: int) -> None:
        self._client = client
        self._rng = rng
        self._report = report
        longest = max(_ROUND_TOKENS // size, _SHORTEST_LIMIT)
        self._requests = [random_request(rng, longest) for _ in range(size)]
        self._tokens = 0

    def _stream(self, request: GenerateRequest) -> Reply | str:
        """Returns the reply, or in words how the generation failed."""
        responses = []
        try:
            for response in self._client.stream(request, timeout=_DEADLINE):
                responses.append(response)
                self._tokens += len(response.token_ids)
        except grpc.RpcError as error:
            hung = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            return "hung" if hung else f"lost to {error.code().name} ({error.details()})"
        reply = Reply.join(responses)
        # A resumed call counts only its own passes.
        passes = sum(response.passes for response in responses)
        self._report.resumed += reply.finish.target_passes < passes
        return reply

    def play(self, faults: list[tuple[Node, str]]) -> None:
        with ThreadPoolExecutor(len(self._requests)) as pool:
            plain = partial(self._client.generate, max_draft_tokens=0, timeout=_DEADLINE)
            truths = list(pool.map(plain, self._requests))
            total = sum(len(truth.token_ids) for truth in truths)
            streams = [pool.submit(self._stream, request) for request in self._requests]
            shares = sorted(self._rng.uniform(0.02, 0.3) for _ in faults)
            for (node, fault), share in zip(faults, shares, strict=True):
                while self._tokens < share * total and wait(streams, 0.002).not_done:
                    pass
                node.suffer(fault)
        for node, fault in faults:
            node.heal(fault)
        for truth, stream in zip(truths, streams, strict=True):
            if isinstance(reply := stream.result(), str):
                self._report.outcomes[reply] += 1
                continue
            same = _essence(reply) == _essence(truth)
            self._report.outcomes["right" if same else "wrong"] += 1
            self._report.failovers += reply.finish.failovers


def _essence(reply: Reply) -> tuple[object, ...]:
    return reply.token_ids, reply.text, reply.finish.reason, reply.finish.output_tokens


def run(rounds: int, seed: int, log: Callable[[str], None], round_size: int = ROUND_SIZE) -> Report:
    """Plays the rounds. Every four of them have each fault once for each service.

    The first verifier and the first draft service are only frozen and cut off, so that their memory
    can be followed throughout.
    """
    rng = random.Random(seed)
    report = Report()
    with ExitStack() as stack:
        cluster = Cluster(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        client = stack.enter_context(Client(cluster.address, stall_timeout=STALL_SECONDS))
        roles = {"verifier": cluster.verifiers, "draft service": cluster.drafts}
        decks = {role: list[str]() for role in roles}
        cluster.settle()
        for number in range(1, rounds + 1):
            faults = {}
            for role in rng.sample(list(roles), len(roles)):
                decks[role] = decks[role] or rng.sample(FAULTS, len(FAULTS))
                fault = decks[role].pop()
                node = roles[role][-1] if fault in ("kill", "drain") else rng.choice(roles[role])
                faults[f"{role}: {fault}"] = node, fault
            Round(client, rng, report, round_size).play(list(faults.values()))
            report.faults.update(list(faults))
            report.leaks += cluster.settle()
            for role, nodes in roles.items():
                size = round(1024 * memory_gib(nodes[0].service, "VmRSS"))
                report.memory_mib.setdefault(role, []).append(size)
            log(f"round {number} ({', '.join(faults)}): {dict(report.outcomes)}")
    return report
