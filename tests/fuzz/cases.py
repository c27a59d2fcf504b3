"""How many inputs a fuzz test tries, and the seeded generators that make them."""

import os
import random

CASES = int(os.environ.get("DRAFTWIRE_FUZZ_CASES", "200"))


def generators(cases=CASES):
    """Yields each case's seed and random generator. Put the seed in the message of an assertion."""
    for seed in range(cases):
        yield seed, random.Random(seed)
