"""Counter-based Gumbel noise: a pure function of (seed, choice, position, token)."""

from __future__ import annotations

from collections.abc import Sequence

import torch

_WORD = 0xFFFFFFFF


def _multiply(constant: int, word: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the high and low words of the product. It wraps in int64, which keeps all 64 bits."""
    product = word * constant
    return (product >> 32) & _WORD, product & _WORD


def philox(counter: Sequence[torch.Tensor], key: tuple[int, int]) -> torch.Tensor:
    """Philox4x32-10 (Salmon et al., 2011) on four int64 tensors of words. Returns [..., 4]."""
    first, second, third, fourth = counter
    key_low, key_high = key
    for _ in range(10):
        high_a, low_a = _multiply(0xD2511F53, first)
        high_b, low_b = _multiply(0xCD9E8D57, third)
        first = high_b ^ second ^ key_low
        second = low_b
        third = high_a ^ fourth ^ key_high
        fourth = low_a
        key_low = (key_low + 0x9E3779B9) & _WORD
        key_high = (key_high + 0xBB67AE85) & _WORD
    return torch.stack((first, second, third, fourth), dim=-1)


def gumbel(
    seed: int, choice: int, position: int, vocabulary: int, device: torch.device | None = None
) -> torch.Tensor:
    """Returns the float32 noise of every token at one position, as [vocabulary]."""
    # One Philox counter gives the words of four consecutive tokens.
    quads = torch.arange((vocabulary + 3) // 4, device=device)
    counter = [quads, *(torch.full_like(quads, word) for word in (position, choice, 0))]
    words = philox(counter, (seed & _WORD, seed >> 32)).flatten()[:vocabulary]
    uniform = ((words.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))
