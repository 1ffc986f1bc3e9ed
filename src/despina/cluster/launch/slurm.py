"""A batch script that runs a plan under Slurm."""

import shlex
from collections.abc import Sequence

from despina.cluster.config.plan import Plan


def batch_script(plan: Plan, command: Sequence[str], ranks_per_node: int, *, gpus: bool) -> str:
    nodes = -(-plan.num_ranks // ranks_per_node)
    per_node = min(plan.num_ranks, ranks_per_node)
    options = ["job-name=despina", f"nodes={nodes}", f"ntasks={plan.num_ranks}"]
    options += [f"ntasks-per-node={per_node}"]
    # Not gpus-per-task, which would hide the tasks' GPUs from each other.
    options += [f"gpus-per-node={per_node}", "cpus-per-task=2"] * gpus
    ranks = [
        f"#   {worker.name}: {worker.settings.num_ranks} from task {first}"
        for worker, first in zip(plan.workers, plan.first_ranks, strict=False)
    ]
    srun = f"srun --mpi=none --ntasks-per-node={per_node} --distribution=block:block"
    # From 22.05 to 23.11, srun does not inherit this from sbatch.
    cpus = '${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"}'
    return "\n".join(
        [
            "#!/bin/sh",
            *(f"#SBATCH --{option}" for option in options),
            "# Add a partition, an account or a time limit here, or as flags of sbatch.",
            "",
            "# Each task runs one rank, and restarts it if it dies. Task 0 serves the clients.",
            *ranks,
            'echo "despina will serve on $(hostname)."',
            f"exec {srun} --kill-on-bad-exit \\",
            f"    {cpus} \\",
            f"    {shlex.join(command)}",
        ]
    )
