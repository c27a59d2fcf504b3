"""`draftwire serve` takes vLLM's command line: each flag is honoured, noted or refused."""

import json
import logging
import os
import re
import shlex

import click
import pytest
from click.testing import CliRunner

from draftwire_cli.main import main, serve
from draftwire_cli.pair import pair_configs
from draftwire_cli.preflight import with_gpu_share
from draftwire_cli.vllm.command import translation_of
from draftwire_cli.vllm.table import FLAGS
from draftwire_engine.errors import StartupError
from draftwire_serving.config import VerifierConfig

FILE = __file__


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in os.environ:
        if name.startswith(("VLLM_", "DRAFTWIRE_")):
            monkeypatch.delenv(name)


def parsed(line):
    return serve.make_context("serve", shlex.split(line))


def changes(line, base="m"):
    """Returns the settings in which a command line differs from the bare one."""
    before = parsed(base).params
    params = parsed(f"{base} {line}").params
    pair_configs(params)
    return {name: value for name, value in params.items() if value != before[name]}


def notes(line):
    return translation_of(parsed(line)).notes


def test_model_brings_vllms_defaults_and_target_model_keeps_ours():
    ours = parsed("--target-model m").params
    assert (ours["http"], ours["max_queued"], notes("--target-model m")) == (None, 256, [])
    for line in ("m", "--model m", "--model=m"):
        assert parsed(line).params == ours | {"http": "0.0.0.0:8000", "max_queued": 1024}
    assert changes("--http 127.0.0.1:1 --max-queued 3") == {"http": "127.0.0.1:1", "max_queued": 3}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--revision v2", {"target_revision": "v2"}),
        ("-tp 2", {"tensor_parallel": 2}),
        ("--tensor_parallel_size=2 --tensor-parallel 2", {"tensor_parallel": 2}),
        ("--host 127.0.0.1 --port 8000", {"http": "127.0.0.1:8000"}),
        ("--host ::1", {"http": "[::1]:8000"}),
        ("--max-model-len 32k", {"max_model_len": 32_000}),
        ("--max-model-len 32K", {"max_model_len": 32_768}),
        ("--max-model-len 25.6k", {"max_model_len": 25_600}),
        ("--max-model-len -1", {"max_model_len": "auto"}),
        ("--gpu-memory-utilization 0.95", {"gpu_memory_utilization": 0.95}),
        ("--gpu-memory-utilization 0.9 --kv-cache-memory-bytes 1G", {"cache_size": 1 << 30}),
        ("--max-num-seqs 8", {"max_running": 8}),
        ("--max-num-seqs 1024", {"max_running": 1024, "max_streams": 2048}),
        ("--max-num-batched-tokens 8k", {"max_batch_rows": 8000}),
        ("--served-model-name a b --dtype half", {"served_model_name": "a,b", "dtype": "float16"}),
        ("--served-model-name a,b", {"served_model_name": "a,b"}),
        ("--api-key a b c", {"token": "a", "extra_tokens": "b c"}),
        (f"--ssl-certfile {FILE} --ssl-ca-certs {FILE}", {"tls_cert": FILE, "tls_key": FILE}),
        (
            f"--ssl-keyfile {os.__file__} --ssl-certfile {FILE} --ssl-ca-certs {FILE} --ssl-cert-reqs 2",
            {"tls_cert": FILE, "tls_key": os.__file__, "tls_client_ca": FILE},
        ),
        (
            "--hf-overrides.a.b=1 --hf-overrides.c d",
            {"config_overrides": '{"a": {"b": 1}, "c": "d"}'},
        ),
        ("--enforce-eager", {"graphs": False}),
        ("--no-enforce-eager --enable-prefix-caching", {}),
        ("--no-enable-prefix-caching", {"prefix_caching": False}),
        ("--default-chat-template-kwargs {}", {"chat_template_kwargs": "{}"}),
        ("--shutdown-timeout 3", {"grace_period": 3}),
        ("--enable-auto-tool-choice --tool-call-parser llama3_json", {"tool_format": "llama3"}),
        ("--generation-config vllm", {"generation_config": "vllm"}),
        ("--tokenizer m --tokenizer-mode auto -dp 1 -pp 1 --kv-cache-dtype auto", {}),
        ("--kv-cache-dtype fp8_e4m3", {"kv_cache_dtype": "fp8"}),
        (
            """-sc '{"model": "d", "revision": "r", "num_speculative_tokens": 4}'""",
            {"draft_model": "d", "draft_revision": "r", "max_draft_depth": 4},
        ),
        (
            "--speculative-config.method ngram --speculative_config.num_speculative_tokens=3",
            {"max_draft_depth": 3},
        ),
        ("""-sc '{"model": "[ngram]"}'""", {}),
        ("-sc.method suffix", {"history_lookup": True}),
        (
            "-sc.method qwen3_next_mtp -sc.num_speculative_tokens 2",
            {"draft_head": "mtp", "draft_head_depth": 2, "max_draft_depth": 2},
        ),
        ("-sc.method mtp -sc.model another", {}),
        (
            "-sc.method dflash -sc.model h -sc.revision r",
            {"draft_head": "h", "draft_head_revision": "r"},
        ),
        ("-sc.model a/EAGLE3-b", {"draft_head": "a/EAGLE3-b"}),
        (
            "--tool-call-parser qwen3_xml --reasoning-parser qwen3",
            {"tool_format": "qwen3_coder", "reasoning_format": "think"},
        ),
        (
            "--tool-call-parser openai --reasoning-parser openai_gptoss",
            {"tool_format": "harmony", "reasoning_format": "harmony"},
        ),
    ],
)
def test_a_flag_is_honoured(line, expected):
    assert changes(line) == expected


def test_a_port_alone_keeps_the_host_from_a_file_or_a_variable(tmp_path, monkeypatch):
    (tmp_path / "c.yaml").write_text("http: 127.0.0.1:7000")
    assert parsed(f"m --config {tmp_path}/c.yaml --port 9").params["http"] == "127.0.0.1:9"
    monkeypatch.setenv("DRAFTWIRE_HTTP", "127.0.0.2:7000")
    assert parsed("m --port 9").params["http"] == "127.0.0.2:9"
    assert parsed("m --host 127.0.0.3").params["http"] == "127.0.0.3:7000"


def test_servers_on_different_ports_do_not_share_the_grpc_port():
    assert changes("--port 8001").keys() == {"http", "listen"}
    assert changes("--port 8001 --listen 127.0.0.1:5")["listen"] == "127.0.0.1:5"


@pytest.mark.parametrize(
    "line",
    [
        "--seed 1",
        "--disable-log-requests",
        "--load-format safetensors",
        "--no-async-scheduling",
        "--enable-chunked-prefill",
        "--enable-expert-parallel",
        "--compilation-config {}",
        "--attention-backend TRITON_ATTN",
        "--moe-backend triton",
        "--block-size 1",
        "--language-model-only",
        "--mm-encoder-tp-mode data",
    ],
)
def test_a_flag_that_changes_only_speed_is_noted(line):
    assert changes(line) == {}
    assert notes(f"--target-model m {line}")[0][1].startswith(
        f"{line.split()[0].replace('--no-', '--')} has no effect: "
    )


def test_an_unknown_method_of_speculation_warns_and_its_model_is_not_loaded():
    line = """-sc '{"method": "medusa", "model": "d", "prompt_lookup_max": 4}'"""
    assert changes(line) == {}
    (level, warning), *others = notes(f"m {line}")
    assert (level, "'medusa'" in warning) == (logging.WARNING, True)
    assert ["'model'" in others[0][1], "'prompt_lookup_max'" in others[1][1]] == [True, True]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--load-format dummy", "--load-format: dummy would not serve"),
        ("--enable-lora", "merge the adapter"),
        ("--tokenizer-mode mistral", "another tokenizer"),
        ("--tokenizer other", "must equal --model"),
        ("-dp 2", "--data-parallel-size: .* replica"),
        ("--pipeline-parallel-size 2", "would idle"),
        ("--tool-call-parser jamba", "'jamba' is not supported; these are: .*hermes"),
        ("--reasoning-parser granite", "--reasoning-parser: "),
        ("--ssl-cert-reqs 1", "either required"),
        ("--ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--port http", "must be a number"),
        ("--max-num-seqs 0", "'--max-num-seqs': 0 is not in the range"),
        ("--max-model-len 1.5", "not a whole number"),
        ("--max-num-seqs 4 --max-running 8", "both set --max-running"),
        ("--max-num-seq 4", "Did you mean.*--max-num-seqs"),
        ("--max-num-seqs", "needs a value"),
        ("--enforce-eager=false", "takes no value"),
        ("another", "neither a flag nor"),
        ("-sc '{method: ngram}'", "is not JSON"),
        ("-sc.method draft_model", "needs model"),
        ("-sc.method ngram -sc.num_speculative_tokens 0", "'--speculative-config': 0 is not"),
        ("--generation-config nowhere", "not auto, vllm or a folder"),
        ("--api-key --port 8000", "--api-key needs a value"),
        ("--hf-token --no-lookup", "--hf-token needs a value"),
        ("--served-model-name -tp=2", "--served-model-name needs a value"),
        ("--config a.yaml --config b.yaml", "--config is given twice"),
        ("--config nowhere.yaml", "--config: .*nowhere.yaml"),
    ],
)
def test_a_flag_is_refused_with_the_reason(line, complaint):
    with pytest.raises(click.UsageError) as refusal:
        parsed(f"m {line}")
    assert re.search(complaint, refusal.value.format_message())


def test_variables_rank_below_flags_and_below_our_own(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "4")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    assert parsed("--target-model m").params["token"] == "key"
    assert parsed("--target-model m").params["cache_size"] is None
    assert parsed("m").params["cache_size"] == 4 << 30
    assert notes("m")[0][1].startswith("VLLM_ROCM_USE_AITER has no effect")
    assert not parsed("m").params["batch_invariant"]
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert parsed("m").params["batch_invariant"]
    assert changes("--api-key flag") == {"token": "flag"}
    monkeypatch.setenv("DRAFTWIRE_TOKEN", "ours")
    monkeypatch.setenv("DRAFTWIRE_HTTP", "127.0.0.1:1")
    assert [parsed("m").params[name] for name in ("token", "http")] == ["ours", "127.0.0.1:1"]
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    with pytest.raises(click.UsageError, match="VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
        parsed("m")


CONFIG = """\
model: m
max_num_seqs: 8
revision: 0123
served-model-name: [a, 1.10]
api-key: [a, b]
enable-prefix-caching: false
no-lookup: true
draft-ahead: off
hf-overrides: {rope_parameters: {factor: 2.0}}
speculative-config:
  model: d
  num_speculative_tokens: 4
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_is_read_as_it_was_written_and_the_command_line_wins(tmp_path, encoding):
    path = tmp_path / "serve.yaml"
    path.write_text(CONFIG, encoding, newline="\r\n")
    assert changes(f"--config {path}") == {
        "max_running": 8,
        "target_revision": "0123",
        "served_model_name": "a,1.10",
        "token": "a",
        "extra_tokens": "b",
        "prefix_caching": False,
        "lookup": False,
        "draft_ahead": "off",
        "config_overrides": json.dumps({"rope_parameters": {"factor": 2.0}}),
        "draft_model": "d",
        "max_draft_depth": 4,
    }
    line = "other --max-running 2 --token c -sc.num_speculative_tokens 2 --enable-prefix-caching"
    assert changes(line, base=f"--config {path}") == {
        "target_model": "other",
        "max_running": 2,
        "token": "c",
        "extra_tokens": None,
        "max_draft_depth": 2,
        "prefix_caching": True,
    }


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("- a", "must map flags"),
        ("a: [", "expected the node content"),
        ("max-num-seq: 1", "No such option"),
        ("api-key:\nport: 1", "api-key needs a value"),
        ("enforce-eager: 3", "must be true or false"),
        ("config: other.yaml", "cannot name another"),
    ],
)
def test_a_bad_config_file_is_refused(tmp_path, text, complaint):
    (tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(click.UsageError, match=complaint):
        parsed(f"m --config {tmp_path / 'serve.yaml'}")


@pytest.mark.parametrize(
    "key", ["@s3cret", "'s3cret", "[s3cret", "*s3cret", "!s3cret", "!s3cret!a b"]
)
def test_a_mistake_in_a_config_file_does_not_print_the_key_beside_it(tmp_path, key):
    (tmp_path / "serve.yaml").write_text(f"port: 1\napi-key: {key}")
    with pytest.raises(click.UsageError, match="line 2: ") as refusal:
        parsed(f"m --config {tmp_path / 'serve.yaml'}")
    assert "s3cret" not in refusal.value.format_message()


def test_a_value_may_begin_with_a_dash():
    assert changes("--token --k") == {"token": "--k"}
    assert changes("--api-key=--port") == {"token": "--port"}


def test_a_variable_is_read_as_vllm_reads_it(monkeypatch):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "WARN")
    assert parsed("m").params["log_level"] == "warning"
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "false")
    with pytest.raises(click.UsageError, match="VLLM_BATCH_INVARIANT"):
        parsed("m")


def test_help_lists_the_table():
    output = CliRunner().invoke(main, ["serve", "m", "--help"]).output
    assert "serve [MODEL] [OPTIONS]" in output
    assert all(usage in output for usage in FLAGS)
    assert all(rule.summary for rule in FLAGS.values())


def test_gpu_memory_utilization_covers_the_draft_too():
    config = VerifierConfig(target_model="m")
    assert with_gpu_share(config, 0.95, 80 << 30, 4 << 30).memory_fraction == pytest.approx(0.9)
    assert with_gpu_share(config, 0.95, None, 0) == config
    with pytest.raises(StartupError, match="leaves nothing for the target"):
        with_gpu_share(config, 0.05, 80 << 30, 4 << 30)
