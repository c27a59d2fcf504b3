"""The experts of a mixture in five launches, with no wait for the host, so a graph can hold them.

Only the device knows how many rows chose each expert. The launches are sized for the worst case,
and programs that find no work return at once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from transformers.activations import SiLUActivation
from transformers.integrations import moe

from draftwire_engine import distributed
from draftwire_engine.gpu.layers import activations, products
from draftwire_engine.gpu.layers.activations import Gate
from draftwire_engine.gpu.layers.products import Routes
from draftwire_engine.quantization.layers import EXPERT_WEIGHTS
from draftwire_engine.quantization.weight import Inputs, Weight

# The name under which transformers knows `apply_experts`.
FUSED_EXPERTS = "draftwire_fused"
# The routes that a program sorts at a time: all those of a usual decoding pass.
_ROUTES_PER_STEP = tl.constexpr(1024)
# Four for each thread of an AMD program.
_COLUMNS_PER_PROGRAM = tl.constexpr(1024)


@triton.jit(do_not_specialize=["routes"])
def _sort_routes(chosen: tl.tensor, order: tl.tensor, counts: tl.tensor, routes: tl.tensor) -> None:
    """A counting sort with a program for each expert, which needs no atomics."""
    expert = tl.program_id(0)
    lane = tl.arange(0, _ROUTES_PER_STEP)
    first = tl.full([], 0, tl.int32)
    for start in range(0, routes, _ROUTES_PER_STEP):
        choice = tl.load(chosen + start + lane, start + lane < routes, expert + 1)
        first += tl.sum((choice < expert).to(tl.int32), 0)
    count = tl.full([], 0, tl.int32)
    for start in range(0, routes, _ROUTES_PER_STEP):
        is_mine = tl.load(chosen + start + lane, start + lane < routes, -1) == expert
        ranks = count + tl.cumsum(is_mine.to(tl.int32), 0)
        tl.store(order + first + ranks - 1, start + lane, is_mine)
        count = tl.max(ranks, 0)
    tl.store(counts + expert, count)


@triton.jit
def _sum_routes(
    routed: tl.tensor,
    chosen: tl.tensor,
    factors: tl.tensor,
    output: tl.tensor,
    experts: tl.constexpr,
    top_k: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """Adds up a row's weighted routes, without those that no expert here has computed."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _COLUMNS_PER_PROGRAM + tl.arange(0, _COLUMNS_PER_PROGRAM)
    total = tl.full([_COLUMNS_PER_PROGRAM], 0.0, tl.float32)
    for choice in tl.static_range(top_k):
        route = row * top_k + choice
        present = (column < size) & (tl.load(chosen + route) < experts)
        values = tl.load(routed + route * size + column, present, 0.0).to(tl.float32)
        total += values * tl.load(factors + route).to(tl.float32)
    tl.store(output + row * size + column, total.to(output.dtype.element_ty), column < size)


def sort_routes(top_k_index: torch.Tensor, experts: int) -> Routes:
    """Groups the routes by expert. Route `row * top_k + i` is the row's choice number `i`."""
    order = top_k_index.new_empty(top_k_index.numel(), dtype=torch.int32)
    counts = order.new_empty(experts)
    _sort_routes[(experts,)](top_k_index, order, counts, len(order))
    return Routes(order, counts)


def experts_on_all_ranks(layer: Any) -> int:
    return int(layer.num_experts) * (distributed.size() if layer._is_expert_parallel else 1)


def _gated(layer: Any, down: Weight, gate_up: torch.Tensor) -> Inputs:
    """Applies the layer's gate in one launch, or by its own code if the kernel does not know it."""
    if type(layer).__name__ == "GptOssExperts":
        return Gate(layer.alpha, layer.limit)(down, gate_up)
    is_silu = isinstance(getattr(layer, "act_fn", None), SiLUActivation | torch.nn.SiLU)
    if is_silu and type(layer)._apply_gate is moe._default_apply_gate:
        return Gate()(down, gate_up)
    return activations.inputs_for(down, layer._apply_gate(gate_up))


def apply_experts(
    layer: Any,
    hidden: torch.Tensor,  # [rows, hidden_size]
    top_k_index: torch.Tensor,  # [rows, top_k]
    top_k_weights: torch.Tensor,  # [rows, top_k]
) -> torch.Tensor:
    """Returns the weighted sum of each row's chosen experts, [rows, hidden_size].

    Where the experts are dealt out among ranks, an index past this rank's last is another rank's.
    """
    top_k_index = top_k_index.contiguous()
    gate_up, down = (Weight.of(layer, name) for name in EXPERT_WEIGHTS)
    experts = len(gate_up.values)
    routes = sort_routes(top_k_index, experts)
    tile = products.tile_for(triton.cdiv(len(routes.order), experts_on_all_ranks(layer)))
    inputs = activations.inputs_for(gate_up, hidden)
    inputs = _gated(layer, down, products.multiply_in_tiles(inputs, gate_up, tile, routes))
    routed = products.multiply_in_tiles(inputs, down, tile, routes)

    rows, top_k = top_k_index.shape
    output = routed.new_empty(rows, down.outputs)
    _sum_routes[rows, triton.cdiv(down.outputs, _COLUMNS_PER_PROGRAM.value)](
        routed, top_k_index, top_k_weights.contiguous(), output, experts, top_k, down.outputs
    )
    return output


moe.ExpertsInterface.register(FUSED_EXPERTS, apply_experts)
