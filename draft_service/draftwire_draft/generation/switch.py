"""The operator's switch for speculation."""

from __future__ import annotations

import logging
from pathlib import Path

from draftwire.watched import Watched
from draftwire_engine.errors import StartupError

logger = logging.getLogger(__name__)


class Switch:
    """Reads --speculation-file. A file reaches every replica through a ConfigMap, and survives restarts."""

    def __init__(self, path: str | None) -> None:
        self._was_on = True
        try:
            self._setting = Watched(lambda: self._read(Path(path)) if path else True)
        except (OSError, ValueError) as error:
            raise StartupError(f"--speculation-file: {error}") from error

    @property
    def is_on(self) -> bool:
        return self._setting.value

    def _read(self, path: Path) -> bool:
        word = path.read_text("utf-8-sig", "replace").strip().lower() if path.exists() else "on"
        if word not in ("on", "off"):
            raise ValueError(f"{path} must say on or off")
        is_on = word == "on"
        if is_on != self._was_on:
            logger.warning("Speculation is switched %s by %s.", word, path)
        self._was_on = is_on
        return is_on
