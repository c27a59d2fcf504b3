"""--batch-invariant: a token's logits have the same bits however it reaches the model."""

import numpy as np
import pytest
import torch

from draftwire_engine.batch import Segment
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.errors import StartupError
from draftwire_engine.gpu.tiling import MIN_PREFILL_ROWS
from draftwire_engine.runner import Runner
from draftwire_verifier.loading import load_target
from tests.gpu.test_fused import SMALL, load
from tests.support.quantized import FINE_GRAINED, claiming_gpu, quantized_copy
from tests.support.services import verifier_config
from tests.support.tiny import VOCABULARY

# The tokens whose logits are compared come after a prefix that takes several steps of attention.
PREFIX = 70
IDS = [(index * 29 + 3) % VOCABULARY for index in range(PREFIX + 5)]
NARROW = {"num_attention_heads": 4, "num_key_value_heads": 1}


def logits_by_route(model):
    """Returns the logits of the last five tokens, for each way in which they can be computed."""
    runner = Runner(model, 1 << 20, 16)
    blocks = [7, 2, 5, 1, 3]
    tail = IDS[PREFIX:]
    routes = {"one chunk": runner.forward([Segment(blocks, 0, IDS, (), range(PREFIX, len(IDS)))])}

    # The prefix is now cached, and another sequence shares its full blocks.
    shared = [*blocks[:4], 9]
    start = 4 * BLOCK_SLOTS
    rest = Segment(shared, start, IDS[start:], (), range(PREFIX - start, len(IDS) - start))
    neighbour = Segment([10, 11, 12], 0, IDS[::-1][:MIN_PREFILL_ROWS])
    routes["from the prefix cache, beside a prefill"] = runner.forward([neighbour, rest])

    routes["alone, a token at a time"] = torch.cat(
        [runner.forward([Segment(shared, PREFIX + i, [tail[i]], (), (0,))]) for i in range(5)]
    )

    # The path is the root and nodes 1, 4 and 5. It moves into place, and the last token follows.
    tokens = [tail[0], 7, tail[1], 8, 9, tail[2], tail[3]]
    tree = Segment(shared, PREFIX, tokens, (-1, -1, 0, 1, 1, 4), (0, 2, 5, 6))
    in_tree = runner.forward([Segment([10], 0, [3]), tree])
    root = shared[-1] * BLOCK_SLOTS + PREFIX % BLOCK_SLOTS
    runner.move_slots(root + np.array([2, 5, 6]), root + np.array([1, 2, 3]))
    after = runner.forward([Segment(shared, PREFIX + 4, tail[4:], (), (0,))])
    routes["in a tree"] = torch.cat((in_tree, after))
    return routes


def routes_that_differ(model):
    routes = logits_by_route(model)
    first = routes["one chunk"]
    for logits in routes.values():
        assert (logits - first).float().norm() < 0.05 * first.float().norm()
    return [name for name, logits in routes.items() if not torch.equal(logits, first)]


@pytest.mark.parametrize(
    ("dtype", "layers", "graphs"),
    [("float16", 1, False), pytest.param("bfloat16", 2, True, marks=pytest.mark.slow)],
)
def test_logits_are_bit_equal_with_the_flag_and_not_without(device, zoo, dtype, layers, graphs):
    folder = zoo.model("qwen3", **NARROW, num_hidden_layers=layers)
    invariant = load(folder, device, dtype, graphs=graphs, batch_invariant=True)
    assert routes_that_differ(invariant) == []
    assert routes_that_differ(load(folder, device, dtype, graphs=False)) != []


@pytest.mark.slow
def test_quantised_weights_are_invariant_too(device, zoo, tmp_path):
    if device.type != "cpu":
        pytest.skip("not every GPU has FP8")
    folder = quantized_copy(zoo.model(**SMALL, **NARROW), tmp_path / "m", FINE_GRAINED)
    with claiming_gpu("gfx950"):
        model = load(folder, device, "bfloat16", graphs=False, batch_invariant=True)
        assert routes_that_differ(model) == []


def test_a_failed_kernel_stops_the_start_and_does_not_fall_back(device, zoo, monkeypatch):
    from draftwire_engine.gpu.layers import products

    monkeypatch.setattr(products, "INVARIANT_TILE", None)
    with pytest.raises(StartupError, match="--batch-invariant needs the fused decoder"):
        load(zoo.model(**SMALL, **NARROW), device, batch_invariant=True)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("mixtral", {}, r"\(mixtral\) is not supported: --batch-invariant holds only for"),
        ("llama", {"fuse": False}, "--batch-invariant needs the fused decoder, which --no-fuse"),
        ("llama", {"dtype": "bfloat16", "device": "cpu"}, "--batch-invariant needs the fused"),
    ],
)
def test_where_it_cannot_hold_it_is_refused_by_name(zoo, family, settings, reason):
    with pytest.raises(StartupError, match=reason):
        load_target(verifier_config(zoo.model(family), batch_invariant=True, **settings))


def test_it_holds_on_a_cpu_and_a_stream_resumes_only_where_it_is_set_too(target):
    invariant = load_target(verifier_config(target, device="cpu", batch_invariant=True))
    assert routes_that_differ(invariant.runner.model) == []
    plain = load_target(verifier_config(target, device="cpu"))
    assert invariant.info.fingerprint != plain.info.fingerprint
