"""Run under the sanitizers, as a process of its own, since their runtime must load first."""

import ctypes
import os

from draftwire_accept.backends import agree
from draftwire_accept.gpu import GpuBackend
from draftwire_accept.reference import ReferenceBackend
from tests.accept.batches import random_batch

library = os.environ["SANITISED_STAND_IN"]
backend = GpuBackend(library)
for seed in range(8):
    ctypes.CDLL(library).stand_in_configure(64 >> seed % 2, seed // 2 % 2)
    logits, requests = random_batch(seed, most_requests=1)
    assert agree(backend.accept(logits, requests), ReferenceBackend().accept(logits, requests))
    assert backend.rank(logits[:1], requests, [[-1]], 3)
print("equal")
