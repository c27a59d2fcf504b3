"""Chooses a model for a new request, and a replica for each attempt. It does no I/O."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Sequence

from draftwire.v1.generation_pb2 import GenerateRequest
from draftwire_draft.fleet.replica import Replica

AFFINITY_HEADER = "x-draftwire-affinity"
_OPENING_TOKENS = 32
_LOAD_FACTOR = 1.25
_REMEMBERED_CONVERSATIONS = 1 << 16


def conversation_key(request: GenerateRequest, prompt: Sequence[int]) -> str:
    """The same for every turn: it covers the messages up to the first user's, or the first ids."""
    digest = hashlib.sha256(request.cache_salt.encode())
    for message in request.chat.messages:
        digest.update(f"\0{message.role}\0{message.content}".encode())
        if message.role == "user":
            break
    if not request.chat.messages:
        digest.update(array("i", prompt[:_OPENING_TOKENS]).tobytes())
    return digest.hexdigest()[:16]


def newest_model(replicas: Sequence[Replica], avoided: Collection[str] = ()) -> str | None:
    """The fingerprint whose oldest replica is youngest, unless all its replicas are full.

    Every draft service comes to the same answer, and one old replica's restart does not change it.
    """
    since: dict[str, list[int]] = defaultdict(list)
    sound, with_room = set(), set()
    for replica in replicas:
        for fingerprint, info in replica.models.items():
            since[fingerprint].append(info.ready_since.ToNanoseconds())
            if not replica.suspect:
                sound.add(fingerprint)
                if replica.load < info.max_running:
                    with_room.add(fingerprint)
    return max(
        since,
        key=lambda own: (own not in avoided, own in sound, own in with_room, min(since[own])),
        default=None,
    )


def untried(
    replicas: Sequence[Replica], fingerprint: str | None, tried: Collection[Replica]
) -> bool:
    """Whether a sound replica is left, of that model or of any."""
    return any(
        (fingerprint in replica.models if fingerprint else replica.models)
        and not (replica.suspect or replica in tried)
        for replica in replicas
    )


class Router:
    """Rendezvous hashing with bounded loads, so that draft services agree without talking."""

    def __init__(self) -> None:
        self._homes: OrderedDict[str, str] = OrderedDict()  # where each conversation last ran

    def choose(
        self,
        replicas: Sequence[Replica],
        fingerprint: str,
        key: str,
        tried: Collection[Replica],
        cache_needed: int = 0,
    ) -> Replica | None:
        """Any replica that answers is worth a try, since the verifier checks the fingerprint."""
        doubts = {
            replica: (
                fingerprint not in models or models[fingerprint].cache_tokens < cache_needed,
                replica.suspect,
                replica in tried,
            )
            for replica in replicas
            if (models := replica.models)
        }
        if not doubts:
            return None
        least = min(doubts.values())
        best = [replica for replica, own in doubts.items() if own == least]
        bound = _LOAD_FACTOR * sum(replica.load for replica in best) / len(best) + 1
        home = self._homes.get(key)
        return max(
            (replica for replica in best if replica.load <= bound),
            key=lambda replica: (
                replica.name == home,
                hashlib.sha256(f"{key} {replica.name}".encode()).digest(),
            ),
        )

    def settle(self, key: str, replica: Replica) -> None:
        self._homes[key] = replica.name
        self._homes.move_to_end(key)
        if len(self._homes) > _REMEMBERED_CONVERSATIONS:
            self._homes.popitem(last=False)
