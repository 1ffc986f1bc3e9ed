"""The ways to start a cluster. A launcher is played by its variables, unless it is installed."""

import secrets
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from clusters import SMALL_PROMPT, assert_same_as_single, cluster_file, complete, tp
from servers import (
    DESPINA,
    assert_all_sleep,
    despina,
    free_ports,
    refusal,
    running_server,
    started_server,
    wait_until,
    web,
)

PROMPTS = SMALL_PROMPT[:5], SMALL_PROMPT


def slurm(rank, size, job):
    variables = {"PROCID": rank, "NTASKS": size, "JOB_ID": job, "STEP_ID": 0}
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


@contextmanager
def tasks(size, *args, **options):
    job = secrets.randbits(31)
    with ExitStack() as stack:
        yield [
            stack.enter_context(started_server(*args, env=slurm(rank, size, job), **options))
            for rank in reversed(range(size))
        ][::-1]


def sections(*sizes):
    ports = free_ports(len(sizes))
    return [tp(size, urls=[f"localhost:{port}"]) for size, port in zip(sizes, ports, strict=True)]


def trtllm_serve(*args, **options):
    return started_server("trtllm-serve", *args, command=None, **options)


def test_one_command_as_many_tasks(qwen, single, tmp_path):
    with tasks(3, cluster_file(tmp_path, qwen, tp(1), tp(2))) as (first, leader, follower):
        first.wait_until_ready()
        assert_same_as_single(first, single, *PROMPTS)
        assert [len(each.family()) for each in (first, leader, follower)] == [2, 2, 2]
        follower.rank("generation-0 rank 1").kill()
        wait_until(lambda: not first.is_ready(), 5)
        wait_until(first.is_ready, 120)
        assert "generation-0 is down" in leader.output()
        assert complete(first, [9] * 40) == complete(single, [9] * 40)
        assert_all_sleep(
            [process for each in (first, leader, follower) for process in each.family()]
        )
        leader.process.terminate()
        assert follower.process.wait(20) == 0


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_workers_under_mpirun(qwen, single, tmp_path):
    path = cluster_file(tmp_path, qwen, *sections(2, 1), port=0, device="cpu")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3", *DESPINA]
    with (
        trtllm_serve("disaggregated_mpi_worker", "-c", path, program=mpirun),
        trtllm_serve("disaggregated", "-c", path) as proxy,
    ):
        proxy.wait_until_ready()
        assert_same_as_single(proxy, single, *PROMPTS)


def test_two_commands_need_no_launcher(qwen, single, tmp_path):
    context, generation = sections(1, 1)
    path = cluster_file(tmp_path, qwen, context, generation, port=0, device="cpu")
    with (
        trtllm_serve("disaggregated", "--config_file", path, "-r", "5") as proxy,
        trtllm_serve("disaggregated_mpi_worker", "-c", path) as workers,
    ):
        proxy.wait_until_ready()
        assert_same_as_single(proxy, single, *PROMPTS)
        assert web.get(f"{proxy.url}/v1/models").json()["data"][0]["id"] == qwen.name
        other = {"DESPINA_CLUSTER_SECRET": "another"}
        assert "holds another secret" in refusal(
            "trtllm-serve", "disaggregated", "-c", path, command=None, env=other
        )
        workers.rank("context-0").suspend()
        late = web.post(f"{proxy.url}/v1/completions", json={"prompt": "aa"}, timeout=30)
        assert late.status_code == 503 and "--request_timeout of 5 s" in late.text
        workers.rank("context-0").resume()
        proxy.wait_until_idle()

        # The proxy dies between the two phases, and its lease ends with it.
        workers.metrics = context["urls"][0]
        workers.rank("generation-0").suspend()
        with pytest.raises(httpx.TransportError), ThreadPoolExecutor() as threads:
            body = {"prompt": [8] * 100}
            reply = threads.submit(web.post, f"{proxy.url}/v1/completions", json=body)
            wait_until(lambda: workers.metric("despina_worker_used_blocks") == 4)
            proxy.process.kill()
            reply.result()
        workers.wait_until_idle()
        workers.rank("generation-0").resume()
        workers.metrics = generation["urls"][0]
        workers.wait_until_idle()


def test_separate_workers_and_a_proxy_that_knows_no_model(qwen, single, tmp_path):
    ports, shims, config = free_ports(2), tmp_path / "bin", tmp_path / "extra.yml"
    assert despina("shims", shims).returncode == 0
    config.write_text("device: cpu\nmax_seq_len: 300\ncache_transceiver_config: {backend: ucx}\n")
    flags = [qwen, "--max_seq_len=99", "--extra_llm_api_options", config, "--port"]
    launch = {"program": [shims / "trtllm-llmapi-launch", shims / "trtllm-serve"], "command": None}
    path = cluster_file(tmp_path, None, *({"urls": [f"localhost:{n}"]} for n in ports), port=0)
    with (
        tasks(2, *flags, ports[0], "--tp_size", 2, **launch),
        started_server(*flags, ports[1], **launch),
        trtllm_serve("disaggregated", "-c", path) as proxy,
    ):
        proxy.wait_until_ready()
        assert "Up to 300 tokens" in proxy.output()
        assert_same_as_single(proxy, single, *PROMPTS)


def test_a_url_may_take_a_default_port_and_both_roles(qwen, single, tmp_path):
    for port in (8001, 8003):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            pytest.skip(f"port {port} is in use")
    path = cluster_file(tmp_path, qwen, *[{"urls": ["localhost:8001"]}] * 2, port=0, device="cpu")
    with running_server("serve", path, "--metrics-port=8002", command=None) as server:
        assert "127.0.0.1:8003  (a worker's url has port 8001)" in server.output()
        assert len(server.family()) == 2
        assert complete(server, SMALL_PROMPT) == complete(single, SMALL_PROMPT)


def test_what_cannot_start_says_why(qwen, tmp_path):
    path = cluster_file(tmp_path, qwen, *sections(2, 2), port=0)
    assert "3 tasks were started, but the workers have 4 ranks (2 + 2)" in refusal(
        path, env=slurm(1, 3, 1)
    )
    assert "Use one of 1, 2, 4." in refusal(qwen, "--tp-size", 3)
    assert "were not ready after 0.2 s" in refusal(
        "trtllm-serve", "disaggregated", "-c", path, "-t", "0.2", command=None
    )
    assert "Lower --kv-cache-tokens" in refusal(qwen, "--tp-size=2", "--kv-cache-tokens", 10**12)
