"""The commands, as real processes."""

import ctypes
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import click
import psutil
import pytest
from click.testing import CliRunner

from draftwire import transport
from draftwire_accept import build
from draftwire_cli.main import main
from draftwire_cli.pair import free_address
from draftwire_cli.terminal import printable
from draftwire_engine import diagnostics
from draftwire_serving.listener import GENERATION_SERVICE, health_of
from draftwire_serving.settings import byte_size
from tests.support.programs import require, require_program
from tests.support.tiny import PROMPT, text_of

COMMAND = [sys.executable, "-m", "draftwire_cli"]


@contextmanager
def serving(target, draft):
    address = free_address()
    environment = {**os.environ, "DRAFTWIRE_LISTEN": address, "DRAFTWIRE_DRAFT_MODEL": draft}
    with subprocess.Popen(
        [*COMMAND, "serve", "--target-model", target], env=environment
    ) as process:
        try:
            with transport.channel(address) as channel:
                while not health_of(channel, GENERATION_SERVICE):
                    with pytest.raises(subprocess.TimeoutExpired):
                        process.wait(0.2)
            yield process, address, psutil.Process(process.pid).children()
        finally:
            process.terminate()


def generate(address, *arguments, **options):
    return CliRunner().invoke(main, ["generate", "--address", address, *arguments], **options)


def test_serve_runs_two_processes_that_answer_generate_and_stop_on_sigterm(
    target, good_draft, oracle
):
    truth = oracle.generate(PROMPT, 12, temperature=0.7, seed=3, ignore_eos=True, logit_bias={9: 2})
    options = [
        "--raw",
        "--max-tokens=12",
        "--temperature=0.7",
        "--seed=3",
        "--ignore-eos",
        "--logit-bias=9=2",
    ]
    with serving(target, good_draft) as (process, address, children):
        assert len(children) == 2
        # The verifier forks its engine first. Nothing forks once gRPC has started.
        assert sorted(len(child.children(recursive=True)) for child in children) == [0, 1]
        assert (
            generate(address, *options, "-", input=text_of(PROMPT)).output == text_of(truth) + "\n"
        )
        lines = generate(
            address, "--json", "--system=Be brief", "--max-tokens=2", "--top-logprobs=1", "Hi"
        ).output
        assert json.loads(lines.splitlines()[-1])["finish"]["prompt_tokens"] == 37
        refused = generate(address, "--top-p=3", "Hi")
        assert (refused.exit_code, "INVALID_ARGUMENT: sampling.top_p" in refused.output) == (
            1,
            True,
        )
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
    assert not any(child.is_running() for child in children)
    assert "running and ready?" in generate(address, "Hi").output


def test_the_services_stop_when_serve_is_killed(target, good_draft):
    with serving(target, good_draft) as (process, _, children):
        process.kill()
        _, alive = psutil.wait_procs(children, timeout=30)
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


def test_serve_ends_with_the_reason_when_a_service_cannot_start(tmp_path):
    command = [*COMMAND, "serve", "--target-model", tmp_path, "--listen", free_address()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert f"{tmp_path} has no config.json" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_demo_colours_tokens_and_compares_both_ways(target, good_draft):
    command = [
        *COMMAND,
        "demo",
        "--target-model",
        target,
        "--draft-model",
        good_draft,
        "--prompt",
        "[bold]Hi",
    ]
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        env={**os.environ, "FORCE_COLOR": "1", "TERM": "xterm"},
    )
    assert result.returncode == 0, result.stderr
    for expected in (
        "[bold]Hi",
        "\x1b[32m",
        "\x1b[1;35m",
        "tokens/s",
        "the speed of plain",
        "The two texts are the same.",
    ):
        assert expected in result.stdout


def test_the_client_and_the_command_do_not_import_torch():
    script = (
        "import sys, draftwire, draftwire_cli.main; print([m for m in sys.modules if m == 'torch'])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_every_flag_has_a_variable_and_help():
    options = [
        p
        for command in main.commands.values()
        for p in command.params
        if isinstance(p, click.Option)
    ]
    assert len(options) > 50
    for option in options:
        assert option.envvar == "DRAFTWIRE_" + option.opts[0][2:].upper().replace("-", "_")
        assert option.help


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["verifier", "--target-model=m", "--cache-size=lots"], "not a size"),
        (["verifier", "--target-model=m", "--listen=50051"], "not HOST:PORT"),
        (["verifier", "--target-model=m", "--max-wait=nan"], "not a number of seconds"),
        (["verifier", "--target-model=m", "--max-batch-rows=4"], "at least --max-running"),
        (["draft", "--verifier-address=127.0.0.1:1,other"], "'other' is not HOST:PORT"),
        (["draft", "--listen=127.0.0.1:1,127.0.0.1:2"], "not HOST:PORT"),
        (["draft", "--stall-timeout=0"], "at least 0.2 seconds"),
        (["draft", f"--tls-cert={__file__}"], "go together"),
        (["generate", f"--tls-ca={__file__}", "a"], "holds no PEM certificate"),
        (["generate", "--request-id=a b", "a"], "request_id"),
        (["draft", "--draft-threads=2"], "--draft-threads needs --draft-model"),
        (["generate", "--top-logprobs=1", "a"], "needs --json"),
        (["generate", "--seed=-1", "a"], "seed"),
    ],
)
def test_bad_flags_are_refused_before_anything_starts(arguments, complaint):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code != 0
    assert complaint in result.output


def test_sizes():
    assert [byte_size(text) for text in ("4096", "1.5 KiB", "2GB", "1Gi")] == [
        4096,
        1536,
        2 * 10**9,
        2**30,
    ]


def test_generated_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\r\tb\n") == "a\\x1b[2J\\x0d\tb\n"


@pytest.mark.parametrize(
    ("kernels", "status", "word"), [("baseline", 0, "passed"), ("torch", 1, "OFF")]
)
def test_doctor_prints_the_checks_and_timings(monkeypatch, kernels, status, word):
    require_program("g++")
    monkeypatch.setattr(
        diagnostics, "acceptance_jobs", partial(diagnostics.acceptance_jobs, vocabulary=500)
    )
    monkeypatch.setattr("draftwire_cli.process.prepare", lambda level: None)
    result = CliRunner().invoke(
        main, ["doctor", "--device=cpu"], env={"DRAFTWIRE_CPU_KERNELS": kernels}
    )
    assert result.exit_code == status, result.output
    for line in (
        "ROCm",
        rf"kernels +{word}",
        r"pass of 8 +[\d.]+ ms",
        r"acceptance in torch +[\d.]+ ms",
    ):
        assert re.search(line, result.output)


def test_the_extension_is_rebuilt_by_a_command(monkeypatch, tmp_path):
    require(build.find_compiler("cuda"), "nvcc is not installed")
    monkeypatch.setattr(build, "build", partial(build.build, folder=tmp_path))
    assert CliRunner().invoke(main, ["build-extension", "--arch=sm_90"]).exit_code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["libaccept_cuda.so"]
    assert ctypes.CDLL(str(tmp_path / "libaccept_cuda.so")).dw_scratch_bytes(1) > 0
    assert "must begin with" in CliRunner().invoke(main, ["build-extension", "--arch=mi300"]).output
