"""Starting, idling and stopping."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import time

import openai
import pytest
from checkpoints import random_checkpoint, write_sentencepiece_tokenizer
from clients import openai_client, text
from servers import alive, refusal, running_server, started_server, wait_until


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = random_checkpoint(
        tmp_path_factory.mktemp("small"), "llama", max_position_embeddings=100000
    )
    write_sentencepiece_tokenizer(folder)
    return folder


def test_the_banners_request_works(smollm_server):
    command = smollm_server.output().split("Try it:")[1].split("Ctrl-C")[0]
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    reply = subprocess.run(
        shlex.split(command.replace("\\\n", "")), capture_output=True, check=True
    )
    assert json.loads(reply.stdout)["choices"][0]["message"]["content"]


def test_idle_processes_sleep(server):
    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in server.family())

    text(server, "grpc stream", "Hello", 4)
    time.sleep(1)
    before = cpu_seconds()
    time.sleep(6)
    assert cpu_seconds() - before <= 0.005 * 6 + 1e-6


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process(small, number):
    with running_server(small, "--drain-seconds=1") as server:
        stream = openai_client(server).completions.create(
            model="any", prompt="aa", stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        family = server.family()
        os.killpg(server.process.pid, number)  # As a terminal does.
        assert server.process.wait(20) == (-number if number == signal.SIGKILL else 0)
        wait_until(lambda: not any(map(alive, family)))
        assert len(family) == 2 and "Traceback" not in server.output()


def test_ctrl_c_while_starting(small):
    with started_server(small) as server:
        wait_until(lambda: len(server.family()) > 1)
        family = server.family()
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(20) == 130
        assert not any(map(alive, family)) and "Traceback" not in server.output()


def test_a_lost_engine_fails_its_requests_and_is_started_again(small):
    with running_server(small) as server:
        before = text(server, "openai", "aa", 8)
        stream = openai_client(server).completions.create(
            model="any", prompt="aa", stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        server.family()[1].kill()
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
        assert not server.is_ready()
        wait_until(server.is_ready, 60)
        assert text(server, "openai", "aa", 8) == before


def test_flags_reach_the_engine(small):
    flags = "--load-format dummy --dtype bfloat16 --kv-cache-tokens 256 --max-batch-size 3"
    with running_server(small, *flags.split(), "--served-model-name", "mine") as server:
        assert "Serving mine (llama, bfloat16)" in server.output()
        assert "Up to 256 tokens a sequence and 3 sequences" in server.output()
        assert "Warning: Sequences are limited to the 256 tokens" in server.output()
        reply = openai_client(server).completions.create(
            model="mine", prompt="aa", n=5, extra_body={"ignore_eos": True}
        )
        assert (reply.model, reply.usage.completion_tokens) == ("mine", 5 * 255)
        assert server.metric("despina_preemptions_total") > 0


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"model_type": "t5", "architectures": ["T5Model"]}, "", "t5 has an encoder and a"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "", "lack embeddings."),
        ({"pretrained_config": {}, "build_config": {}}, "", "needs no engine"),
        ({"hidden_size": 2**20, "intermediate_size": 2**20}, "", "The model does not fit"),
        ({"intermediate_size": 32}, "", "config.json implies"),
        ({}, "--kv-cache-tokens 99999999999", "Lower --kv-cache-tokens"),
        ({}, "--max-seq-len 200000", "at most 100000"),
        ({}, "--max-batch-size 0", "--max-batch-size must be"),
        ({}, "--device cuda:99", "use --device cpu"),
    ],
    ids=lambda each: str(each)[:24],
)
def test_a_model_that_cannot_start(small, tmp_path, config, flags, message):
    folder = shutil.copytree(small, tmp_path / "model")
    changed = json.loads((folder / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(changed))
    output = refusal(folder, *flags.split())
    assert message in output and "Traceback" not in output


@pytest.mark.parametrize("flag", ["--port", "--grpc-port", "--metrics-port"])
def test_a_busy_port(small, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert f"choose another with {flag}." in refusal(small, flag, taken.getsockname()[1])


def test_a_checkpoint_as_windows_saves_it(small, tmp_path):
    folder = shutil.copytree(small, tmp_path / "my model")
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    with running_server(folder) as marked, running_server(small) as clean:
        assert text(marked, "generate", "aa ab", 8) == text(clean, "generate", "aa ab", 8)
