"""Finds a model's files, and reads what they say without loading the weights."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from draftwire_engine.errors import StartupError
from draftwire_engine.loading.support import check_config

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
_WEIGHTS = "model*.safetensors"
_PICKLES = "pytorch_model*.bin"
_CODE = "*.py"
_HALF_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def _fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Returns the model's folder. For a hub name, it first downloads the files that match."""
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )
    except Exception as error:  # The hub raises its errors, its HTTP client's, and ValueError.
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"{name} is not a folder, and did not download: {cause}") from error


def _stored_types(path: Path) -> set[str]:
    """Returns the data types in a weight file, as safetensors names them."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
        names = {dtype: name for name, dtype in _HALF_TYPES.items()}
        tensors = torch.load(path, "meta", weights_only=True).values()
        return {names.get(tensor.dtype, "F32") for tensor in tensors if tensor.is_floating_point()}
    except (EOFError, OSError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise StartupError(f"{path} cannot be read: {error}") from error


def _merged(original: Any, changes: Any) -> Any:
    """Applies `changes`, merging nested objects and replacing all other values."""
    if not (isinstance(original, dict) and isinstance(changes, dict)):
        return changes
    return original | {key: _merged(original.get(key), value) for key, value in changes.items()}


def _sha256(path: Path) -> str:
    stored = path.resolve()
    # The hub's cache names a large file by this very hash, so the file need not be read.
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):
        return stored.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    """A model's configuration and files. The weights download only when they are first needed."""

    name: str
    folder: Path
    config: Any
    trust_remote_code: bool = False
    allow_pickle: bool = False
    # The JSON object that was merged into `config`, with sorted keys.
    overrides: str = ""

    @classmethod
    def find(
        cls,
        name: str,
        revision: str | None = None,
        *,
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
    ) -> Checkpoint:
        """Opens a folder or a Hugging Face name, and refuses a model that the engine cannot run."""
        if revision and Path(name).is_dir():
            raise StartupError(f"{name} is a folder, so it has no revision {revision}")
        folder = _fetch(
            name, revision, [*_SMALL_FILES, _CODE] if trust_remote_code else _SMALL_FILES
        )
        if not (folder / "config.json").is_file():
            raise StartupError(f"{name} has no config.json")
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            remote = getattr(config, "auto_map", {}).get("AutoModelForCausalLM")
            remote_class = None
            if remote and trust_remote_code:
                remote_class = get_class_from_dynamic_module(remote, folder)
        except Exception as error:
            # transformers gives this refusal no error type of its own.
            if "trust_remote_code" in str(error):
                raise StartupError(
                    f"{name} has code of its own, which needs --trust-remote-code"
                ) from error
            raise StartupError(f"the config.json of {name} cannot be used: {error}") from error
        check_config(name, config, remote_class)
        return cls(name, folder, config, trust_remote_code, allow_pickle)

    def overridden(self, overrides: str) -> Checkpoint:
        """Returns the checkpoint with the JSON object `overrides` merged into its configuration."""
        try:
            changes = json.loads(overrides)
            if unknown := [key for key in changes if not hasattr(self.config, key)]:
                raise ValueError(f"a {self.config.model_type} configuration has no {unknown[0]}")
            config = type(self.config).from_dict(_merged(self.config.to_dict(), changes))
        except Exception as error:  # Each configuration's validation has different error types.
            raise StartupError(f"--config-overrides: {error}") from error
        if not self.trust_remote_code:
            check_config(self.name, config)
        return replace(self, config=config, overrides=json.dumps(changes, sort_keys=True))

    @property
    def revision(self) -> str | None:
        """The commit that was fetched, after which the hub names its folder. None for a local one."""
        return None if Path(self.name).is_dir() else self.folder.name

    @cached_property
    def weight_files(self) -> list[Path]:
        """The weight files. They download on first use, from the configuration's commit."""
        patterns = [_WEIGHTS, _PICKLES] if self.allow_pickle else [_WEIGHTS]
        for pattern in patterns:
            if files := sorted(_fetch(self.name, self.revision, [pattern]).glob(pattern)):
                return files
        if self.allow_pickle:
            raise StartupError(f"{self.name} has no {_WEIGHTS} and no {_PICKLES}")
        raise StartupError(f"{self.name} has no {_WEIGHTS}; pickled weights need --allow-pickle")

    def stored_dtype(self) -> torch.dtype:
        """Returns the narrowest type that holds every weight exactly. config.json can be wrong."""
        if getattr(self.config, "quantization_config", None):
            # FP8 products come out in this type, so it serves for all that is not 8-bit.
            return torch.bfloat16
        found = {name for path in self.weight_files for name in _stored_types(path)}
        floating = {name for name in found if name.startswith(("F", "BF"))}
        if len(floating) != 1:
            return torch.float32
        return _HALF_TYPES.get(floating.pop(), torch.float32)

    def weights_digest(self) -> str:
        """Returns a hash of the configuration, its overrides, any remote code, and the weights."""
        with ThreadPoolExecutor() as pool:
            code = sorted(self.folder.glob(_CODE)) if self.trust_remote_code else []
            digests = pool.map(_sha256, [self.folder / "config.json", *code, *self.weight_files])
            return hashlib.sha256("".join((*digests, self.overrides)).encode()).hexdigest()

    def generation_config(self) -> dict[str, Any]:
        """Returns the values in generation_config.json, without transformers' defaults."""
        path = self.folder / "generation_config.json"
        if not path.is_file():
            return {}
        try:
            return {k: v for k, v in json.loads(path.read_bytes()).items() if v is not None}
        except (AttributeError, ValueError) as error:
            raise StartupError(f"{path} is not a JSON object: {error}") from error

    def tokenizer(self) -> Any:
        """Loads the checkpoint's tokenizer, which must be a fast one."""
        if not any(self.folder.glob("token*")) and not any(self.folder.glob("vocab*")):
            raise StartupError(f"{self.name} has no tokenizer files")
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=self.trust_remote_code
            )
        except Exception as error:
            raise StartupError(f"the tokenizer of {self.name} does not load: {error}") from error
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise StartupError(f"the tokenizer of {self.name} has no tokenizer.json form")
        return tokenizer
