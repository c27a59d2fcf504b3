"""What each of vLLM's flags and variables does here.

A row's key is the flag's spellings, and then a word for its value: none for a switch, and one that
ends in "..." for several values. A flag that is in no row, and is not one of ours, is refused by name.
"""

from __future__ import annotations

import operator

from draftwire_cli.vllm import clashes
from draftwire_cli.vllm.clashes import renamed
from draftwire_cli.vllm.speculative import speculative_config
from draftwire_cli.vllm.translation import Exports, Handled, Means, Noted, Refused, Rule
from draftwire_serving.settings import scaled_number

_DTYPES = {"half": "float16", "float": "float32"}
_CACHE_DTYPES = {"fp8_e4m3": "fp8"}
_LOG_LEVELS = {"warn": "warning", "critical": "error", "fatal": "error"}
_TOOL_PARSERS = {
    "hermes": "hermes",
    "qwen3_json": "hermes",
    "llama3_json": "llama3",
    "llama4_json": "llama3",
    "qwen3_coder": "qwen3_coder",
    "qwen3_xml": "qwen3_coder",
    "openai": "harmony",
    "mistral": "mistral",
    "deepseek_v3": "deepseek_v3",
    "deepseek_v31": "deepseek_v31",
    "kimi_k2": "kimi_k2",
    "glm45": "glm45",
    "glm47": "glm45",
    "minimax_m2": "minimax_m2",
    "gemma4": "gemma4",
    "pythonic": "pythonic",
    "llama4_pythonic": "pythonic",
    "phi4_mini_json": "phi4_mini",
}
_REASONING_PARSERS = {
    "qwen3": "think",
    "deepseek_r1": "think",
    "deepseek_v3": "think",
    "glm45": "think",
    "glm47": "think",
    "kimi_k2": "think",
    "minimax_m2": "think",
    "minimax_m2_append_think": "none",
    "mistral": "mistral",
    "seed_oss": "seed",
    "gemma4": "gemma4",
    "openai_gptoss": "harmony",
}

_ALWAYS_ON = Noted("this is always on")
_OWN_KERNELS = Noted("Draftwire chooses its own kernels, and checks them at start-up")
_OWN_SCHEDULER = Noted("Draftwire's scheduler decides this from the costs that it measures")
_OWN_LOGS = Noted("--log-level decides what is logged")
_TEXT_ONLY = Noted("models are served for text only")
_USE_REPLICAS = Refused(
    "the other GPUs would idle; run a replica on each, as docs/operations.md describes", ("1",)
)
_NO_LORA = Refused("the base model would answer; merge the adapter into it")

FLAGS: dict[str, Rule] = {
    # The model
    "--model MODEL": Handled(clashes.model),
    "--revision REVISION": Means("target_revision"),
    "--served-model-name NAME...": Means("served_model_name", ",".join, "Takes several names."),
    "--dtype TYPE": Means("dtype", lambda name: _DTYPES.get(name, name), "Also half and float."),
    "--hf-overrides JSON": Means("config_overrides"),
    "--hf-token TOKEN": Exports("HF_TOKEN"),
    "--download-dir FOLDER": Exports("HF_HUB_CACHE"),
    "--load-format FORMAT": Handled(clashes.load_format),
    "--quantization -q METHOD": Means(
        "quantization", remark="Refused unless the checkpoint is stored in that form."
    ),
    "--kv-cache-dtype TYPE": Means(
        "kv_cache_dtype", lambda name: _CACHE_DTYPES.get(name, name), "Also fp8_e4m3."
    ),
    "--tokenizer NAME": Handled(clashes.same_as("--model", "--target-model")),
    "--tokenizer-revision REVISION": Handled(clashes.same_as("--revision", "--target-revision")),
    "--code-revision REVISION": Handled(clashes.same_as("--revision", "--target-revision")),
    "--tokenizer-mode MODE": Refused("another tokenizer could give other ids", ("auto", "hf")),
    "--config-format FORMAT": Refused("only transformers' format is read", ("auto", "hf")),
    "--runner RUNNER": Refused("only text generation is served", ("auto", "generate")),
    "--enable-lora": _NO_LORA,
    "--lora-modules MODULE...": _NO_LORA,
    "--seed SEED": Noted("only a request's own seed decides its text"),
    "--language-model-only": _TEXT_ONLY,
    "--limit-mm-per-prompt JSON": _TEXT_ONLY,
    "--skip-mm-profiling": _TEXT_ONLY,
    "--mm-* VALUE": _TEXT_ONLY,
    # Speculation
    "--speculative-config -sc JSON": Handled(speculative_config),
    # Devices and memory
    "--tensor-parallel-size -tp N": Means("tensor_parallel"),
    "--data-parallel-size -dp N": _USE_REPLICAS,
    "--pipeline-parallel-size -pp N": _USE_REPLICAS,
    "--enable-expert-parallel -ep": Noted("experts are sharded by --tensor-parallel"),
    "--distributed-executor-backend NAME": Noted("the ranks are processes on this machine"),
    "--gpu-memory-utilization SHARE": Handled(clashes.gpu_memory_utilization),
    "--kv-cache-memory-bytes SIZE": Means("cache_size", scaled_number),
    "--cpu-offload-gb GIB": Refused("all weights stay on the device", ("0",)),
    "--swap-space GIB": Noted("a preempted request is computed again"),
    "--block-size N": Noted("a block holds 16 tokens"),
    # Scheduling and kernels
    "--max-num-seqs N": Handled(clashes.max_num_seqs),
    "--max-num-batched-tokens N": Means("max_batch_rows", scaled_number),
    "--enable-prefix-caching": Means("prefix_caching"),
    "--enable-chunked-prefill": _OWN_SCHEDULER,
    "--async-scheduling": _OWN_SCHEDULER,
    "--scheduling-policy POLICY": Noted("requests run in order of priority, and then of arrival"),
    "--enforce-eager": Means("graphs", operator.not_, "The same as --no-graphs."),
    "--compilation-config -cc JSON": _OWN_KERNELS,
    "--max-cudagraph-capture-size N": _OWN_KERNELS,
    "--attention-backend NAME": _OWN_KERNELS,
    "--moe-backend NAME": _OWN_KERNELS,
    "--disable-custom-all-reduce": _OWN_KERNELS,
    # Chats
    "--default-chat-template-kwargs JSON": Means("chat_template_kwargs"),
    "--chat-template-content-format FORMAT": Refused(
        "a template gets each message's text as one string", ("auto", "string")
    ),
    "--enable-auto-tool-choice": _ALWAYS_ON,
    "--tool-call-parser NAME": Means(
        "tool_format", renamed(_TOOL_PARSERS), "--tool-format, by vLLM's names."
    ),
    "--reasoning-parser NAME": Means(
        "reasoning_format", renamed(_REASONING_PARSERS), "--reasoning-format, by vLLM's names."
    ),
    # The server
    "--host HOST": Handled(clashes.host_and_port),
    "--port PORT": Handled(clashes.host_and_port),
    "--api-key KEY...": Handled(clashes.api_keys),
    "--ssl-certfile FILE": Handled(clashes.certificate),
    "--ssl-keyfile FILE": Means("tls_key"),
    "--ssl-ca-certs FILE": Handled(clashes.client_authorities),
    "--ssl-cert-reqs N": Handled(clashes.client_certificates),
    "--enable-ssl-refresh": _ALWAYS_ON,
    "--enable-prompt-tokens-details": _ALWAYS_ON,
    "--enable-tokenizer-info-endpoint": _ALWAYS_ON,
    "--api-server-count -asc N": Means("workers"),
    "--shutdown-timeout SECONDS": Means("grace_period"),
    "--otlp-traces-endpoint URL": Exports("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"),
    "--uvicorn-log-level LEVEL": _OWN_LOGS,
    "--disable-uvicorn-access-log": _OWN_LOGS,
    "--disable-log-stats": Means(
        "status_interval", lambda is_off: 0 if is_off else 10, "The same as --status-interval 0."
    ),
    "--enable-log-*": _OWN_LOGS,
    "--disable-log-*": _OWN_LOGS,
}

# This is read by every `serve`, since a server that ignored it would be open to all.
API_KEY_VARIABLE = "VLLM_API_KEY"

# The others are read only beside MODEL or one of the flags above. The first row that matches counts.
VARIABLES: dict[str, Rule] = {
    API_KEY_VARIABLE: Means("token"),
    "VLLM_BATCH_INVARIANT": Means("batch_invariant", lambda value: bool(int(value))),
    "VLLM_CPU_KVCACHE_SPACE": Means("cache_size", "{}GiB".format, "--cache-size, in GiB."),
    "VLLM_LOG_STATS_INTERVAL": Means("status_interval"),
    "VLLM_LOGGING_LEVEL": Means(
        "log_level", lambda name: _LOG_LEVELS.get(name.lower(), name.lower())
    ),
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": Refused(
        "a model's output is unsound past its context; scale its RoPE with --hf-overrides", ("0",)
    ),
    "VLLM_USE_MODELSCOPE": Refused(
        "models come from the Hugging Face Hub or a folder", ("0", "false", "False")
    ),
    "VLLM_ROCM_*": _OWN_KERNELS,
    "VLLM_USE_*": _OWN_KERNELS,
    "VLLM_*": Noted("it sets a part of vLLM that Draftwire does not have"),
}
