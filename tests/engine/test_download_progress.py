"""A download is logged where no terminal shows a progress bar."""

import logging
import re
from functools import partial

import huggingface_hub

from draftwire_engine.loading import hub
from tests.support.hub import Hub


def test_a_download_is_logged_and_a_cached_file_is_not(monkeypatch, tmp_path, caplog):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.safetensors").write_bytes(bytes(3_000_000))
    monkeypatch.setattr(hub, "_PROGRESS_SECONDS", 0)
    caplog.set_level(logging.INFO, hub.__name__)
    with Hub() as server:
        server.repositories["acme/model"] = tmp_path / "model"
        download = partial(
            huggingface_hub.snapshot_download,
            endpoint=server.url,
            token=False,
            cache_dir=tmp_path / "cache",
        )
        monkeypatch.setattr(hub, "snapshot_download", download)
        hub.fetch("acme/model", None, ["model.safetensors"])
        assert re.search("Downloading acme/model: 3 of at least 3 MB", caplog.text)
        caplog.clear()
        hub.fetch("acme/model", None, ["model.safetensors"])
    assert "Downloading" not in caplog.text
