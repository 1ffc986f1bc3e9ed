#!/usr/bin/env python3
"""How long one heavy request pauses another stream and /health, and how much memory it takes.

Usage: stalls.py [WORD ...], where words choose inputs by their names. Run it on a quiet machine.
It serves a tiny LLM with random weights on the CPU, so that a pause is the server's and not the
model's, and a Python model that returns its input. Each input is sent at a usual size and at ten
times that. Memory is the most by which all of the server's processes grew together.
"""

import http.client
import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import grpc
import psutil
from shapes import END, tokenizer
from tritonclient.grpc import service_pb2

VOCAB_SIZE = 49152
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 8192,
    "eos_token_id": 0,
}
ECHO_CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_INT32 dims: [-1, -1] }
output { name: "y" data_type: TYPE_INT32 dims: [-1, -1] }
instance_group { kind: KIND_CPU }
"""
ECHO = """
import triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("y", x.inputs()[0].as_numpy())]) for x in requests]
"""
DESPINA = [sys.executable, "-m", "despina"]


def post(route, body, ports, *, wait_s=600):
    """Each kind of input gives a function that sends it, and returns how it ended."""
    data = json.dumps(body, separators=(",", ":")).encode()

    def send():
        with closing(http.client.HTTPConnection("127.0.0.1", ports["HTTP"])) as connection:
            connection.request("POST", route, data)
            connection.sock.settimeout(wait_s)
            with suppress(TimeoutError):
                reply = connection.getresponse()
                size = sum(map(len, iter(partial(reply.read, 2**20), b"")))
                return f"{reply.status}, {len(data) / 1e6:.1f} MB in, {size / 1e6:.1f} out"
            return "abandoned"

    return send


def complete(ports, *, wait_s=600, **options):
    return post("/v1/completions", {"prompt": [1], "max_tokens": 2} | options, ports, wait_s=wait_s)


def over_grpc(model, name, count, ports, *, calls=1):
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[bytes(4 * count)])
    request.inputs.add(name=name, datatype="INT32", shape=[1, count])
    if model != "echo":
        request.inputs.add(name="request_output_len", datatype="INT32", shape=[1, 1])
        request.raw_input_contents.append(b"\1\0\0\0")
    data, options = request.SerializeToString(), [("grpc.max_receive_message_length", -1)]

    def send():
        with grpc.insecure_channel(f"127.0.0.1:{ports['gRPC']}", options) as channel:
            method = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
            size = sum(map(len, method(iter([data] * calls))))
        return f"{calls * len(data) / 1e6:.1f} MB in, {size / 1e6:.1f} out"

    return send


def json_tensor(count, ports):
    tensor = {"name": "x", "datatype": "INT32", "shape": [1, count], "data": [1000] * count}
    return post("/v2/models/echo/infer", {"inputs": [tensor]}, ports)


def chat(count, ports):
    return post(
        "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}] * count}, ports
    )


def prompts(count):
    return [[1 + row % 4096, *range(1, 64)] for row in range(count)]


# By name: the usual size, and how to make the input at a size.
INPUTS = {
    "logit_bias of 49,000, n": (
        32,
        lambda n, to: complete(to, n=n, logit_bias=dict.fromkeys(range(49000), 1)),
    ),
    "bad_words of 1,000, n": (
        32,
        lambda n, to: complete(to, n=n, bad_words=[str(each) for each in range(1000)]),
    ),
    "stop_token_ids of 16,000, n": (
        32,
        lambda n, to: complete(to, n=n, stop_token_ids=[*range(16000)]),
    ),
    "echo of 8,000 with 20 logprobs, n": (
        5,
        lambda n, to: complete(to, n=n, prompt=[*range(8000)], echo=True, logprobs=20),
    ),
    "gRPC tensor, MB": (30, lambda mb, to: over_grpc("echo", "x", mb * 250_000, to)),
    "gRPC prompt, MB": (
        30,
        lambda mb, to: over_grpc("tensorrt_llm", "input_ids", mb * 250_000, to),
    ),
    "gRPC messages of 500 KB": (60, lambda n, to: over_grpc("echo", "x", 125_000, to, calls=n)),
    "JSON tensor, MB": (5, lambda mb, to: json_tensor(mb * 200_000, to)),
    "JSON prompt, MB": (5, lambda mb, to: complete(to, prompt=[1000] * (mb * 200_000))),
    "chat messages": (40_000, chat),
    "prompts, the last refused": (
        409,
        lambda n, to: complete(to, prompt=[*prompts(n - 1), [VOCAB_SIZE]]),
    ),
    "prompts, abandoned": (
        409,
        lambda n, to: complete(to, prompt=prompts(n), max_tokens=1000, wait_s=1),
    ),
}


@contextmanager
def serving(folder):
    """Gives the server's process and its ports."""
    (model := folder / "model").mkdir()
    (model / "config.json").write_text(json.dumps(CONFIG))
    tokenizer(VOCAB_SIZE).save(str(model / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    settings["chat_template"] = "{% for each in messages %}{{ each.content }}{% endfor %}"
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (llm := folder / "models/tensorrt_llm").mkdir(parents=True)
    (llm / "config.pbtxt").write_text(
        'backend: "tensorrtllm" max_batch_size: 1 model_transaction_policy { decoupled: true }\n'
        'input { name: "input_ids" data_type: TYPE_INT32 dims: [-1] }\n'
        'input { name: "request_output_len" data_type: TYPE_INT32 dims: [1] }\n'
        'output { name: "output_ids" data_type: TYPE_INT32 dims: [-1, -1] }\n'
        f'parameters {{ key: "gpt_model_path" value {{ string_value: "{model}" }} }}\n'
    )
    (echo := folder / "models/echo/1").mkdir(parents=True)
    (echo / "model.py").write_text(ECHO)
    (echo.parent / "config.pbtxt").write_text(ECHO_CONFIG)
    flags = "--device=cpu --load-format=dummy --kv-cache-tokens=65536 --drain-seconds=0"
    flags += " --port=0 --grpc-port=0 --metrics-port=0"
    command = [*DESPINA, "serve", folder / "models", *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            ports = {}
            while len(ports) < 2:
                line = process.stdout.readline() or sys.exit("The server did not start.")
                ports |= {x: int(y) for x, y in re.findall(r"KServe (\w+) .*:(\d+)", line)}
            yield psutil.Process(process.pid), ports
        finally:
            process.terminate()


class Watch:
    """Records the longest pause between the items of an endless iterator."""

    def __init__(self, items):
        self._last, self._longest_s = time.monotonic(), 0.0
        self._heard = threading.Event()
        threading.Thread(target=self._follow, args=[items], daemon=True).start()

    def take_ms(self):
        """Since the last call, up to the end of the pause that is under way."""
        self._heard.clear()
        if not self._heard.wait(120):
            sys.exit("The server has stopped answering.")
        longest_s, self._longest_s = self._longest_s, 0.0
        return 1000 * longest_s

    def _follow(self, items):
        with suppress(OSError, http.client.HTTPException):
            for _ in items:
                now = time.monotonic()
                self._last, self._longest_s = now, max(self._longest_s, now - self._last)
                self._heard.set()


def stream_events(port, restart):
    """Of a stream that begins anew, and ahead of the next input, whenever `restart` is set."""
    body = json.dumps({"prompt": [1], "stream": True, "ignore_eos": True, "max_tokens": 8000})
    while True:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/completions", body)
            reply = connection.getresponse()
            if reply.status != 200:
                return
            restart.clear()
            while not restart.is_set() and (line := reply.readline()):
                yield line


def health_checks(port):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    while True:
        connection.request("GET", "/health")
        yield connection.getresponse().read()
        time.sleep(0.005)


def client(pipe, ports):
    """A process of its own, so that making an input does not hold up the watches."""
    for name, size in iter(pipe.recv, None):
        send = INPUTS[name][1](size, ports)
        pipe.send("made")
        pipe.recv()
        ending, ended = send(), time.monotonic()
        complete(ports)()
        pipe.send((ending, 1000 * (time.monotonic() - ended)))


def main(words):
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as (server, ports):
        family = [server, *server.children(recursive=True)]

        def memory_mb():
            return sum(each.memory_info().rss for each in family) / 1e6

        pipe, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=client, args=[theirs, ports], daemon=True).start()
        theirs.close()
        complete(ports, n=2, echo=True, logprobs=1, prompt=[1, 2])()  # Warms up.
        restart = threading.Event()
        watches = Watch(stream_events(ports["HTTP"], restart)), Watch(health_checks(ports["HTTP"]))
        print(
            "| Input | Size | Stream, ms | /health, ms | Next request, ms | Memory, MB | Result |"
        )
        print("|-|-|-|-|-|-|-|")
        for name, (usual, _) in INPUTS.items():
            for size in (usual, 10 * usual) if any(x in name for x in words or [""]) else ():
                restart.set()
                pipe.send((name, size))
                pipe.recv()
                time.sleep(0.2)
                for watch in watches:
                    watch.take_ms()
                before = peak = memory_mb()
                pipe.send("go")
                while not pipe.poll(0.02):
                    peak = max(peak, memory_mb())
                ending, next_ms = pipe.recv()
                figures = *(watch.take_ms() for watch in watches), next_ms, peak - before
                cells = name, f"{size:,}", *(f"{each:,.0f}" for each in figures), ending
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
