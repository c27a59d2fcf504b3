"""Random Llama checkpoints whose draft agrees with its target at a chosen rate.

The agreement is in the weights, so the services run with nothing patched. Each layer is random and of
full size, but adds little to the residual stream. The final hidden state is then close to the last
token's embedding. Random embeddings are nearly orthogonal, so adding a multiple of one to a row of the
output head sets that row's logit after that token, and hardly moves any other.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig

from benchmarks import tiny

CONTEXT_LENGTH = 32_768
_DTYPE = torch.bfloat16
# The lowest ids are special, such as the end of the text, and never follow another token.
FIRST_ORDINARY_ID = 3
# The logit of the target's token. The others stay near 0, so rounding cannot change a greedy reply.
_TARGET_LOGIT = 24.0
# Together, the layers add about this much to a residual stream of size 1.
_LAYERS_SHARE = 0.05
# When the draft's first guess is wrong, its second is right this often.
_SECOND_GUESS_SHARE = 0.45
# How far the draft's confidence varies from token to token. With 2 it is often sure, and sometimes lost.
_CONCENTRATION = 2.0
_HEAD_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Shape:
    """The sizes of a Llama, under transformers' names."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    vocab_size: int = 128_256

    @property
    def kv_size(self) -> int:
        return self.hidden_size // self.num_attention_heads * self.num_key_value_heads

    @property
    def layer_parameters(self) -> int:
        """The size of the matrices of all layers."""
        rows = 2 * self.hidden_size + 2 * self.kv_size + 3 * self.intermediate_size
        return self.num_hidden_layers * self.hidden_size * rows

    def pass_bytes(self, cached_tokens: float) -> float:
        """Returns what a decoding pass must read: the layers, the output head, and the cache."""
        weights = self.layer_parameters + self.vocab_size * self.hidden_size
        cache = cached_tokens * self.num_hidden_layers * 2 * self.kv_size
        return _DTYPE.itemsize * (weights + cache)

    def prefill_operations(self, tokens: int) -> float:
        """Returns the floating-point operations of one prompt's products and causal attention."""
        attention = 2 * self.num_hidden_layers * self.hidden_size * tokens**2
        return 2 * self.layer_parameters * tokens + attention


LLAMA_8B = Shape(hidden_size=4096, intermediate_size=14_336, num_hidden_layers=32)
LLAMA_1B = Shape(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)


@dataclass(frozen=True)
class Language:
    """What follows each token for the target, and what the draft believes."""

    successors: torch.Tensor  # [vocab_size]
    guesses: torch.Tensor  # [vocab_size, 2]
    probabilities: torch.Tensor  # [vocab_size, 2], that each guess is right

    @classmethod
    def random(cls, vocab_size: int, acceptance: float) -> Language:
        """The draft's first guess is right with the probability `acceptance`, and it is calibrated."""
        torch.manual_seed(0)
        # The successors form one cycle through all ordinary tokens, so a reply does not repeat itself.
        cycle = torch.randperm(vocab_size - FIRST_ORDINARY_ID) + FIRST_ORDINARY_ID
        successors = cycle[:1].repeat(vocab_size)
        successors[cycle] = cycle.roll(-1)

        confidence = torch.distributions.Beta(
            _CONCENTRATION * acceptance, _CONCENTRATION * (1 - acceptance)
        )
        first = confidence.sample((vocab_size,)).clamp(0.05, 0.995)
        second = torch.minimum((1 - first) * _SECOND_GUESS_SHARE, first / 2)
        draw = torch.rand(vocab_size)
        is_right = torch.stack((draw < first, (draw >= first) & (draw < first + second)), 1)
        wrong = torch.stack((successors[successors], successors[successors[successors]]), 1)
        guesses = torch.where(is_right, successors[:, None], wrong)
        return cls(successors, guesses, torch.stack((first, second), 1))

    def is_reply(self, prompt: list[int], output: list[int]) -> bool:
        """Says whether `output` is the target's greedy reply."""
        return bool(self.successors[[prompt[-1], *output[:-1]]].tolist() == output)

    def write_target(self, shape: Shape, folder: Path) -> None:
        favoured = self.successors[:, None]
        _write(shape, folder, favoured, torch.full(favoured.shape, _TARGET_LOGIT))

    def write_draft(self, shape: Shape, folder: Path) -> None:
        # The other tokens have logits near 0, and share the probability that is left.
        each_other = (1 - self.probabilities.sum(1, keepdim=True)) / shape.vocab_size
        _write(shape, folder, self.guesses, (self.probabilities / each_other).log())


def _write(shape: Shape, folder: Path, favoured: torch.Tensor, logits: torch.Tensor) -> None:
    """Writes a model that after token t gives `favoured[t]` the logits `logits[t]`."""
    config = LlamaConfig(
        **asdict(shape), max_position_embeddings=CONTEXT_LENGTH, tie_word_embeddings=False
    )
    config.save_pretrained(folder)
    tiny.character_tokenizer(shape.vocab_size).save_pretrained(folder)
    files: dict[str, str] = {}
    for index, tensors in enumerate(_shards(shape, favoured, logits)):
        name = f"model-{index:05}.safetensors"
        save_file(tensors, folder / name, {"format": "pt"})
        files |= dict.fromkeys(tensors, name)
    index_file = folder / "model.safetensors.index.json"
    index_file.write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _shards(
    shape: Shape, favoured: torch.Tensor, logits: torch.Tensor
) -> Iterator[dict[str, torch.Tensor]]:
    width = shape.hidden_size
    # With entries of -1 and 1, the final norm leaves an embedding as it is.
    embeddings = torch.randint(2, (shape.vocab_size, width), dtype=_DTYPE).mul_(2).sub_(1)
    head = torch.zeros(shape.vocab_size, width)
    for first in range(0, shape.vocab_size, _HEAD_ROWS_AT_ONCE):
        tokens = slice(first, first + _HEAD_ROWS_AT_ONCE)
        for ids, values in zip(favoured[tokens].T, logits[tokens].T, strict=True):
            head.index_add_(0, ids, embeddings[tokens] * (values[:, None] / width))
    yield {
        "model.embed_tokens.weight": embeddings,
        "model.norm.weight": torch.ones(width, dtype=_DTYPE),
        "lm_head.weight": head.to(_DTYPE),
    }
    # The layers have equal values, which are quicker to make. On the device each has its own copy.
    layer = _random_layer(shape)
    for index in range(shape.num_hidden_layers):
        yield {f"model.layers.{index}.{name}.weight": weight for name, weight in layer.items()}


def _random_layer(shape: Shape) -> dict[str, torch.Tensor]:
    def matrix(outputs: int, inputs: int, gain: float = 1.0) -> torch.Tensor:
        return torch.empty(outputs, inputs, dtype=_DTYPE).normal_(std=gain / math.sqrt(inputs))

    width = shape.hidden_size
    small = _LAYERS_SHARE / shape.num_hidden_layers
    return {
        "input_layernorm": torch.ones(width, dtype=_DTYPE),
        "self_attn.q_proj": matrix(width, width),
        "self_attn.k_proj": matrix(shape.kv_size, width),
        "self_attn.v_proj": matrix(shape.kv_size, width),
        "self_attn.o_proj": matrix(width, width, small),
        "post_attention_layernorm": torch.ones(width, dtype=_DTYPE),
        "mlp.gate_proj": matrix(shape.intermediate_size, width),
        "mlp.up_proj": matrix(shape.intermediate_size, width),
        "mlp.down_proj": matrix(width, shape.intermediate_size, small),
    }
