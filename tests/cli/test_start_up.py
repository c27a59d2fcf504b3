"""The settings that came with vLLM's flags take effect, and mistakes are found before weights load."""

import json
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from draftwire import AsyncClient, Credentials
from draftwire_cli.main import main
from draftwire_cli.pair import free_address
from draftwire_cli.pairing import Pairing
from draftwire_engine.errors import StartupError
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_verifier.generation_defaults import generation_defaults
from draftwire_verifier.loading import load_target
from tests.support.services import draft_config, serve, verifier_config
from tests.support.tiny import PROMPT, TOKENS

GREEDY = {"temperature": 0, "ignore_eos": True}


async def test_a_pair_honours_the_depth_the_defaults_the_limits_and_the_keys(target, oracle):
    settings = {
        "max_draft_depth": 2,
        "prefix_caching": False,
        "max_model_len": "auto",
        "cache_size": 8 * 8192,
        "override_generation_config": '{"temperature": 0, "max_new_tokens": 31}',
        "extra_tokens": "first second",
        "verifier_token": "first",
    }
    prompt = PROMPT * 8
    async with (
        serve(target, target, **settings) as services,
        AsyncClient(services.draft.address, Credentials(token="second")) as client,
    ):
        for _ in range(2):
            reply = await client.generate(
                prompt, max_tokens=50, ignore_eos=True, max_draft_tokens=32
            )
            assert reply.token_ids == oracle.generate(prompt, 31, **GREEDY)
            # The draft is the target, so every pass after the first gives the most that it may.
            assert (reply.finish.target_passes, reply.finish.cached_tokens) == (11, 0)
        info = services.verifier.dispatcher.info
        assert info.context_length == info.cache_tokens == 128


@pytest.mark.parametrize(
    ("source", "overrides", "expected"),
    [
        ("auto", {}, (0, 5, 0)),
        ("vllm", {}, (1, 0, 0)),
        ("folder", {}, (0, 5, 9)),
        ("auto", {"temperature": 0.25, "max_new_tokens": 3}, (0.25, 5, 3)),
        ("auto", {"do_sample": True, "top_k": -1}, (0.5, 0, 0)),
    ],
)
def test_where_the_defaults_come_from(tmp_path, source, overrides, expected):
    stated = {"do_sample": False, "temperature": 0.5, "top_k": 5, "max_new_tokens": 9}
    (tmp_path / "generation_config.json").write_text(json.dumps(stated))
    config = verifier_config(
        "m",
        generation_config=str(tmp_path) if source == "folder" else source,
        override_generation_config=json.dumps(overrides),
    )
    folder = tmp_path / "elsewhere" if source == "folder" else tmp_path
    sampling, limit = generation_defaults(config, Checkpoint("m", folder, SimpleNamespace()))
    assert (sampling.temperature, sampling.top_k, limit) == expected


@pytest.fixture
def without_weights(target, tmp_path):
    """Any error but the one for its missing weights was found before they were needed."""
    ignore = shutil.ignore_patterns("*.safetensors")
    return str(shutil.copytree(target, tmp_path / "model", ignore=ignore))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"override_generation_config": '{"num_beams": 2}'}, "cannot set num_beams"),
        ({"override_generation_config": '{"top_p": 2}'}, "has a bad value: sampling.top_p"),
        ({"override_generation_config": '{"max_new_tokens": 0}'}, "max_new_tokens must be"),
        ({"max_model_len": "1m"}, "past the model's context"),
        ({"chat_template_kwargs": '{"messages": 1}'}, "--chat-template-kwargs: messages is not"),
        ({"draft_device": "tpu"}, "--draft-device tpu"),
        ({"draft_revision": "v2"}, "has no revision v2"),
        ({"quantization": "fp8"}, "--quantization fp8: .* is not quantised"),
        ({}, "has no model.safetensors"),
    ],
)
def test_a_mistake_is_found_before_the_weights_are_needed(
    without_weights, good_draft, settings, complaint
):
    draft = draft_config(good_draft, **settings)
    pairing = Pairing(draft, quantization=settings.get("quantization"))
    with pytest.raises(StartupError, match=complaint):
        load_target(verifier_config(without_weights, **settings), preflight=pairing.preflight)


def test_serve_logs_its_progress_and_refuses_a_wrong_draft_first(zoo, without_weights):
    swapped = zoo.model(tokens=[*TOKENS[:10], TOKENS[11], TOKENS[10], *TOKENS[12:]])
    host, port = free_address().split(":")
    flags = ["--host", host, "--port", port, "--seed=1", "--api-key=hush", "-sc.model", swapped]
    command = [sys.executable, "-m", "draftwire_cli", "serve", without_weights, *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 1
    for expected in (
        "--seed has no effect",
        "Starting the verifier of Draftwire",
        f"--http='{host}:{port}'",
        "Importing transformers took",
        "their tokenizers differ at 2 of 99 ids",
    ):
        assert expected in result.stderr
    assert "hush" not in result.stderr


def test_a_taken_port_and_a_bad_certificate_are_refused_before_a_service_starts(monkeypatch):
    monkeypatch.setattr("draftwire_cli.process.exit_on_signals", lambda: None)
    monkeypatch.setattr("draftwire_cli.process.prepare", lambda *_: None)
    monkeypatch.setattr("draftwire_cli.main.Pair", None)
    command = ["serve", "m", "--host=127.0.0.1", "--port"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert "--http: cannot listen" in CliRunner().invoke(main, [*command, port]).output
    bad_tls = CliRunner().invoke(main, [*command, port, "--ssl-certfile", __file__])
    assert "not a PEM certificate" in bad_tls.output
