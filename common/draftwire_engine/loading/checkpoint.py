"""Finds a model's files, and reads what they say without loading the weights."""

from __future__ import annotations

import glob
import hashlib
import json
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoTokenizer
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from draftwire_engine.errors import StartupError
from draftwire_engine.loading import configuration, hub, weights
from draftwire_engine.loading.support import check_config
from draftwire_engine.quantization import formats

logger = logging.getLogger(__name__)

_ADAPTER_CONFIG = "adapter_config.json"
# Some multimodal checkpoints have their chat template only in this file of their processor.
_PROCESSOR_TEMPLATE = "chat_template.json"
# If the repository has one of these, the output depends on it.
_NEEDED_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
# A tokenizer is built from one of these.
_VOCABULARY_FILES = ("token*", "vocab*", "tekken.json", "*.model")
# Only some checkpoints use these, so a cache that transformers filled may lack them.
_OPTIONAL_FILES = (
    *_VOCABULARY_FILES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    _ADAPTER_CONFIG,
    _PROCESSOR_TEMPLATE,
)
_CODE = "*.py"
# The files that hold or list the weights, in the order in which transformers looks for them.
_WEIGHT_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_GGUF_ADVICE = "GGUF is not supported; use the safetensors checkpoint that it was made from"


def _adapter_base(folder: Path) -> str:
    """Returns the name of the model that the folder's LoRA adapter was trained on."""
    with suppress(KeyError, OSError, TypeError, ValueError):
        if base := json.loads((folder / _ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]:
            return str(base)
    return "another model"


def _incomplete(name: str, folder: Path, missing: str) -> StartupError:
    """Returns the error for a checkpoint that lacks something, and says what it is instead."""
    files = hub.file_names(name, folder)
    if files.isdisjoint(_WEIGHT_ENTRIES):
        if _ADAPTER_CONFIG in files:
            return StartupError(
                f"{name} is a LoRA adapter for {_adapter_base(folder)}: merge it first, with "
                "PEFT's merge_and_unload()"
            )
        if any(file.lower().endswith(".gguf") for file in files):
            return StartupError(f"{name}: {_GGUF_ADVICE}")
        if "params.json" in files:
            return StartupError(
                f"{name} is in Mistral's or Meta's own format; use its transformers version"
            )
        # It may be a trainer's output folder, or a model's folder in the hub's cache.
        if inner := [*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")]:
            return StartupError(f"{name} has no {missing}; did you mean {max(inner).parent}?")
    return StartupError(f"{name} has no {missing}")


def _check_name(name: str, revision: str | None) -> None:
    """Refuses a name that cannot lead to a checkpoint."""
    if Path(name).is_dir():
        if revision:
            raise StartupError(f"{name} is a folder, so it has no revision {revision}")
    elif name.lower().endswith(".gguf") or "gguf:" in name.lower():
        # The second form is llama.cpp's, as in "OWNER/MODEL-GGUF:Q4_K_M".
        raise StartupError(f"{name}: {_GGUF_ADVICE}")
    elif Path(name).is_file():
        raise StartupError(f"{name} is a file; give the folder that holds the whole checkpoint")


def _merged(original: Any, changes: Any) -> Any:
    """Applies `changes`, merging nested objects and replacing all other values."""
    if not (isinstance(original, dict) and isinstance(changes, dict)):
        return changes
    return original | {key: _merged(original.get(key), value) for key, value in changes.items()}


@dataclass(frozen=True)
class Checkpoint:
    """A model's configuration and files. The weights download only when they are first needed."""

    name: str
    folder: Path
    # For a multimodal checkpoint, this is the configuration of its language model.
    config: Any
    trust_remote_code: bool = False
    allow_pickle: bool = False
    # The JSON object that was merged into `config`, with sorted keys.
    overrides: str = ""
    is_multimodal: bool = False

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
        _check_name(name, revision)
        optional = (*_OPTIONAL_FILES, _CODE) if trust_remote_code else _OPTIONAL_FILES
        folder = hub.fetch(name, revision, _NEEDED_FILES, optional)
        if not (folder / "config.json").is_file():
            raise _incomplete(name, folder, "config.json")
        try:
            config = configuration.read_config(folder, trust_remote_code=trust_remote_code)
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
        return cls(
            name,
            folder,
            configuration.language_model_config(config),
            trust_remote_code,
            allow_pickle,
            is_multimodal=configuration.is_multimodal(config),
        )

    def overridden(self, overrides: str) -> Checkpoint:
        """Returns the checkpoint with the JSON object `overrides` merged into its configuration."""
        try:
            changes = json.loads(overrides)
            canonical = json.dumps(changes, sort_keys=True)
            if self.is_multimodal:
                # The language model's settings may be nested, as they are in config.json.
                changes |= changes.pop("text_config", {})
            if unknown := [
                key
                for key in changes
                if key not in self.config.to_dict() and not hasattr(self.config, key)
            ]:
                raise ValueError(f"a {self.config.model_type} configuration has no {unknown[0]}")
            config = type(self.config).from_dict(_merged(self.config.to_dict(), changes))
        except Exception as error:  # Each configuration's validation has different error types.
            raise StartupError(f"--config-overrides: {error}") from error
        if not self.trust_remote_code:
            check_config(self.name, config)
        return replace(self, config=config, overrides=canonical)

    @property
    def revision(self) -> str | None:
        """The commit that was fetched, after which the hub names its folder. None for a local one."""
        return None if Path(self.name).is_dir() else self.folder.name

    @cached_property
    def weight_files(self) -> list[Path]:
        """The files that transformers will load. They download on first use, from the same commit."""
        files = hub.file_names(self.name, self.folder)
        entry = getattr(self.config, "transformers_weights", None)
        entry = entry or next((name for name in _WEIGHT_ENTRIES if name in files), None)
        if entry is None:
            raise _incomplete(self.name, self.folder, " or ".join(_WEIGHT_ENTRIES[:2]))
        if f"{entry}.index.json" in files:
            logger.warning(
                "%s has both %s and an index of shards. The shards are not used.", self.name, entry
            )
        names = [entry]
        if entry.endswith(".index.json"):
            names = weights.shard_names(*self._fetch([entry]))
        if not (self.allow_pickle or all(name.endswith(".safetensors") for name in names)):
            raise StartupError(
                f"{self.name} has no safetensors weights; pickled weights need --allow-pickle"
            )
        return self._fetch(names)

    def _fetch(self, names: list[str]) -> list[Path]:
        hub.fetch(self.name, self.revision, list(map(glob.escape, names)))
        paths = [self.folder / name for name in names]
        if missing := [path.name for path in paths if not path.is_file()]:
            raise StartupError(f"{self.name} lacks the weight file {missing[0]}")
        return paths

    @cached_property
    def stored_tensors(self) -> list[weights.StoredTensor]:
        tensors = [tensor for path in self.weight_files for tensor in weights.stored_tensors(path)]
        return [tensor for tensor in tensors if not self.is_tower_key(tensor.key)]

    def is_tower_key(self, key: str) -> bool:
        """Says whether a weight is for images or audio, and so is not loaded."""
        return self.is_multimodal and configuration.is_tower_key(key)

    @property
    def key_mapping(self) -> dict[str, str] | None:
        """The rules that rename the stored weights to the served model's, if it needs any."""
        return configuration.LANGUAGE_MODEL_KEYS if self.is_multimodal else None

    def stored_dtype(self) -> torch.dtype:
        """Returns the type that holds most of the weights' bytes. config.json can be wrong."""
        if formats.is_fp8(self.config):
            # FP8 products come out in this type, so it serves for all that is not 8-bit.
            return torch.bfloat16
        return weights.dominant_dtype(self.stored_tensors)

    def warn_of_surprises(self) -> None:
        """Warns if the checkpoint can be served, but is probably not what the user meant."""
        files = hub.file_names(self.name, self.folder)
        if self.is_multimodal:
            logger.info("%s is multimodal. It is served for text, without its towers.", self.name)
        if _ADAPTER_CONFIG in files:
            logger.warning(
                "%s has a LoRA adapter beside its weights, and the adapter is not applied. Unless "
                "it has been merged into them, the base model will answer.",
                self.name,
            )
        # sentence-transformers writes modules.json, and a class such as `Qwen3Model` has no head.
        headless = type(self.config).__name__.replace("Config", "Model")
        if "modules.json" in files or headless in (self.config.architectures or ()):
            logger.warning(
                "%s was saved as an embedding model, so its text may make no sense.", self.name
            )

    @contextmanager
    def folder_without_adapter(self) -> Iterator[Path]:
        """Yields the folder to load from. If PEFT is installed, transformers applies any adapter."""
        if not (self.folder / _ADAPTER_CONFIG).exists():
            yield self.folder
            return
        with TemporaryDirectory() as links:
            for path in self.folder.absolute().iterdir():
                if path.name != _ADAPTER_CONFIG:
                    Path(links, path.name).symlink_to(path)
            yield Path(links)

    def weights_digest(self) -> str:
        """Returns a hash of the configuration, its overrides, any remote code, and the weights."""
        with ThreadPoolExecutor() as pool:
            code = sorted(self.folder.glob(_CODE)) if self.trust_remote_code else []
            digests = pool.map(hub.sha256, [self.folder / "config.json", *code, *self.weight_files])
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

    def eos_token_ids(self, tokenizer: Any, vocab_size: int) -> list[int]:
        """Returns the ids that end a reply: those that the model states, and the tokenizer's.

        A chat fine-tune often keeps its base model's id, and has its own only in the tokenizer.
        """
        stated = self.generation_config().get("eos_token_id")
        if stated is None:
            stated = getattr(self.config.get_text_config(), "eos_token_id", None)
        ids = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
        ids = [token_id for token_id in ids if token_id is not None]
        if not all(isinstance(token_id, int) for token_id in ids):
            raise StartupError(f"the eos_token_id of {self.name} must hold ids, and is {stated!r}")
        # The model can never produce an id outside its vocabulary, such as the placeholder -1.
        return [token_id for token_id in dict.fromkeys(ids) if 0 <= token_id < vocab_size]

    def tokenizer(self) -> Any:
        """Loads the checkpoint's tokenizer, which must be a fast one."""
        if not any(any(self.folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
            raise _incomplete(self.name, self.folder, "tokenizer files")
        try:
            # Some of Mistral's tokenizer.json files split text wrongly. transformers knows which.
            tokenizer = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=self.trust_remote_code, fix_mistral_regex=True
            )
            template_file = self.folder / _PROCESSOR_TEMPLATE
            if not tokenizer.chat_template and template_file.is_file():
                tokenizer.chat_template = json.loads(template_file.read_bytes())["chat_template"]
        except Exception as error:
            raise StartupError(f"the tokenizer of {self.name} does not load: {error}") from error
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise StartupError(f"the tokenizer of {self.name} has no tokenizer.json form")
        return tokenizer
