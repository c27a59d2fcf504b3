"""Stock transformers decoding the target alone, and the selection rule written out a second time.

Nothing here imports Draftwire.
"""

import math

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.support.tiny import EOS, VOCABULARY

WORD = 0xFFFFFFFF


def philox(counter, key):
    (a, b, c, d), (low, high) = counter, key
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = (second >> 32) ^ b ^ low, second & WORD, (first >> 32) ^ d ^ high, first & WORD
        low, high = (low + 0x9E3779B9) & WORD, (high + 0xBB67AE85) & WORD
    return a, b, c, d


def gumbel(seed, choice, position, token):
    word = philox((token // 4, position, choice, 0), (seed & WORD, seed >> 32))[token % 4]
    return -math.log(-math.log1p(-min((word + 0.5) / 2**32, 1 - 2**-24)))


def distribution(
    logits,
    prompt,
    output,
    *,
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    min_p=0.0,
    logit_bias=None,
    repetition_penalty=1.0,
    presence_penalty=0.0,
    frequency_penalty=0.0,
    masked=(),
):
    """The log-probabilities that a token is drawn from, up to a constant."""
    logits = logits.double().numpy().copy()
    logits[list(masked)] = -np.inf
    for token, bias in (logit_bias or {}).items():
        logits[token] += bias
    for token in {*prompt, *output}:
        logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
    for token in set(output):
        logits[token] -= frequency_penalty * output.count(token) + presence_penalty
    if temperature < 1e-5:
        return np.where(np.arange(len(logits)) == logits.argmax(), 0, -np.inf)
    scaled = (logits - logits.max()) / temperature
    larger = logits[None, :] > logits[:, None]
    mass = np.exp(scaled) * (larger.sum(1) < (top_k or len(logits)))
    keep = (mass > 0) & (np.exp(scaled) >= min_p)
    if top_p < 1:
        keep &= larger @ mass < top_p * mass.sum()
    return np.where(keep, scaled, -np.inf)


def select(logits, prompt, output, *, seed=0, choice=0, **options):
    scores = distribution(logits, prompt, output, **options)
    position = len(prompt) + len(output)
    alive = np.flatnonzero(scores > -np.inf).tolist()
    return max(alive, key=lambda token: scores[token] + gumbel(seed, choice, position, token))


class Oracle:
    def __init__(self, name, vocabulary=VOCABULARY):
        self.model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        )
        self._vocabulary = vocabulary

    @torch.inference_mode()
    def logits(self, token_ids):
        """A row for each token."""
        return self.model(torch.tensor([token_ids]), use_cache=False).logits[
            0, :, : self._vocabulary
        ]

    def generate(
        self, prompt, max_tokens, *, min_tokens=0, stop_token_ids=(), ignore_eos=False, **options
    ):
        output, ending = [], {*stop_token_ids, *(() if ignore_eos else (EOS,))}
        while len(output) < max_tokens and not (output and output[-1] in ending):
            masked = {EOS, *stop_token_ids} if len(output) < min_tokens else ()
            output.append(
                select(
                    self.logits([*prompt, *output])[-1], prompt, output, masked=masked, **options
                )
            )
        return output
