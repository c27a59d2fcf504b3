"""The kernels of the fused layer and of the experts, each against torch."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from draftwire_engine.quantization import weight as reference
from draftwire_engine.quantization.weight import Weight

BF16 = torch.bfloat16
FP8 = torch.float8_e4m3fn
FORMATS = ["plain", "transposed", "int4", "asymmetric", "by channel", "mxfp4", "fp8", "fp8 blocks"]


def random(*shape, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def fp8_type(device):
    if device.type == "cpu":
        return FP8
    from draftwire_engine import devices
    from draftwire_engine.quantization import formats

    if not formats.has_fp8_arithmetic(name := devices.architecture(device)):
        pytest.skip(f"{name} has no FP8 arithmetic")
    return torch.float8_e4m3fnuz if name == formats.FNUZ_GPU else FP8


def random_weight(kind, *shape, device, dtype):
    """`shape` ends with the outputs and the inputs."""
    *leading, outputs, inputs = shape
    generator = torch.Generator().manual_seed(0)

    def codes(low, high, columns):
        size = (*leading, outputs, columns)
        return torch.randint(low, high, size, generator=generator, dtype=torch.uint8).to(device)

    def scales(rows, columns, dtype):
        return 0.02 + 0.01 * random(*leading, rows, columns, device=device, dtype=dtype).abs()

    bias = random(*leading, outputs, device=device, dtype=dtype)
    values = random(*shape, device=device, dtype=dtype)
    packed = codes(0, 256, inputs // 2)
    groups = inputs // 32
    match kind:
        case "plain":
            return Weight(0.1 * values, bias)
        case "transposed":
            return Weight(0.1 * values.mT.contiguous().mT)
        case "int4":
            return Weight(packed, bias, scales(outputs, groups, dtype))
        case "asymmetric":
            return Weight(packed, None, scales(outputs, groups, dtype), codes(0, 16, groups))
        case "by channel":
            return Weight(packed, None, scales(outputs, 1, dtype))
        case "mxfp4":
            return Weight(packed, bias, codes(120, 125, groups))
        case "fp8":
            return Weight(values.to(fp8_type(device)), bias, scales(outputs, 1, torch.float32))
    return Weight(values.to(fp8_type(device)), None, scales(outputs // 8, groups, torch.float32))


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.max() < tolerance


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (BF16, 1e-2)])
def test_every_tile_multiplies_every_format(device, kind, dtype, tolerance):
    """No size is a multiple of a tile's."""
    from draftwire_engine.gpu.layers import products

    weight = random_weight(kind, 72, 160, device=device, dtype=dtype)
    inputs = reference.inputs_for(weight, random(19, 160, device=device, dtype=dtype))
    expected = inputs.dequantize() @ weight.dequantize(torch.float32).T
    expected += 0 if weight.bias is None else weight.bias
    for tile in (*products.TILES, products.INVARIANT_TILE):
        assert_near(products.multiply_in_tiles(inputs, weight, tile), expected, tolerance)


@pytest.mark.parametrize("kind", ["plain", "fp8", "fp8 blocks"])
def test_the_norm_and_the_gate_write_what_the_next_product_reads(device, kind):
    """A row of 1,056 columns takes two programs, where it can be split."""
    from draftwire_engine.gpu.layers import activations

    consumer = random_weight(kind, 8, 1056, device=device, dtype=BF16)
    residual, update, gate, up = random(4, 3, 1056, device=device, dtype=BF16)
    norm = SimpleNamespace(weight=random(1056, device=device, dtype=BF16), variance_epsilon=0.1)
    normed, total = activations.add_and_norm(consumer, norm, residual, update)
    assert torch.equal(total, residual + update)
    gated = activations.Gate()(consumer, torch.cat((gate, up), dim=1))
    for actual, unrounded in (
        (normed, F.rms_norm(total.float(), (1056,), norm.weight.float(), 0.1)),
        (gated, F.silu(gate.float()) * up),
        (activations.inputs_for(consumer, up), up),
    ):
        expected = reference.inputs_for(consumer, unrounded.to(BF16))
        assert actual.values.dtype == expected.values.dtype
        assert_near(actual.dequantize(), expected.dequantize(), 1e-2)


def test_rounding_to_fp8_keeps_zeros_and_does_not_hide_nan(device):
    from draftwire_engine.gpu.layers import activations

    hidden = torch.zeros(3, 64, device=device)
    hidden[1:, 5] = torch.tensor([torch.nan, torch.inf])
    consumer = random_weight("fp8", 8, 64, device=device, dtype=BF16)
    rounded = activations.inputs_for(consumer, hidden).dequantize()
    assert not rounded[0].any()
    assert not rounded[1:].sum(1).isfinite().any()


@pytest.mark.parametrize("routes", [1, 7, 1500])
def test_routes_are_sorted_by_expert(device, routes):
    from draftwire_engine.gpu.layers.experts import sort_routes

    chosen = torch.randint(1, 4, (routes, 1), generator=torch.Generator().manual_seed(0))
    order, counts = sort_routes(chosen.to(device), 5)
    assert order.tolist() == chosen.flatten().argsort(stable=True).tolist()
    assert counts.tolist() == chosen.flatten().bincount(minlength=5).tolist()


@pytest.mark.parametrize(
    ("experts_class", "settings", "kind"),
    [
        (MixtralExperts, {}, "plain"),
        (MixtralExperts, {"hidden_act": "gelu"}, "asymmetric"),
        (MixtralExperts, {}, "fp8 blocks"),
        (GptOssExperts, {"swiglu_limit": 0.5}, "plain"),
        (GptOssExperts, {"swiglu_limit": 0.5}, "mxfp4"),
    ],
)
def test_fused_experts_equal_stock(device, experts_class, settings, kind):
    """One expert fills more than a tile, one has no row, and one is on another rank."""
    from draftwire_engine.gpu.layers.experts import apply_experts

    family = "gpt_oss" if experts_class is GptOssExperts else "mixtral"
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_local_experts": 5}
    config = AutoConfig.for_model(family, **sizes, **settings, experts_implementation="eager")
    ours, stock = experts_class(config), experts_class(config)
    for name, shape in (("gate_up_proj", (5, 64, 64)), ("down_proj", (5, 64, 32))):
        weight = random_weight(kind, *shape, device=device, dtype=torch.float32)
        bias = weight.bias if ours.has_bias else None
        Weight(weight.values, bias, weight.scales, weight.zero_points).assign_to(ours, name)
        Weight(weight.dequantize(torch.float32), bias).assign_to(stock, name)
    hidden = random(20, 64, device=device)
    chosen = torch.tensor([[3, (0, 1, 4, 5)[row % 4]] for row in range(20)], device=device)
    scores = random(20, 2, device=device).softmax(1)
    actual = apply_experts(ours, hidden, chosen, scores)
    expected = stock(hidden, chosen % 5, scores * (chosen < 5))
    assert_near(actual, expected, 0.1 if "fp8" in kind else 1e-4)
