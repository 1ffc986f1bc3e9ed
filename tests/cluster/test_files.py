"""Cluster files in all their spellings, their plans, and their batch scripts."""

import os
import re
import subprocess

import pytest
from clusters import cluster_file, tp
from servers import despina

from despina.cluster.config.file import read_cluster_file
from despina.cluster.launch import placement
from despina.cluster.launch.tasks import current_task, expand_hosts
from despina.protocol.messages import Address
from despina.protocol.settings import EngineSettings
from despina.system import cuda_driver

NEW = """\
hostname: localhost
port: 8000
model: some/model
backend: "pytorch"
free_gpu_memory_fraction: 0.25
disable_overlap_scheduler: True
conditional_disagg_config:
  max_local_prefill_length: 100
context_servers:
  num_instances: 2
  tensor_parallel_size: 2
  pipeline_parallel_size: 1
  router:
    type: load_balancing
    use_tokens: true
  kv_cache_config:
    free_gpu_memory_fraction: 0.2
    enable_block_reuse: false
  cache_transceiver_config:
    backend: DEFAULT
  urls:
    - "localhost:8001"
    - "localhost:8002"
generation_servers:
  router:
    type: kv_cache_aware
  urls:
    - "[::1]:8003"
"""


def read(tmp_path, content):
    path = tmp_path / "cluster.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_cluster_file(path, {})


def test_the_new_spelling(tmp_path):
    file = read(tmp_path, NEW)
    plan, (first, _, last) = file.plan, file.plan.workers
    assert all(each.quiet for each in file.diagnostics)
    assert (plan.first_ranks, plan.locate_rank(3), plan.max_local_prefill) == (
        [0, 2, 4, 5],
        (1, 1),
        100,
    )
    assert plan.routers == {"context": "least_tokens", "generation": "prefix"}
    assert (first.settings.gpu_memory_fraction, first.settings.reuse_prefixes) == (0.2, False)
    assert (last.settings.gpu_memory_fraction, last.url) == (0.25, Address("::1", 8003))


@pytest.mark.parametrize(
    "saved",
    [
        NEW.replace("\n", "\r\n").encode("utf-8-sig"),
        NEW.encode("utf-16"),
        NEW.replace("  ", "\t").replace(": ", ":\t"),
        NEW.upper().replace("SOME/MODEL", "some/model"),
        "---\n# A comment\n" + NEW.replace("\n", "  \n").rstrip(),
        NEW.replace("router:\n    type: load_b", "router_type: tokens_load_b")
        .replace("    use_tokens: true\n", "")
        .replace("backend:", "pytorch_backend_config: {use_cuda_graph: no}\nbackend:", 1),
        NEW.replace("  pipeline_parallel_size: 1", "  <<: {tensor_parallel_size: 9}"),
        re.sub(r": ([\d.]+|true|false)\n", r': "\1"\n', NEW),
    ],
    ids=["bom and crlf", "utf-16", "tabs", "upper case", "comments", "old", "merge key", "quoted"],
)
def test_other_forms_read_the_same(tmp_path, saved):
    file = read(tmp_path, saved)
    assert file.plan == read(tmp_path, NEW).plan and all(each.quiet for each in file.diagnostics)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("num_instances: 2", "num_instances: 3", 21, "num_instances is 3, but urls lists 2"),
        ("num_instances: 2", "num_instances: 0", 10, "a whole number from 1"),
        (":8002", ":8001", 21, "lists localhost:8001 twice"),
        (":8002", "", 21, "Write each as HOST:PORT"),
        ("[::1]:8003", "localhost:8001", 27, "their options must be equal"),
        ("pipeline_parallel_size: 1", "context_parallel_size: 2", 12, "parallel_size must be 1"),
        ("pipeline_parallel_size: 1", "model: other", 12, "differs from the one on line 3"),
        ("pipeline_parallel_size: 1", "num_instances: 1", 12, "given twice"),
        ("parallel_size: 2", "parallel_size: two", 11, "tensor_parallel_size must be from 1"),
        ("fraction: 0.2\n", "fraction: [1]\n", 17, "must be above 0"),
        ("kv_cache_aware", "kv_cache_awre", 26, "Did you mean 'kv_cache_aware'?"),
        ("model: some/model", "", None, "model is not set"),
        ("generation_servers", "generation", None, "generation_servers must be a section"),
        ("port: 8000", "port: [", 4, "not valid YAML"),
        ("port: 8000", "disagg_cluster: {cluster_uri: x}", 2, "List the workers in urls"),
        ("port: 8000", "a: &a {b: *a}", None, "levels"),
        ("port: 8000", "a: " + "[" * 5000, None, "levels"),
        ("port: 8000", "a: !!python/name:os.system", 2, "not valid YAML"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_fault_has_its_line(tmp_path, old, new, line, message):
    faults = [each for each in read(tmp_path, NEW.replace(old, new)).diagnostics if each.fatal]
    assert [each.line for each in faults if message in each.message] == [line], faults


def test_check_prints_the_plan_or_the_faults(qwen, tmp_path):
    path = cluster_file(tmp_path, qwen, tp(2), tp(4, num_instances=2), max_seq_lenn=5)
    result = despina("check", path)
    rows = [line.split()[:2] for line in result.stdout.splitlines()[1:4]]
    assert rows == [["context-0", "0-1"], ["generation-0", "2-5"], ["generation-1", "6-9"]]
    assert "10 ranks, for 2 nodes" in result.stdout and result.returncode == 0
    assert "Did you mean 'max_seq_len'?" in result.stdout
    result = despina("check", cluster_file(tmp_path, qwen, tp(3)))
    assert "size of 3 does not divide" in result.stdout and result.returncode == 1


def test_the_batch_script_counts_and_quotes(tmp_path):
    folder = tmp_path / "it's $(here)\n#SBATCH --nodes=9"
    folder.mkdir()
    path = cluster_file(folder, "some/model", tp(2), tp(4, num_instances=2), gpus_per_node=4)
    script = despina("slurm", path).stdout
    header = script.partition("\necho")[0].splitlines()  # sbatch reads no further.
    assert {"#SBATCH --nodes=3", "#SBATCH --ntasks=10", "#SBATCH --gpus-per-node=4"} < set(header)
    assert "#SBATCH --ntasks-per-node=4" in header and "#SBATCH --nodes=9" not in header
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s|" "$@"')
    (tmp_path / "srun").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_CPUS_PER_TASK": "6"}
    ran = subprocess.run(["sh"], input=script, env=env, capture_output=True, text=True)
    assert ran.stdout.endswith(f"|serve|{path}|--host|0.0.0.0|")
    assert "|--cpus-per-task=6|" in ran.stdout


def test_a_task_finds_its_place_in_an_allocation(monkeypatch):
    assert expand_hosts("r[1-2]n[08-09,7],x") == [
        "r1n08",
        "r1n09",
        "r1n7",
        "r2n08",
        "r2n09",
        "r2n7",
        "x",
    ]
    variables = {"JOB_ID": "7", "PROCID": "3", "NTASKS": "5", "NODELIST": "gpu[9-11]"}
    for name, value in (variables | {"TASKS_PER_NODE": "2(x2),1"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert current_task() is None  # The batch script itself.
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    task = current_task()
    assert (task.local_rank, task.local_size, task.rendezvous(1, 4, None).host) == (1, 2, "gpu11")


def launched(monkeypatch, variables):
    for each in f"SLURM_JOB_ID=7 {variables}".split():
        monkeypatch.setenv(*each.split("=", 1))
    return current_task()


HYDRA = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"
STEP = "SLURM_STEP_ID=0 SLURM_NODELIST=a,b"
PROXY = f"{STEP} SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_TASKS_PER_NODE=1(x2)"
SRUN = f"{STEP} SLURM_PROCID=3 SLURM_NTASKS=4 SLURM_TASKS_PER_NODE=2(x2)"


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (f"{HYDRA} {PROXY}", (1, 2, "")),  # srun starts one of mpirun's proxies on each node.
        (f"{HYDRA} {PROXY} PMI_JOBID=7.0", (1, 2, "")),
        ("PMI_RANK=3 PMI_SIZE=4 SLURM_PROCID=0 SLURM_NTASKS=4", (3, 4, "")),  # In a batch script.
        (f"{SRUN} PMI_RANK=3 PMI_SIZE=4 PMI_JOBID=7.0", (1, 2, "aabb")),  # srun --mpi=pmi2
    ],
)
def test_mpirun_in_an_allocation_is_told_from_srun(monkeypatch, variables, place):
    task = launched(monkeypatch, variables)
    assert (task.rank, task.size) == (3, 4)
    assert (task.local_rank, task.local_size, "".join(task.hosts)) == place


@pytest.mark.parametrize(
    ("variables", "num_visible", "place"),
    [
        ("SLURM_GPUS_PER_TASK=1", 1, (0, None)),
        ("SLURM_TRES_PER_TASK=cpu=2,gres/gpu=1", 1, (0, None)),
        ("SLURM_GPUS_PER_TASK=1", 2, (1, None)),  # With --gpu-bind=none.
        ("SLURM_TRES_PER_TASK=cpu=2", 1, (0, 40)),  # They really share it.
    ],
)
def test_a_task_with_its_own_gpu_gets_all_of_it(monkeypatch, caplog, variables, num_visible, place):
    monkeypatch.setattr(cuda_driver, "count_gpus", lambda: num_visible)
    monkeypatch.setattr(cuda_driver, "free_bytes", lambda _: 80)
    monkeypatch.setattr(placement, "weight_bytes", lambda *_: 10)
    task = launched(monkeypatch, f"{SRUN} {variables}")
    placed = placement.with_task_placement(EngineSettings(tp_size=4), None, task)
    assert (placed.gpu, placed.gpu_bytes) == place
    assert ("--gpu-bind=none" in caplog.text) == (place == (0, None))
