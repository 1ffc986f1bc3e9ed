"""How `despina vllm serve` and `despina serve` read vLLM's command lines. No server starts."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from despina import StartupError, cli

STAND_IN = "vllm serve"


class Read:
    """What a command would start, and what it has printed."""

    def __init__(self, command, *words):
        found = []
        with (
            patch("despina.cli.lifecycle.run", lambda settings: found.append(settings())),
            patch.dict(os.environ),
        ):
            result = CliRunner().invoke(cli._app, [*command.split(), *map(str, words)])
            self.environment = dict(os.environ)
        is_refusal = isinstance(result.exception, StartupError)
        assert is_refusal or isinstance(result.exception, SystemExit | None), result.exc_info
        self.output = result.output + str(result.exception) * is_refusal
        self.status = result.exit_code
        self.server = found[0] if found else None
        if found:
            self.names, self.workers = self.server.servable._names, found[0].servable._plan.workers
            self.model, self.engine = self.workers[0].model, self.workers[0].settings


@pytest.mark.parametrize("command", ["serve", STAND_IN])
def test_a_usual_line(command):
    line = """org/model --served-model-name a b --max-model-len 32K -tp 2 --data-parallel-size=3
        --gpu_memory_utilization 0.8 --max-num-seqs 7 --max-num-batched-tokens 25.6k --dtype half
        -q awq_marlin --enforce-eager --no-enable-prefix-caching --swap-space 4 --revision v2 -O3
        --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser granite -pp 1
        --tokenizer org/Other --language-model-only --kv-cache-dtype fp8_e4m3 -cc.mode=3
        --lora-modules x=X {"name":"y","path":"Y"} --hf-overrides.rope_scaling.factor 4.0
        --hf-overrides.rope_scaling.rope_type=yarn --no-trust-remote-code --api-key -Secret
        --default-chat-template-kwargs {"Effort":"Low"} --allowed-origins ["https://a.example"]
        -ep"""
    read = Read(command, *line.split())
    expected = {
        "max_seq_len": 32768,
        "tp_size": 2,
        "gpu_memory_utilization": 0.8,
        "gpu_memory_fraction": 0.9,
        "max_batch_size": 7,
        "max_num_tokens": 25600,
        "dtype": "float16",
        "quantization": "stored",
        "reuse_prefixes": False,
        "revision": "v2",
        "tool_call_parser": "hermes",
        "reasoning_parser": None,
        "default_chat_template_kwargs": {"Effort": "Low"},
        "enable_expert_parallel": True,
        "kv_cache_dtype": "fp8",
        "adapters": {"x": "X", "y": "Y"},
        "hf_overrides": {"rope_scaling": {"factor": 4.0, "rope_type": "yarn"}},
    }
    assert {name: getattr(read.engine, name) for name in expected} == expected
    assert (read.model, read.names, len(read.workers)) == ("org/model", ["a", "b"], 3)
    assert read.workers[0].tokenizer == "org/Other" and read.server.options.api_key == "-Secret"
    assert read.server.options.allowed_origins == ("https://a.example",)
    ignored = "--enforce-eager, --swap-space, -O3, --reasoning-parser granite, -cc"
    assert read.output == f"Warning: these flags have no effect here: {ignored}.\n"


def test_each_command_has_its_own_defaults():
    ours, theirs = Read("serve", "./models/m"), Read(STAND_IN, "./models/m")
    assert (ours.engine.generation_config, theirs.engine.generation_config) == ("none", "auto")
    assert [(x.host, x.port) for x in theirs.server.endpoints if x] == [("0.0.0.0", 8000)]
    assert {x.host for x in ours.server.endpoints} == {"127.0.0.1"}
    assert (ours.names, theirs.names) == ([], ["./models/m"])
    assert Read("serve", "m", "--generation-config=auto").engine.generation_config == "auto"
    assert Read(STAND_IN, "m", "--generation-config=vllm").engine.generation_config == "none"
    assert Read(STAND_IN, "m", "--max-model-len", "-1").engine.max_seq_len is None


@pytest.mark.parametrize(
    "line",
    [
        "--served-model-name a m",
        "--served-model-name z --served-model-name a -- m",
        "--enforce-eager m --served-model-name a",
        "--block-size 16 m --served-model-name a",
        "--model m --served-model-name a",
    ],
)
def test_the_model_may_stand_anywhere(line):
    read = Read("serve", *line.split())
    assert (read.model, read.names) == ("m", ["a"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_line_overrides_its_config_file(tmp_path, encoding):
    text = """model: from/file
port: 1234
max_model_len: 100
served-model-name: [a, b]
enable-prefix-caching: false
trust-remote-code: false
hf-overrides: {Key: {inner: null}}
compilation-config: {pass_config: {x: true}}
"""
    (path := tmp_path / "my config.yaml").write_text(text, encoding, newline="\r\n")
    read = Read(STAND_IN, "--max-seq-len=200", "--config", path)
    assert (read.model, read.names, read.engine.max_seq_len) == ("from/file", ["a", "b"], 200)
    assert read.server.endpoints.http.port == 1234 and not read.server.options.trust_remote_code
    assert read.engine.hf_overrides == {"Key": {"inner": None}} and not read.engine.reuse_prefixes
    assert "here: --compilation-config." in read.output
    assert Read("serve", "m", f"--config={path}").model == "m"


def test_keys_and_certificates(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    tls = "m --ssl-certfile c --ssl-keyfile k --ssl-ca-certs ca --hf-token t --download-dir /d"
    read = Read(STAND_IN, *tls.split())
    options = read.server.options
    assert (options.api_key, options.tls_cert, options.tls_key) == ("theirs", Path("c"), Path("k"))
    assert options.tls_client_ca is None
    assert (read.environment["HF_TOKEN"], read.environment["HF_HUB_CACHE"]) == ("t", "/d")
    options = Read(STAND_IN, *tls.split(), "--ssl-cert-reqs=2", "--api-key=own").server.options
    assert (options.api_key, options.tls_client_ca) == ("own", Path("ca"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-model-len 1", "--max-model-len must be at least 2"),
        ("--max-num-seqs many", "--max-num-seqs must be at least 1"),
        ("--gpu-memory-utilization 90", "--gpu-memory-utilization must be above 0"),
        ("--max-modle-len 9", "Did you mean '--max-model-len'?"),
        ("--max-model-len", "--max-model-len takes one value, not 0."),
        ("--api-key a b", "--api-key takes one value, not 2."),
        ("--hf-overrides [1]", "--hf-overrides must be a JSON object"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "--hf-overrides.a.b does not fit"),
        ("--nnodes 2", "--nnodes is not supported: it must be 1."),
        ("--logprobs-mode processed_logits", "it must be raw_logprobs."),
        ("--middleware auth.check", "--middleware is not supported"),
        ("--rope-scaling {}", "use --hf-overrides."),
        ("--ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--config absent.yaml", "It cannot be read"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, message):
    read = Read(STAND_IN, "m", *flags.split())
    assert read.server is None and message in read.output


@pytest.mark.parametrize("flags", ["--no-such-flag", "--port"])
def test_a_malformed_line_has_the_exit_status_of_the_first_release(flags):
    assert Read("serve", "m", *flags.split()).status == 2


def test_trtllm_serve_takes_templates_revisions_and_parsers(tmp_path):
    line = "m --chat_template T.jinja --revision v2 --tool_parser qwen3 --reasoning_parser"
    engine = Read("trtllm-serve", *line.split(), "deepseek-r1").engine
    assert (engine.chat_template, engine.revision) == ("T.jinja", "v2")
    assert (engine.tool_call_parser, engine.reasoning_parser) == ("hermes", "deepseek_r1")
    read = Read("trtllm-serve", "m", "--tool_parser", "kimi_k2")
    assert read.engine.tool_call_parser is None and "--tool_parser is ignored" in read.output
    (path := tmp_path / "options.yaml").write_text("reasoning_parser: nano-v3\ntool_parser: glm4")
    read = Read("trtllm-serve", "m", "--config", path)
    assert read.engine.tool_call_parser == "glm45" and "reasoning_parser is ignored" in read.output
