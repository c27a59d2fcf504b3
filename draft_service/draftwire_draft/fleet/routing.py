"""Chooses a model for a new request, and a replica for each attempt. It does no I/O."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Sequence

from draftwire.v1.generation_pb2 import GenerateRequest
from draftwire_draft.fleet.replica import Replica

AFFINITY_HEADER = "x-draftwire-affinity"
# Prompts that agree on this many first tokens go to one replica, whose prefix cache has them.
_OPENING_TOKENS = 32
# A conversation leaves its replica when that has this many times the mean load, plus one.
_LOAD_FACTOR = 1.25
# This bounds the router's memory. A forgotten conversation goes back to where it hashes.
_REMEMBERED_CONVERSATIONS = 1 << 16


def conversation_key(request: GenerateRequest, prompt: Sequence[int]) -> str:
    """Returns a key that is the same for every turn of a conversation.

    It covers a chat's messages up to the first from the user, or another prompt's first tokens.
    """
    digest = hashlib.sha256(request.cache_salt.encode())
    for message in request.chat.messages:
        digest.update(f"\0{message.role}\0{message.content}".encode())
        if message.role == "user":
            break
    if not request.chat.messages:
        digest.update(array("i", prompt[:_OPENING_TOKENS]).tobytes())
    return digest.hexdigest()[:16]


def newest_model(
    replicas: Sequence[Replica], avoided: Collection[str] = (), among: Collection[str] | None = None
) -> str | None:
    """Returns the fingerprint of the model for a new request, or None if no replica has one.

    `among` limits the choice to the models that the request's name selects.
    """
    ranked = ranked_models(replicas, avoided)
    return next((model for model in ranked if among is None or model in among), None)


def ranked_models(replicas: Sequence[Replica], avoided: Collection[str] = ()) -> list[str]:
    """Returns the fingerprints of the replicas' models, the newest first.

    The newest model is the one whose oldest replica is youngest. So every draft service comes to the
    same answer, and one old replica's restart does not change it. A model is passed over if it is
    `avoided`, or if all its replicas are suspect or full.
    """
    ready_times: dict[str, list[int]] = defaultdict(list)
    healthy = set()
    with_room = set()
    for replica in replicas:
        for fingerprint, info in replica.models.items():
            ready_times[fingerprint].append(info.ready_since.ToNanoseconds())
            if not replica.suspect:
                healthy.add(fingerprint)
                if replica.load < info.max_running:
                    with_room.add(fingerprint)

    def preference(model: str) -> tuple[bool, bool, bool, int]:
        return model not in avoided, model in healthy, model in with_room, min(ready_times[model])

    return sorted(ready_times, key=preference, reverse=True)


def has_untried(
    replicas: Sequence[Replica], fingerprints: Collection[str], tried: Collection[Replica]
) -> bool:
    """Returns whether a healthy replica with one of these models has not been tried."""
    return any(
        not (replica.suspect or replica in tried or replica.models.keys().isdisjoint(fingerprints))
        for replica in replicas
    )


class Router:
    """Keeps each conversation on one replica, where its prefix is cached, unless that is overloaded.

    It uses rendezvous hashing with bounded loads, so that draft services agree without talking.
    """

    def __init__(self) -> None:
        # The replica on which each conversation last ran, the least recent first.
        self._homes: OrderedDict[str, str] = OrderedDict()

    def choose(
        self,
        replicas: Sequence[Replica],
        fingerprint: str,
        key: str,
        tried: Collection[Replica],
        cache_needed: int = 0,
    ) -> Replica | None:
        """Returns the replica for a conversation's next attempt, or None if none has answered.

        A replica that seems not to have the model is still the last resort: it may be a proxy, and
        the verifier checks the fingerprint itself.
        """
        drawbacks = {}
        for replica in replicas:
            if models := replica.models:
                info = models.get(fingerprint)
                cannot_serve = info is None or info.cache_tokens < cache_needed
                is_full = replica.room == 0
                # The tuples compare in order, so the worst drawback comes first.
                drawbacks[replica] = (cannot_serve, replica.suspect, replica in tried, is_full)
        if not drawbacks:
            return None
        mildest = min(drawbacks.values())
        best = [replica for replica in drawbacks if drawbacks[replica] == mildest]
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
        """Records that a conversation runs on `replica`, so that its next turn goes there too."""
        self._homes[key] = replica.name
        self._homes.move_to_end(key)
        if len(self._homes) > _REMEMBERED_CONVERSATIONS:
            self._homes.popitem(last=False)
