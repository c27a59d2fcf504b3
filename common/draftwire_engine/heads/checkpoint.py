"""Finds a draft head, detects its kind, and refuses one that does not fit, before any weights load."""

from __future__ import annotations

import abc
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from draftwire_engine.errors import StartupError, UnsupportedFeatureError
from draftwire_engine.heads.dflash import DFlashConfig, DFlashHead
from draftwire_engine.heads.eagle3 import Eagle3Config, Eagle3Head
from draftwire_engine.heads.modules import Head
from draftwire_engine.heads.mtp import MtpHead, MtpLayout
from draftwire_engine.heads.tensors import TensorFiles, is_scale
from draftwire_engine.loading import hub
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.taps import FINAL

MTP = "mtp"
"""The name that stands for the MTP layer in the target's own checkpoint."""

EMBEDDING = "embed_tokens.weight"
OUTPUT_HEAD = "lm_head.weight"

_KINDS = {"eagle3": "EAGLE-3", "dflash": "DFlash", "dspark": "DSpark"}
# Tensors that are not weights, or that only training uses.
_NOT_LOADED = ("d2t", "t2d", "inv_freq", "verifier_lm_head.weight", "verifier_norm.weight")


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Turns a reason against the head called `name` into the error that stops the start."""
    try:
        yield
    except UnsupportedFeatureError as error:
        raise StartupError(f"--draft-head {name} cannot be used: {error}") from error


class HeadCheckpoint(abc.ABC):
    """A draft head's files, which are known to fit one target."""

    kind: str
    taps: tuple[int, ...]
    # How many tokens past its own position a cache entry depends on.
    lookahead = 1
    # The target's id for each of the head's logits, if the head has a smaller vocabulary.
    target_ids: torch.Tensor | None = None

    def __init__(self, name: str, target: Checkpoint, files: Checkpoint) -> None:
        self.name = name
        self.files = files
        self.target_config = target.config.get_text_config()
        self._target = target

    @abc.abstractmethod
    def load(self, dtype: torch.dtype, shared: Mapping[str, torch.Tensor]) -> Head:
        """Returns the head with its weights. `shared` has those that the target holds in memory."""

    @cached_property
    def _target_tensors(self) -> TensorFiles:
        quantization = getattr(self._target.config, "quantization_config", None) or {}
        return TensorFiles(self._target.weight_files, quantization.get("weight_block_size"))

    def _borrow(
        self, names: Sequence[str], shared: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Returns the target's embedding or output head under each of `names`, in its own type."""
        borrowed = {}
        for name in names:
            weight = shared.get(name)
            if weight is None:
                weight = self._target_tensors.read_weight(self._name_in_target(name))
            if name == OUTPUT_HEAD and self.target_ids is not None:
                weight = weight[self.target_ids]
            borrowed[name] = weight
        return borrowed

    def _name_in_target(self, name: str) -> str:
        shapes = self._target_tensors.shapes
        shape = (self.target_config.vocab_size, self.target_config.hidden_size)
        # A target with tied weights stores only its embedding.
        for ending in (name, EMBEDDING):
            if found := [key for key in shapes if key.endswith(ending) and shapes[key] == shape]:
                return min(found, key=len)
        raise UnsupportedFeatureError(f"it borrows {name}, which the target does not have")


class _MtpCheckpoint(HeadCheckpoint):
    kind = "MTP"
    taps = (FINAL,)

    def __init__(self, target: Checkpoint) -> None:
        super().__init__(MTP, target, target)
        self._layout = MtpLayout.of(self.target_config)
        for name in (
            *self._layout.outer_names,
            f"{self._layout.layer_prefix}input_layernorm.weight",
        ):
            if name not in self._target_tensors.shapes:
                raise UnsupportedFeatureError(f"{target.name} has no MTP layer: it lacks {name}")

    def load(self, dtype: torch.dtype, shared: Mapping[str, torch.Tensor]) -> Head:
        layout = self._layout
        stored = self._target_tensors
        names = [name for name in stored.shapes if layout.is_in_layer(name) and not is_scale(name)]
        # transformers casts the layer's own tensors, and keeps a router's bias in float32.
        tensors = {name: stored.read_weight(name) for name in names}
        tensors |= {name: stored.read_weight(name, dtype) for name in layout.outer_names}
        head = MtpHead(self.target_config, layout, tensors, dtype)
        borrowed = self._borrow((EMBEDDING, OUTPUT_HEAD), shared)
        head.load_state_dict(borrowed, strict=False, assign=True)
        return head


class _SeparateCheckpoint(HeadCheckpoint):
    """A head that is published apart from its target."""

    def __init__(
        self, target: Checkpoint, files: Checkpoint, fields: dict[str, Any], taps: Sequence[int]
    ) -> None:
        super().__init__(files.name, target, files)
        self.kind = _kind_of(fields)
        self._config = self._read_config(fields)
        self.taps = tuple(taps) or self._config.taps
        self._config = replace(self._config, taps=self.taps)
        self.lookahead = int(isinstance(self._config, Eagle3Config))
        self._check_target(fields)
        self._stored = TensorFiles(files.weight_files)
        # The first layout calls its only layer "midlayer".
        self._stored_names = {
            name.replace("midlayer.", "layers.0."): name
            for name in self._stored.shapes
            if not name.endswith(_NOT_LOADED)
        }
        self._borrowed = [
            name for name in (EMBEDDING, OUTPUT_HEAD) if name not in self._stored_names
        ]
        self._check_tensors()
        self.target_ids = self._read_target_ids()

    def _read_config(self, fields: dict[str, Any]) -> Eagle3Config | DFlashConfig:
        if "spec_config" in fields:
            raise UnsupportedFeatureError(
                "its options are in spec_config, which is not implemented"
            )
        try:
            if self.kind == "EAGLE-3":
                return Eagle3Config.read(fields, self.target_config.num_hidden_layers)
            return DFlashConfig.read(fields, is_dspark=self.kind == "DSpark")
        except UnsupportedFeatureError:
            raise
        except Exception as error:  # transformers' validation has several error types.
            raise UnsupportedFeatureError(f"its config.json is not valid: {error}") from error

    def _without_weights(self) -> Head:
        width = self.target_config.hidden_size
        with torch.device("meta"):
            if isinstance(self._config, Eagle3Config):
                return Eagle3Head(self._config, width)
            return DFlashHead(self._config, width)

    def _check_target(self, fields: dict[str, Any]) -> None:
        target = self.target_config
        stated = {
            "vocab_size": self._config.layer.vocab_size,
            "hidden_size": fields.get("target_hidden_size") or self._config.layer.hidden_size,
            "num_hidden_layers": fields.get("num_target_layers") or target.num_hidden_layers,
        }
        for name, value in stated.items():
            if value != getattr(target, name):
                raise UnsupportedFeatureError(
                    f"it is for a target whose {name} is {value}, and that of {self._target.name} "
                    f"is {getattr(target, name)}"
                )
        if not self.taps:
            raise UnsupportedFeatureError("it names no layers to read, so give --draft-head-taps")
        if not all(tap in range(target.num_hidden_layers + 1) for tap in self.taps):
            raise UnsupportedFeatureError(
                f"its taps are {list(self.taps)}, and the target has {target.num_hidden_layers} layers"
            )

    def _check_tensors(self) -> None:
        expected = {
            name: tuple(x.shape) for name, x in self._without_weights().state_dict().items()
        }
        if unknown := self._stored_names.keys() - expected.keys():
            raise UnsupportedFeatureError(
                f"it has the tensor {self._stored_names[min(unknown)]}, which is not implemented "
                f"for {self.kind} with these options"
            )
        for name, shape in expected.items():
            if name in self._borrowed:
                if shape[1] != self.target_config.hidden_size:
                    raise UnsupportedFeatureError(
                        f"it lacks {name}, and the target's is not as wide"
                    )
            elif name not in self._stored_names:
                raise UnsupportedFeatureError(f"it lacks the tensor {name}")
            elif (stored := self._stored.shapes[self._stored_names[name]]) != shape:
                raise UnsupportedFeatureError(
                    f"its {self._stored_names[name]} is {list(stored)}, but its options and "
                    f"{len(self.taps)} taps of this target need {list(shape)}"
                )

    def _read_target_ids(self) -> torch.Tensor | None:
        size = self._config.draft_vocab_size
        vocab_size = self.target_config.vocab_size
        if size == vocab_size:
            return None
        if self._stored.shapes.get("d2t") != (size,):
            raise UnsupportedFeatureError(
                f"it has {size} logits, and no d2t that maps them to tokens"
            )
        # d2t holds offsets, not ids.
        target_ids = torch.arange(size) + self._stored.read("d2t").long()
        if target_ids.min() < 0 or target_ids.max() >= vocab_size:
            raise UnsupportedFeatureError("its d2t leads outside the target's vocabulary")
        return target_ids

    def load(self, dtype: torch.dtype, shared: Mapping[str, torch.Tensor]) -> Head:
        tensors = {
            name: self._stored.read_weight(stored_name, dtype)
            for name, stored_name in self._stored_names.items()
        }
        head = self._without_weights()
        head.load_state_dict(tensors | self._borrow(self._borrowed, shared), assign=True)
        return head


def _kind_of(fields: Mapping[str, Any]) -> str:
    stated = fields.get("speculators_model_type") or str(*(fields.get("architectures") or ())[:1])
    # These two have the names of kinds that they are not.
    if not any(name in stated.lower() for name in ("dflash2", "peagle")):
        for key, kind in _KINDS.items():
            if key in stated.lower():
                return kind
        # The first EAGLE-3 heads call themselves Llama models.
        if "draft_vocab_size" in fields and "speculators_model_type" not in fields:
            return "EAGLE-3"
    raise UnsupportedFeatureError(
        f"it is a {stated or 'model of no stated architecture'}, and only EAGLE-3, DFlash and DSpark "
        "heads are implemented. A whole model goes in --draft-model"
    )


def _read_fields(files: Checkpoint) -> dict[str, Any]:
    try:
        return dict(json.loads((files.folder / "config.json").read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UnsupportedFeatureError(f"its config.json cannot be read: {error}") from error


def find_head(
    name: str, target: Checkpoint, revision: str | None = None, taps: Sequence[int] = ()
) -> HeadCheckpoint:
    """Opens `MTP`, a folder or a Hugging Face name. `taps` replaces those that the head states."""
    with refusing(name):
        if name == MTP:
            return _MtpCheckpoint(target)
        folder = hub.fetch(name, revision, ["config.json"])
        files = Checkpoint(name, folder, config=None, allow_pickle=target.allow_pickle)
        if revision and not files.revision:
            raise UnsupportedFeatureError(f"it is a folder, so it has no revision {revision}")
        return _SeparateCheckpoint(target, files, _read_fields(files), taps)
