import ctypes

import pytest
import torch

from draftwire_accept import cpu, noise
from tests.support import oracle

# The known answers that Random123 publishes for philox4x32 with 10 rounds.
VECTORS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@pytest.mark.parametrize(("counter", "key", "expected"), VECTORS)
def test_philox_matches_the_published_vectors(counter, key, expected):
    assert tuple(noise.philox(list(torch.tensor(counter)), key).tolist()) == expected
    assert oracle.philox(counter, key) == expected


@pytest.mark.usefixtures("cpu_backend")
@pytest.mark.parametrize(("counter", "key", "expected"), VECTORS)
def test_native_philox_matches_the_published_vectors(counter, key, expected):
    quad = ctypes.c_uint32 * 4
    words = quad()
    ctypes.CDLL(str(cpu.LIBRARY)).dw_philox(quad(*counter), *map(ctypes.c_uint32, key), words)
    assert tuple(words) == expected


def test_noise_is_keyed_by_both_halves_of_the_seed_the_choice_and_the_position():
    seed = 0xFEDCBA9876543210
    choice = 3
    position = 77
    expected = [oracle.gumbel(seed, choice, position, token) for token in range(11)]
    assert noise.gumbel(seed, choice, position, 11).tolist() == pytest.approx(expected, abs=1e-4)
