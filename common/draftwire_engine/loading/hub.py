"""Finds a model's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import hashlib
import logging
import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from draftwire_engine.errors import StartupError

logger = logging.getLogger(__name__)

# How often a download is logged, where no terminal shows its progress bar.
_PROGRESS_SECONDS = 5.0
# The hub's name for the bar that counts the bytes written to disk.
_BYTES_BAR = "huggingface_hub.snapshot_download"


def fetch(
    name: str, revision: str | None, needed: Sequence[str], optional: Sequence[str] = ()
) -> Path:
    """Returns the model's folder. For a hub name, it first downloads the files that match.

    When the hub is out of reach, the cache may lack the `optional` files, but none that is `needed`.
    """
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(_download(name, revision, list(needed), list(optional)))
    except Exception as error:  # The hub raises its errors, its HTTP client's, and ValueError.
        cause = _explain(error, revision)
        raise StartupError(f"{name} is not a folder, and did not download: {cause}") from error


def _progress_bar(model: str) -> type[tqdm]:
    """Returns a class of progress bars that logs the download of `model` if its bar is hidden."""

    class LoggedBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
            self._is_logged = self.disable and kwargs.get("name") == _BYTES_BAR
            self._next_log = time.monotonic() + _PROGRESS_SECONDS
            # Several files download at once, each on a thread.
            self._counting = threading.Lock()

        def update(self, n: float | None = 1) -> None:
            if not self._is_logged:
                super().update(n)
                return
            with self._counting:
                self.n += n or 0
                if time.monotonic() >= self._next_log:
                    self._next_log = time.monotonic() + _PROGRESS_SECONDS
                    # The total covers only the files that have begun.
                    sizes = (self.n / 1e6, (self.total or 0) / 1e6)
                    logger.info("Downloading %s: %.0f of at least %.0f MB", model, *sizes)

    return LoggedBar


def _download(name: str, revision: str | None, needed: list[str], optional: list[str]) -> str:
    try:
        return snapshot_download(
            name,
            revision=revision,
            allow_patterns=needed + optional,
            tqdm_class=_progress_bar(name),
        )
    except errors.LocalEntryNotFoundError as unreachable:
        try:
            return snapshot_download(
                name, revision=revision, allow_patterns=needed, local_files_only=True
            )
        except errors.IncompleteSnapshotError:
            # This one names the files that are missing.
            raise
        except errors.LocalEntryNotFoundError:
            raise unreachable from unreachable.__cause__


def _explain(error: Exception, revision: str | None) -> str:
    """Returns why a download failed, and what to do about it."""
    match error:
        case errors.GatedRepoError():
            return "it is gated; accept its terms on its page, and set HF_TOKEN to that account's token"
        case errors.RepositoryNotFoundError():
            return "the hub has no such model; check the spelling, or set HF_TOKEN if it is private"
        case errors.RevisionNotFoundError():
            return f"it has no branch, tag or commit called {revision}"
        case errors.HfHubHTTPError() if error.response.status_code == 401:
            return "the hub refused the token; check HF_TOKEN"
        case errors.HFValidationError():
            return "no such path exists, and a hub name has the form OWNER/MODEL"
    return " ".join(str(error).split())


def file_names(name: str, folder: Path) -> set[str]:
    """Returns the names of all the model's files, even those that have not been downloaded."""
    if not Path(name).is_dir():
        # A cache that was filled by an older client, or by hand, has no list of files.
        with suppress(errors.CachedRepoTreeNotFoundError):
            return {file.path for file in get_cached_repo_tree(name, revision=folder.name)}
    return {path.name for path in folder.iterdir()}


def sha256(path: Path) -> str:
    """Returns a file's SHA-256, without reading the file if the hub's cache already names it so."""
    # Only the first link counts. A second leads to the shared store, which is named by Xet hashes.
    blob = path.readlink() if path.is_symlink() else path
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
