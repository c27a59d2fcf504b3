"""The quantizer through which transformers loads every quantised checkpoint.

transformers' own quantizers widen the weights, cannot shard them, or fetch kernels from the hub.
This one leaves the values as stored. It learns which layers are quantised from the names and types
of the checkpoint's tensors, so it needs no format's rules for matching layers.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from draftwire_engine import devices
from draftwire_engine.quantization import formats, layers, scales
from draftwire_engine.quantization.layers import QuantizedLinear
from draftwire_engine.quantization.weight import Format, Weight

_METHOD = "draftwire"
# Whatever its format calls them, a weight NAME gets its scales as NAME_scale.
_RENAMINGS = {
    "weight_packed": "weight",
    "weight_scale_inv": "weight_scale",
    "proj_blocks$": "proj",
    "proj_scales$": "proj_scale",
    "proj_scale_inv$": "proj_scale",
}
_COMPANIONS = ("_scale", "_zero_point")
# The types of quantised values, and of scales, by their names in safetensors.
_VALUE_TYPES = {"F8_E4M3": torch.float8_e4m3fn, "I32": torch.int32, "U8": torch.uint8}
_SCALE_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "U8": torch.uint8}
_INT4_PER_WORD = 8
_MXFP4_GROUP_SIZE = 32


@register_quantization_config(_METHOD)
class _Settings(QuantizationConfigMixin):
    def __init__(self, quant_method: Any, block: Sequence[int] | None = None) -> None:
        self.quant_method = quant_method
        self.block = block


def config_for_loading(config: Any) -> Any:
    """Returns a copy of the configuration that makes transformers use this quantizer, if any."""
    config = copy.deepcopy(config)
    if formats.quantization_config(config):
        config.quantization_config = {"quant_method": _METHOD, "block": formats.block_shape(config)}
    return config


class _Quantised(NamedTuple):
    """A weight that is stored in a quantised format."""

    layer: nn.Module
    name: str
    # As if unquantised, with the inputs last.
    shape: Sequence[int]


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: _Settings

    @property
    def is_trainable(self) -> bool:
        return False

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **arguments: Any) -> None:
        self._stored_types: dict[str, str] = {}
        for path in arguments["checkpoint_files"]:
            with safe_open(path, "pt") as file:
                keys = file.keys()
                self._stored_types |= {key: file.get_slice(key).get_dtype() for key in keys}
        if any(key.endswith("g_idx") for key in self._stored_types):
            raise ValueError("its 4-bit weights are grouped in activation order (g_idx)")
        # The shapes are known from the configuration.
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, r"\.weight_shape$"}

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        """Adds the conversions of scales, and prepares the layers that turn out to be quantised.

        This is the first call that knows how the checkpoint's names become the model's.
        """
        renamings = [WeightRenaming(source, target) for source, target in _RENAMINGS.items()]
        renamings += [step for step in weight_conversions if isinstance(step, WeightRenaming)]
        converters = [step for step in weight_conversions if isinstance(step, WeightConverter)]
        converters += [twin for step in converters for twin in _for_companions(step)]

        tensors = model.state_dict()
        types = {}
        for key, stored_type in self._stored_types.items():
            name, _ = rename_source_key(
                key, renamings, converters, model.base_model_prefix, tensors
            )
            types[name] = stored_type
        self._quantised = {
            name: _prepare(model, name, types)
            for name, parameter in list(model.named_parameters())
            if parameter.is_floating_point() and types.get(name) in _VALUE_TYPES
        }
        if not self._quantised:
            raise ValueError("its configuration says that it is quantised, but no weight is")
        return [*renamings, *converters]

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """Says which tensors may have any shape. `scales.from_stored` checks those."""
        return any(
            param_name.endswith(suffix) and param_name.removesuffix(suffix) in self._quantised
            for suffix in _COMPANIONS
        )

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        for full_name, (layer, name, shape) in self._quantised.items():
            try:
                weight = self._loaded_weight(layer, name, shape)
            except (RuntimeError, ValueError) as error:
                raise ValueError(f"the scales of {full_name} do not fit it: {error}") from error
            replace(weight, bias=Weight.of(layer, name).bias).assign_to(layer, name)
            if layers.is_experts(layer):
                layers.choose_experts_implementation([layer], layers.REFERENCE_EXPERTS)
        # The model keeps its quantizer, which must not keep layers that are replaced later.
        self._quantised = {}

    def _loaded_weight(self, layer: nn.Module, name: str, shape: Sequence[int]) -> Weight:
        stored = Weight.of(layer, name)
        block = self.quantization_config.block
        if stored.scales is None or not stored.scales.numel():
            raise ValueError("the checkpoint has none")
        if block and name == "gate_up_proj" and shape[-2] // 2 % block[0]:
            raise ValueError(f"the experts' width is not a multiple of {block[0]}")
        values = getattr(layer, name)
        weight = scales.from_stored(values, stored.scales, stored.zero_points, shape, block)
        is_fnuz = devices.architecture(weight.values.device) == formats.FNUZ_GPU
        return scales.as_fnuz(weight) if is_fnuz and weight.format is Format.FP8 else weight


def _for_companions(converter: Any) -> list[Any]:
    """Returns converters that stack the experts' scales and zero points, as `converter` their values."""
    sources = converter._original_source_patterns
    targets = converter._original_target_patterns
    if not targets[0].endswith(layers.EXPERT_WEIGHTS):
        return []
    return [
        converter.copy(
            [source + suffix for source in sources],
            [target + suffix for target in targets],
            operations=list(converter.operations),
        )
        for suffix in _COMPANIONS
    ]


def _prepare(model: Any, full_name: str, types: dict[str, str]) -> _Quantised:
    """Gives a layer empty tensors in the form of its stored weight, for transformers to fill."""
    path, _, name = full_name.rpartition(".")
    layer = model.get_submodule(path)
    shape = Weight.of(layer, name).values.shape
    dtype = _VALUE_TYPES[types[full_name]]
    if type(layer) is nn.Linear:
        layer = QuantizedLinear(layer)
        model.set_submodule(path, layer)
    elif not layers.is_gated_experts(layer) or layer.is_transposed != (dtype == torch.uint8):
        raise ValueError(f"{full_name} is quantised, which a {type(layer).__name__} cannot be")

    *leading, inputs = shape
    stored_shape = {
        torch.float8_e4m3fn: shape,
        torch.int32: (*leading, inputs // _INT4_PER_WORD),
        torch.uint8: (*leading, inputs // _MXFP4_GROUP_SIZE, _MXFP4_GROUP_SIZE // 2),
    }[dtype]
    scale_type = _SCALE_TYPES.get(types.get(f"{full_name}_scale", ""), torch.float32)
    is_asymmetric = dtype == torch.int32 and f"{full_name}_zero_point" in types
    # Scales and zero points are buffers, so that each rank loads them whole.
    with torch.device("meta"):
        Weight(
            values=torch.empty(stored_shape, dtype=dtype),
            scales=torch.empty(0, dtype=scale_type),
            zero_points=torch.empty(0, dtype=torch.int32) if is_asymmetric else None,
        ).assign_to(layer, name)
    # Otherwise transformers would try to fill the new tensors with random numbers.
    layer._is_hf_initialized = True
    return _Quantised(layer, name, shape)
