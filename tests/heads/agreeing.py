"""A target and an EAGLE-3 head whose weights are set by hand, so that they always agree.

The target counts through eight states, in steps of 1 or 3 according to a key token in the prompt. Each
state has two tokens with equal logits, so only the request's noise chooses between them.

The head reads the next state from the hidden states after layer 2: before that it is not there, and
layer 3 overwrites it. It finds the key in its own cache, in the entry that pairs a marker's hidden
state with the token after it. So it is right only if its taps, its shift, its cache and its noise are.
"""

import torch

from tests.heads.checkpoints import read, write

STATES = 8
STEPS = (1, 3)
TAP = 2
# Token ids.
FILLER, MARKER, KEYS, FIRST_STATE = 5, 6, (7, 8), 10
# Where each quantity lies in the residual stream.
_ONE, _IS_MARKER, _KEY, _FOUND_KEY, _STATE, _NEXT, _OUTPUT = 0, 1, 2, 4, 8, 16, 24
_WIDTH = 64
# With this base, RoPE leaves this element of a query or a key as it is.
_ROPE = {"rope_type": "default", "rope_theta": 1e12}
_STILL = 7
_SHAPE = {
    "hidden_size": _WIDTH,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "rope_parameters": _ROPE,
}


def prompt(key, length=40):
    """The marker ends the first block of the cache, and the key begins the second."""
    return [FILLER] * 15 + [MARKER, KEYS[key]] + [FILLER] * (length - 18) + [FIRST_STATE]


def states_of(token_ids):
    return [(token_id - FIRST_STATE) // 2 for token_id in token_ids]


def _blank(tensors):
    return {name: torch.full_like(tensor, tensor.ndim == 1) for name, tensor in tensors.items()}


def _find_key(tensors, layer, looked_for, scale):
    """Attends to the position at which the `looked_for` inputs are set, and copies its token's key."""
    tensors[f"{layer}.self_attn.q_proj.weight"][_STILL, _ONE] = 2
    tensors[f"{layer}.self_attn.k_proj.weight"][_STILL, looked_for] = 2
    for key in range(len(KEYS)):
        tensors[f"{layer}.self_attn.v_proj.weight"][key, _KEY + key] = 1
        tensors[f"{layer}.self_attn.o_proj.weight"][_FOUND_KEY + key, key] = scale


def _count_on(tensors, layer, source, destinations, scale):
    """Has one neuron for each state and key, which writes the state that follows."""
    for state in range(STATES):
        for key, step in enumerate(STEPS):
            neuron = state * len(STEPS) + key
            tensors[f"{layer}.mlp.gate_proj.weight"][neuron, source + state] = 2
            tensors[f"{layer}.mlp.up_proj.weight"][neuron, _FOUND_KEY + key] = 1
            for start in destinations:
                tensors[f"{layer}.mlp.down_proj.weight"][
                    start + (state + step) % STATES, neuron
                ] = scale


def _output_head(vocab_size, source, scale):
    weight = torch.zeros(vocab_size, _WIDTH)
    for token in range(2 * STATES):
        weight[FIRST_STATE + token, source + token // 2] = scale
    return weight


def build(zoo, folder):
    """Returns the folders of the target and the head."""
    base = zoo.model(**_SHAPE, num_hidden_layers=4, max_position_embeddings=2048)
    config, tensors = read(base)
    tensors = _blank(tensors)
    embedding = tensors["model.embed_tokens.weight"]
    embedding[:, _ONE] = 1
    embedding[MARKER, _IS_MARKER] = 1
    embedding[KEYS, [_KEY, _KEY + 1]] = 1
    embedding += _output_head(len(embedding), _STATE, 1)
    _find_key(tensors, "model.layers.0", [_KEY, _KEY + 1], scale=0.2)
    _count_on(tensors, "model.layers.1", _STATE, (_NEXT, _OUTPUT), scale=0.1)
    tensors["model.layers.2.mlp.gate_proj.weight"][0, _ONE] = 5
    tensors["model.layers.2.mlp.up_proj.weight"][0, _ONE] = 1
    tensors["model.layers.2.mlp.down_proj.weight"][_NEXT, 0] = 10
    tensors["lm_head.weight"] = _output_head(len(embedding), _OUTPUT, 60)
    target = write(folder / "target", config, tensors, copy_of=base)

    layer = "model.layers.0."
    head = _blank(
        {f"midlayer.{n.removeprefix(layer)}": x for n, x in tensors.items() if layer in n}
    )
    for name in ("q_proj", "k_proj", "v_proj"):
        head[f"midlayer.self_attn.{name}.weight"] = torch.zeros(32, 2 * _WIDTH)
    head["midlayer.hidden_norm.weight"] = head["norm.weight"] = torch.ones(_WIDTH)
    kept = torch.zeros(_WIDTH)
    kept[[_IS_MARKER, *range(_NEXT, _NEXT + STATES)]] = 1
    head["fc.weight"] = torch.diag(kept)
    _find_key(head, "midlayer", _WIDTH + _IS_MARKER, scale=1)
    _count_on(head, "midlayer", _NEXT, (_NEXT,), scale=8)
    head["lm_head.weight"] = _output_head(len(embedding), _NEXT, 4)
    options = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "norm_before_residual": True,
        "eagle_aux_hidden_state_layer_ids": [TAP],
    }
    return target, write(folder / "head", config | options, head)
