"""Running `despina serve` as users do: in its own process, reached over the network."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

START_TIMEOUT_S = 280  # A first start downloads the model and compiles the CPU kernels.

DESPINA = [sys.executable, "-m", "despina"]
_FREE_PORTS = {"--grpc-port": "0", "--metrics-port": "0"}
_DEFAULTS = {
    "serve": {"--device": "cpu", "--port": "0", **_FREE_PORTS},
    "tritonserver": {"--http-port": "0", **_FREE_PORTS}
    | {f"--{service}-address": "127.0.0.1" for service in ("http", "grpc")},
    "trtllm-serve": {"--port": "0"},
    "vllm": {"--device": "cpu", "--host": "127.0.0.1", "--port": "0"},
    None: {},
}

# One client, since making one reads the system's certificates, which takes up to 0.1 s. It keeps
# no connection, so that each request stands alone and none waits for another.
web = httpx.Client(limits=httpx.Limits(max_connections=None, max_keepalive_connections=0))


def despina(*args):
    return subprocess.run([*DESPINA, *map(str, args)], capture_output=True, text=True, timeout=120)


def refusal(*args, **options):
    """What a server prints when it will not start."""
    with started_server(*args, **options) as server:
        assert server.process.wait(120) == 1
        assert server.output().count("\nError:") + server.output().startswith("Error:") == 1
        return server.output()


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in listeners]
    for each in listeners:
        each.close()
    return ports


def assert_all_sleep(processes, seconds=5):
    """A process that polls would take far more than this 1% of a core."""
    time.sleep(0.5)
    before = [sum(each.cpu_times()[:2]) for each in processes]
    time.sleep(seconds)
    for each, used in zip(processes, before, strict=True):
        assert sum(each.cpu_times()[:2]) - used < 0.01 * seconds, each.cmdline()


def alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


class Server:
    """Once it is ready, `http`, `grpc` and `metrics` are each HOST:PORT."""

    def __init__(self, process, log):
        self.process = process
        self.headers = {}  # For its metrics, if it has a key.
        self._log = log

    @property
    def url(self):
        return f"http://{self.http}"

    def output(self):
        """All that it has printed, on both streams."""
        return self._log.read_text(errors="replace")

    def family(self):
        """The server's process, and then its descendants."""
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def rank(self, name):
        """The process of "context-0", or of "context-0 rank 1"."""
        named = f'{{"name":"{name}"'
        return next(p for p in self.family() if alive(p) and named in " ".join(p.cmdline()))

    def wait_for_output(self, text):
        wait_until(
            lambda: text in self.output() or self.process.poll() is not None, START_TIMEOUT_S
        )
        assert text in self.output(), self.output()

    def wait_until_ready(self):
        self.wait_for_output("Ctrl-C stops the server.")
        self.http, self.grpc, self.metrics = (
            (re.findall(rf"^  {label} +(?:https?://)?([^/\s]+)", self.output(), re.M) or [None])[0]
            for label in ("KServe HTTP", "KServe gRPC", "Metrics")
        )

    def is_ready(self):
        """By OpenAI's route and KServe's, unless it changes between the two."""
        return all(
            web.get(f"{self.url}/{route}").status_code == 200
            for route in ("health", "v2/health/ready")
        )

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels. There must be one."""
        from prometheus_client.parser import text_string_to_metric_families

        url = f"http://{self.metrics or self.http}/metrics"
        reply = web.get(url, headers=self.headers, timeout=30).raise_for_status()
        families = text_string_to_metric_families(reply.text)
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"no metric {name} with {labels}"
        return sum(values)

    def wait_until_idle(self):
        """No request is active, and no KV block is in use."""
        wait_until(
            lambda: (
                not self.metric("nv_trt_llm_request_metrics", request_type="active")
                and not self.metric("nv_trt_llm_kv_cache_block_metrics", kv_cache_block_type="used")
            )
        )


@contextmanager
def running_server(*args, **options):
    """`despina serve *args`, ready for clients. Unless told, it takes the CPU and free ports."""
    with started_server(*args, **options) as server:
        server.wait_until_ready()
        yield server


def running_triton(repository, *args, **options):
    """The same for `despina tritonserver`."""
    return running_server(
        f"--model-repository={repository}", *args, command="tritonserver", **options
    )


@contextmanager
def started_server(*args, command="serve", program=DESPINA, env=None):
    """Without waiting. The server leads its own process group, as under a shell."""
    args = [str(arg) for arg in args]
    given = {arg.split("=")[0] for arg in args}
    args += [f"{flag}={value}" for flag, value in _DEFAULTS[command].items() if flag not in given]
    with tempfile.NamedTemporaryFile("ab", prefix="despina-", suffix=".log") as log:
        process = subprocess.Popen(
            [*program, *[command] * bool(command and program is DESPINA), *args],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
            env=os.environ | (env or {}),
        )
        server = Server(process, Path(log.name))
        try:
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()
            process.wait()
            print(server.output())  # pytest shows it beside a failure.


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {timeout_s} s"
        time.sleep(0.02)
