"""Makes tiny random draft heads, and records their logits under their authors' own implementations.

usage: python scripts/make_head_fixtures.py tests/heads/fixtures

It needs `speculators` 0.9.0 and `dflash` 0.1.0, which want older libraries than Draftwire does, so
give it an environment of its own. It imports nothing from Draftwire.

Each head drafts twice on one text. The second round follows a verification that accepted the first
guess and rejected the second. MTP needs no fixture, since transformers itself implements it.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import speculators.models.dspark.core
import torch
from dflash.model import DFlashDraftModel as ZLabDFlash
from safetensors.torch import save_file
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig
from speculators.models.dspark import DSparkDraftModel, DSparkSpeculatorConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import LlamaConfig, Qwen3Config

VOCAB_SIZE = 64
DRAFT_VOCAB_SIZE = 40
WIDTH = 32
TARGET_LAYERS = 8
TAPS = [2, 4, 5]
BLOCK_SIZE = 4
MASK_TOKEN_ID = 63
# The position of the newest token in each round. The guesses cross into a second block of the cache.
ANCHORS = (14, 16)
STEPS = 3
LAYER = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
SLIDING = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 6,
}


def random(*shape: int, scale: float = 1.0, around: float = 0.0) -> torch.Tensor:
    """Returns values that bfloat16 holds exactly, which halves the files."""
    return (around + scale * torch.randn(*shape)).bfloat16().float()


torch.manual_seed(0)
EMBEDDING = random(VOCAB_SIZE, WIDTH)
OUTPUT_HEAD = random(VOCAB_SIZE, WIDTH, scale=0.3)
TEXT = torch.randint(MASK_TOKEN_ID, (ANCHORS[-1] + 1,))
HIDDEN_STATES = random(ANCHORS[-1], len(TAPS) * WIDTH)
TARGET_IDS = torch.randperm(VOCAB_SIZE)[:DRAFT_VOCAB_SIZE].sort().values
# The tokens that each round drafts along.
GUESSES = torch.randint(MASK_TOKEN_ID, (len(ANCHORS), BLOCK_SIZE))
GUESSES[0, 0] = TEXT[ANCHORS[0] + 1]
GUESSES[0, 1] = (TEXT[ANCHORS[0] + 2] + 1) % MASK_TOKEN_ID


def randomise(model: Any, borrowed: tuple[str, ...] = ()) -> Any:
    """Norms are random too, since default ones would hide a norm that is swapped or missing."""
    for name, parameter in model.named_parameters():
        is_norm = "norm" in name
        parameter.copy_(random(*parameter.shape, scale=0.25, around=float(is_norm)))
    target_ids = torch.arange(VOCAB_SIZE)
    if getattr(model, "use_draft_vocab", False):
        target_ids = TARGET_IDS
        model.d2t.copy_(target_ids - torch.arange(DRAFT_VOCAB_SIZE))
        model.t2d[target_ids] = True
    for name in borrowed:
        weight = EMBEDDING if name == "embed_tokens" else OUTPUT_HEAD[target_ids]
        getattr(model, name).weight.copy_(weight)
    return model.eval()


def save(
    folder: Path, model: Any, expected: dict[str, list[torch.Tensor]], borrowed: tuple[str, ...]
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model.config.save_pretrained(folder)
    # speculators also copies its configuration's source file.
    for path in folder.glob("*.py"):
        path.unlink()
    tensors = {
        name: tensor.bfloat16() if tensor.is_floating_point() else tensor
        for name, tensor in model.state_dict().items()
        if not name.startswith(("verifier_", *borrowed))
    }
    save_file(tensors, folder / "model.safetensors")
    save_file(
        {key: torch.stack(rounds) for key, rounds in expected.items()},
        folder / "expected.safetensors",
    )


def inputs_of(round_: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a round's text with its guesses, and hidden states that are zero from its anchor on."""
    anchor = ANCHORS[round_]
    token_ids = torch.cat((TEXT[: anchor + 1], GUESSES[round_]))
    hidden_states = torch.zeros(len(token_ids), HIDDEN_STATES.shape[1])
    hidden_states[:anchor] = HIDDEN_STATES[:anchor]
    return token_ids[None], hidden_states[None]


def common_fields(algorithm: str, layer: Any, reduced: bool) -> dict[str, Any]:
    layer._attn_implementation = "eager"
    return {
        "transformer_layer_config": layer,
        "draft_vocab_size": DRAFT_VOCAB_SIZE if reduced else VOCAB_SIZE,
        "speculators_config": SpeculatorsConfig(
            algorithm=algorithm,
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=STEPS)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path=None, architectures=["LlamaForCausalLM"]),
        ),
    }


def eagle3(
    folder: Path, layer: Any, borrowed: tuple[str, ...] = (), reduced: bool = True, **options: bool
) -> None:
    fields = common_fields("eagle3", layer, reduced)
    config = Eagle3SpeculatorConfig(eagle_aux_hidden_state_layer_ids=TAPS, **fields, **options)
    model = randomise(Eagle3DraftModel(config), borrowed)
    steps: list[torch.Tensor] = []
    model.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0]))
    rounds = []
    for round_, anchor in enumerate(ANCHORS):
        token_ids, hidden_states = inputs_of(round_)
        # Training unrolls the steps at every position, along the given text.
        shifted_ids = token_ids[:, 1:]
        model(hidden_states[:, :-1], shifted_ids, torch.zeros_like(shifted_ids), ttt_steps=STEPS)
        rounds.append(torch.stack([logits[anchor - 1] for logits in steps[-STEPS:]]))
    save(folder, model, {"logits": rounds}, borrowed)


def speculators_block(
    folder: Path, layer: Any, borrowed: tuple[str, ...], is_dspark: bool, **options: Any
) -> None:
    options |= common_fields("dspark" if is_dspark else "dflash", layer, reduced=True)
    options |= {
        "aux_hidden_state_layer_ids": TAPS,
        "block_size": BLOCK_SIZE,
        "mask_token_id": MASK_TOKEN_ID,
    }
    if is_dspark:
        model = DSparkDraftModel(DSparkSpeculatorConfig(**options))
    else:
        model = DFlashDraftModel(DFlashSpeculatorConfig(**options))
    randomise(model, borrowed)
    expected: dict[str, list[torch.Tensor]] = {}
    for round_, anchor in enumerate(ANCHORS):
        token_ids, hidden_states = inputs_of(round_)
        # Anchors are drawn from the positions that count for the loss.
        loss_mask = torch.arange(token_ids.shape[1])[None] == anchor
        last_states = torch.zeros(1, token_ids.shape[1], WIDTH)
        arguments = (hidden_states, token_ids, loss_mask, last_states, torch.zeros_like(token_ids))
        if is_dspark:
            # Its forward pass gives the corrected logits and the confidences only to the loss.
            core = speculators.models.dspark.core
            with mock.patch.object(core, "compute_metrics", return_value=(0, {})) as loss:
                model(*arguments, max_anchors=1)
            logits, _, confidences, *_ = loss.call_args.args
            expected.setdefault("confidences", []).append(confidences[0])
        else:
            logits = model._backbone_forward(*arguments, max_anchors=1)[1][:, 1:]
        expected.setdefault("logits", []).append(logits[0])
    save(folder, model, expected, borrowed)


def zlab_dflash(folder: Path) -> None:
    options = {
        "target_layer_ids": [tap - 1 for tap in TAPS],
        "mask_token_id": MASK_TOKEN_ID,
        "block_size": BLOCK_SIZE,
        "input_embedding_scale": 1.5,
        "output_multiplier": 0.8,
        "final_logit_softcapping": 4.0,
    }
    config = Qwen3Config(
        architectures=["DFlashDraftModel"],
        num_target_layers=TARGET_LAYERS,
        dflash_config=options,
        **LAYER,
        **SLIDING,
    )
    model = randomise(ZLabDFlash(config))
    rounds = []
    for anchor in ANCHORS:
        block = torch.tensor([[TEXT[anchor]] + [MASK_TOKEN_ID] * (BLOCK_SIZE - 1)])
        states = model(
            position_ids=torch.arange(anchor + BLOCK_SIZE)[None],
            noise_embedding=EMBEDDING[block] * options["input_embedding_scale"],
            target_hidden=HIDDEN_STATES[None, :anchor],
            is_causal=False,
        )
        rounds.append(model.compute_logits(states[0, 1:], lambda rows: rows @ OUTPUT_HEAD.T))
    save(folder, model, {"logits": rounds}, borrowed=())


def save_target(folder: Path) -> None:
    """Of the target, only the tensors that a head can borrow are needed."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": "llama", "num_hidden_layers": TARGET_LAYERS, **LAYER}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    weights = {"model.embed_tokens.weight": EMBEDDING, "lm_head.weight": OUTPUT_HEAD}
    save_file({name: x.bfloat16() for name, x in weights.items()}, folder / "model.safetensors")
    inputs = {
        "text": TEXT,
        "hidden_states": HIDDEN_STATES,
        "anchors": torch.tensor(ANCHORS),
        "guesses": GUESSES,
    }
    save_file(inputs, folder / "inputs.safetensors")


@torch.no_grad()
def main(root: Path) -> None:
    torch.compiler.set_stance("force_eager")
    save_target(root / "target")
    eagle3(root / "eagle3", LlamaConfig(num_hidden_layers=1, **LAYER), borrowed=("embed_tokens",))
    eagle3(
        root / "eagle3_normed",
        Qwen3Config(num_hidden_layers=1, **LAYER),
        reduced=False,
        fc_norm=True,
        norm_output=True,
    )
    eagle3(
        root / "eagle3_deep",
        LlamaConfig(num_hidden_layers=2, **LAYER),
        norm_before_fc=True,
        norm_before_residual=True,
    )
    zlab_dflash(root / "dflash")
    speculators_block(
        root / "dflash_speculators",
        Qwen3Config(**LAYER, **SLIDING),
        borrowed=("embed_tokens", "lm_head"),
        is_dspark=False,
        sliding_window_non_causal=True,
    )
    speculators_block(
        root / "dspark",
        Qwen3Config(num_hidden_layers=1, **LAYER),
        borrowed=(),
        is_dspark=True,
        markov_rank=8,
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
