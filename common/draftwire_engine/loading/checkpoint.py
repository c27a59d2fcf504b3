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
_WEIGHTS, _PICKLES, _CODE = "model*.safetensors", "pytorch_model*.bin", "*.py"
_HALF_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def _fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )
    except Exception as error:  # the hub raises its own, its HTTP client's, and ValueError
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"{name} is not a folder, and did not download: {cause}") from error


def _stored_types(path: Path) -> set[str]:
    """In safetensors' names."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
        names = {dtype: name for name, dtype in _HALF_TYPES.items()}
        tensors = torch.load(path, "meta", weights_only=True).values()
        return {names.get(tensor.dtype, "F32") for tensor in tensors if tensor.is_floating_point()}
    except (EOFError, OSError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise StartupError(f"{path} cannot be read: {error}") from error


def _merged(stated: Any, changes: Any) -> Any:
    if not (isinstance(stated, dict) and isinstance(changes, dict)):
        return changes
    return stated | {key: _merged(stated.get(key), value) for key, value in changes.items()}


def _sha256(path: Path) -> str:
    stored = path.resolve()
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):
        return stored.name  # the hub's cache names a large file by this very hash
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: Any
    trust_remote_code: bool = False
    allow_pickle: bool = False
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
        """Takes a folder or a Hugging Face name. Refuses a model before its weights download."""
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
            own_class = (
                get_class_from_dynamic_module(remote, folder)
                if remote and trust_remote_code
                else None
            )
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise StartupError(
                    f"{name} has code of its own, which needs --trust-remote-code"
                ) from error
            raise StartupError(f"the config.json of {name} cannot be used: {error}") from error
        check_config(name, config, own_class)
        return cls(name, folder, config, trust_remote_code, allow_pickle)

    def overridden(self, overrides: str) -> Checkpoint:
        """`overrides` is a JSON object. Its objects are merged into the configuration's."""
        try:
            changes, stated = json.loads(overrides), self.config.to_dict()
            if unknown := [key for key in changes if not hasattr(self.config, key)]:
                raise ValueError(f"a {self.config.model_type} configuration has no {unknown[0]}")
            config = type(self.config).from_dict(_merged(stated, changes))
        except Exception as error:  # a configuration's validation has error types of its own
            raise StartupError(f"--config-overrides: {error}") from error
        if not self.trust_remote_code:
            check_config(self.name, config)
        return replace(self, config=config, overrides=json.dumps(changes, sort_keys=True))

    @property
    def revision(self) -> str | None:
        """The commit that was fetched: the hub's cache names a folder by it."""
        return None if Path(self.name).is_dir() else self.folder.name

    @cached_property
    def weight_files(self) -> list[Path]:
        """Downloads them on first use, from the same commit."""
        for pattern in (_WEIGHTS, _PICKLES) if self.allow_pickle else (_WEIGHTS,):
            if files := sorted(_fetch(self.name, self.revision, [pattern]).glob(pattern)):
                return files
        if self.allow_pickle:
            raise StartupError(f"{self.name} has no {_WEIGHTS} and no {_PICKLES}")
        raise StartupError(f"{self.name} has no {_WEIGHTS}; pickled weights need --allow-pickle")

    def stored_dtype(self) -> torch.dtype:
        """The narrowest type that holds every weight exactly. config.json can be wrong about it."""
        if getattr(self.config, "quantization_config", None):
            return torch.bfloat16  # for all that is not 8-bit; FP8 products come out in it
        found = {name for path in self.weight_files for name in _stored_types(path)}
        floating = {name for name in found if name.startswith(("F", "BF"))}
        return (
            _HALF_TYPES.get(floating.pop(), torch.float32) if len(floating) == 1 else torch.float32
        )

    def weights_digest(self) -> str:
        with ThreadPoolExecutor() as pool:
            code = sorted(self.folder.glob(_CODE)) if self.trust_remote_code else []
            digests = pool.map(_sha256, [self.folder / "config.json", *code, *self.weight_files])
            return hashlib.sha256("".join((*digests, self.overrides)).encode()).hexdigest()

    def generation_config(self) -> dict[str, Any]:
        """Only the values that the checkpoint states, without transformers' own defaults."""
        path = self.folder / "generation_config.json"
        if not path.is_file():
            return {}
        try:
            return {k: v for k, v in json.loads(path.read_bytes()).items() if v is not None}
        except (AttributeError, ValueError) as error:
            raise StartupError(f"{path} is not a JSON object: {error}") from error

    def tokenizer(self) -> Any:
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
