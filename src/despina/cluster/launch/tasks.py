"""This process's place among the tasks that `srun` or `mpirun` started. MPI itself is not used."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping

import msgspec

from despina.cluster.config.plan import Plan
from despina.errors import StartupError
from despina.protocol.messages import Address

TASK_VARIABLE = "DESPINA_TASK"  # Stands in for the launcher's variables, where they were removed.
LAUNCHERS_PREFIXES = "OMPI_", "PMI_", "PMIX_", "SLURM_", "MPI_", "HYDRA_", "I_MPI_"

_FIRST_PORT, _NUM_PORTS = 20000, 8000  # Below Linux's ephemeral ports.
_HOSTS = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_COUNTS = re.compile(r"(\d+)(?:\(x(\d+)\))?")


class Task(msgspec.Struct, frozen=True, kw_only=True):
    rank: int
    size: int
    local_rank: int  # Among the tasks of its machine.
    local_size: int
    job: str  # The same for all tasks, and unlike any other job's.
    hosts: list[str] = []  # By rank, if the launcher tells.
    has_own_gpu: bool = False  # The launcher gave it one, and may have hidden the other tasks'.

    @property
    def bind_host(self) -> str:
        return "127.0.0.1" if self.local_size == self.size else "0.0.0.0"

    def rendezvous_port(self, worker_index: int) -> int:
        """Every task can work this out by itself."""
        first = _FIRST_PORT + zlib.crc32(self.job.encode()) % _NUM_PORTS
        return _number(os.environ, "MASTER_PORT", default=first) + worker_index

    def rendezvous(self, worker_index: int, first_rank: int, url: Address | None) -> Address:
        """Where the task that leads that worker can be reached."""
        if self.local_size == self.size:
            host = "127.0.0.1"
        elif self.hosts:
            host = self.hosts[first_rank]
        else:
            host = url.host if url else "" if first_rank else os.environ.get("MASTER_ADDR", "")
        if not host:
            raise StartupError(
                "The tasks are on several machines, and the launcher does not say on which. Give "
                "each worker's urls in a cluster file, or for one worker set MASTER_ADDR to the "
                "first task's machine."
            )
        return Address(host, self.rendezvous_port(worker_index))

    def check_fits(self, plan: Plan) -> None:
        if plan.num_ranks != self.size:
            parts = " + ".join(str(each.settings.num_ranks) for each in plan.workers)
            raise StartupError(
                f"{self.size} tasks were started, but the workers have {plan.num_ranks} ranks "
                f"({parts}). Start {plan.num_ranks} tasks, or change the sizes or replicas."
            )


def current_task() -> Task | None:
    """None unless this process is one of several tasks."""
    environment = os.environ
    if task := handed_down_task():
        return task
    if _is_under_mpirun(environment) or "SLURM_PROCID" not in environment:
        task = _of_mpirun(environment)
    elif "SLURM_JOB_ID" in environment and "SLURM_STEP_ID" not in environment:
        return None  # A batch script has the variables of its first task, but runs only once.
    else:
        task = _of_srun(environment)
    return task if task.size > 1 else None


def handed_down_task() -> Task | None:
    """The first task, as seen by a program that `trtllm-llmapi-launch` runs."""
    given = os.environ.get(TASK_VARIABLE)
    return msgspec.json.decode(given, type=Task) if given else None


def expand_hosts(listed: str) -> list[str]:
    """Expand a Slurm host list, such as "a[1-3,07],b"."""
    return [host for pattern in _HOSTS.findall(listed) for host in _expanded(pattern)]


def _is_under_mpirun(environment: Mapping[str, str]) -> bool:
    """In an allocation, its tasks also inherit Slurm's variables, which are another process's.

    `srun --mpi=pmi2` sets PMI_RANK too, but with PMI_JOBID, and without Hydra's MPI_LOCALRANKID.
    """
    if "OMPI_COMM_WORLD_RANK" in environment or "MPI_LOCALRANKID" in environment:
        return True
    return "PMI_RANK" in environment and "PMI_JOBID" not in environment


def _of_mpirun(environment: Mapping[str, str]) -> Task:
    rank = _number(environment, "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", default=0)
    size = _number(environment, "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", default=1)
    local = "OMPI_COMM_WORLD_LOCAL_"
    jobs = map(environment.get, ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID"))
    return Task(
        rank=rank,
        size=size,
        local_rank=_number(environment, f"{local}RANK", "MPI_LOCALRANKID", default=rank),
        local_size=_number(environment, f"{local}SIZE", "MPI_LOCALNRANKS", default=size),
        job=next(filter(None, jobs), ""),
    )


def _of_srun(environment: Mapping[str, str]) -> Task:
    def of_step(name: str, default: str) -> str:
        return environment.get(f"SLURM_STEP_{name}") or environment.get(f"SLURM_{name}", default)

    rank = _number(environment, "SLURM_PROCID", default=0)
    size = _number(environment, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=1)
    runs = _COUNTS.findall(of_step("TASKS_PER_NODE", ""))
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    nodes = expand_hosts(of_step("NODELIST", ""))
    hosts = [node for node, count in zip(nodes, counts, strict=False) for _ in range(count)]
    if len(hosts) != size:
        hosts = []
    local_rank = hosts[:rank].count(hosts[rank]) if hosts else rank
    if hosts and _number(environment, "SLURM_LOCALID", default=local_rank) != local_rank:
        raise StartupError("The tasks must fill each node in turn. Use srun --distribution=block.")
    return Task(
        rank=rank,
        size=size,
        local_rank=local_rank,
        local_size=hosts.count(hosts[rank]) if hosts else size,
        job=".".join(environment.get(f"SLURM_{name}_ID", "") for name in ("JOB", "STEP")),
        hosts=hosts,
        has_own_gpu="SLURM_GPUS_PER_TASK" in environment
        or "gpu" in environment.get("SLURM_TRES_PER_TASK", ""),
    )


def _expanded(pattern: str) -> Iterator[str]:
    head, _, rest = pattern.partition("[")
    spans, _, tail = rest.partition("]")
    if not rest:
        yield head
        return
    for first, _, last in (span.partition("-") for span in spans.split(",")):
        for number in range(int(first), int(last or first) + 1):
            yield from _expanded(f"{head}{number:0{len(first)}}{tail}")


def _number(environment: Mapping[str, str], *names: str, default: int) -> int:
    for name in names:
        if text := environment.get(name, "").strip():
            if not text.isdecimal():
                raise StartupError(f"{name} must be a whole number, not {text[:40]!r}.")
            return int(text)
    return default
