"""A model so small that the host's code is all that a benchmark of it measures."""

from __future__ import annotations

import random
import string
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CONTEXT_LENGTH = 4096
_SPECIALS = ["<unk>", "<s>", "</s>"]
_TOKENS = _SPECIALS + list(string.ascii_letters + string.digits + string.punctuation + " \n")


def character_tokenizer(vocab_size: int = len(_TOKENS)) -> Any:
    """Returns a tokenizer that splits text into characters. Any further tokens are numbers."""
    tokens = _TOKENS + [f" {number}" for number in range(len(_TOKENS), vocab_size)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(_SPECIALS)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@contextmanager
def one_layer_model(tokenizer: Any = None, context_length: int = CONTEXT_LENGTH) -> Iterator[str]:
    """Yields the folder of a random one-layer Llama. By default, its tokens are single characters."""
    tokenizer = tokenizer or character_tokenizer()
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        num_hidden_layers=1,
        # vLLM's CPU attention needs a head of this size.
        hidden_size=64,
        num_attention_heads=1,
        intermediate_size=128,
        max_position_embeddings=context_length,
        # With smaller weights, the output would soon be one token repeated.
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    model: Any = AutoModelForCausalLM.from_config(config)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        yield folder


def random_prompts(count: int, seed: int) -> list[list[int]]:
    """Returns prompts of 32 to 48 of that model's ordinary tokens."""
    rng = random.Random(seed)
    ordinary = range(len(_SPECIALS), len(_TOKENS))
    return [rng.choices(ordinary, k=rng.randint(32, 48)) for _ in range(count)]
