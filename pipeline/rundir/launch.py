"""What the environment says about how this process was started: Slurm, torchrun or MPI."""

import functools
import hashlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import psutil

from trainvitals.pipeline.rundir.slurm import find_job, job_label

# How `trainvitals run` tells the command that it watches where and how to record.
DIR_VARIABLE = "TRAINVITALS_DIR"
CONFIG_VARIABLE = "TRAINVITALS_CONFIG"
# Set for the launcher's own idle process: the socket to it, and the id of the command.
WITNESS_VARIABLE = "TRAINVITALS_WITNESS"

_SLURM_FACTS = {
    "job_id": "SLURM_JOB_ID",
    "job_name": "SLURM_JOB_NAME",
    "array_job_id": "SLURM_ARRAY_JOB_ID",
    "array_task_id": "SLURM_ARRAY_TASK_ID",
    "step_id": "SLURM_STEP_ID",
    "task": "SLURM_PROCID",
    "node": "SLURMD_NODENAME",
    "partition": "SLURM_JOB_PARTITION",
    "nodes": "SLURM_JOB_NUM_NODES",
    "tasks": "SLURM_NTASKS",
    "cpus_per_task": "SLURM_CPUS_PER_TASK",
    "gpus_on_node": "SLURM_GPUS_ON_NODE",
    "memory_per_node_mb": "SLURM_MEM_PER_NODE",
}


@dataclass(frozen=True, kw_only=True)
class Launch:
    """This process's place in its job."""

    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    node_devices: tuple[int, ...] | None = None  # the CUDA ordinals that a Trainer uses here
    name: str | None = None  # the same for ranks started together, and safe as a folder name
    parent: str | None = None
    restarts: int = 0
    elastic_restarts: int = 0
    deadline: float | None = None
    command: Sequence[str] = field(default_factory=lambda: sys.orig_argv)
    slurm: dict[str, str] = field(default_factory=dict)


def _number(environment: Mapping[str, str], *names: str, default: int = 0) -> int:
    values = (environment.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), default)


def _tasks_on_this_node(environment: Mapping[str, str]) -> int:
    """Slurm abbreviates the counts for four nodes as `2(x3),1`."""
    listing = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get(
        "SLURM_TASKS_PER_NODE"
    )
    node = _number(environment, "SLURM_NODEID")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listing or ""):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return _number(environment, "SLURM_NTASKS_PER_NODE", default=1)


def _ranks(environment: Mapping[str, str]) -> tuple[int, int, int, int]:
    for names in (
        ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
        tuple(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE")),
    ):
        if environment.get(names[0], "").isdecimal():
            rank, local_rank, world, local_world = (_number(environment, name) for name in names)
            # DeepSpeed's launcher has its own name for the last.
            return rank, local_rank, world, local_world or _number(environment, "LOCAL_SIZE")
    # A batch script sees the whole job's task count too, yet it is one process.
    rank = _number(environment, "SLURM_PROCID")
    if not rank and _number(environment, "SLURM_STEP_ID", default=2**32) > 2**31:
        return 0, 0, 1, 1
    world = _number(environment, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    return rank, _number(environment, "SLURM_LOCALID"), world, _tasks_on_this_node(environment)


def parent_process() -> str:
    try:
        parent = psutil.Process(os.getppid())
        return f"{parent.pid}@{parent.create_time():.0f}"
    except psutil.Error:
        return str(os.getppid())


def _short_name(prefix: str, identity: str) -> str:
    return f"{prefix}-{hashlib.sha256(identity.encode(errors='replace')).hexdigest()[:8]}"


def _name(environment: Mapping[str, str], slurm: dict[str, str], world_size: int) -> str | None:
    if job := job_label(slurm):
        step = f".{slurm['step_id']}" if "step_id" in slurm else ""
        return re.sub(r"[^\w.-]", "_", f"slurm-{job}{step}")
    run_id = environment.get("TORCHELASTIC_RUN_ID")
    if run_id not in (None, "", "none"):
        return _short_name("torchrun", str(run_id))
    if run_id is None and world_size == 1:
        return None
    meeting_place = [environment.get(n) for n in ("MASTER_ADDR", "MASTER_PORT", "PMIX_NAMESPACE")]
    return _short_name("ranks", f"{meeting_place} {world_size}")


_job_at_start = functools.cache(find_job)


def detect_launch(environment: Mapping[str, str] = os.environ) -> Launch:
    rank, local_rank, world_size, local_world_size = _ranks(environment)
    world_size = max(world_size, rank + 1)
    slurm = {fact: environment[name] for fact, name in _SLURM_FACTS.items() if name in environment}
    deadline = _number(environment, "SLURM_JOB_END_TIME") or None
    # Slurm sets no times before 23.02, and never says whether the job is an interactive one.
    if not rank and "node" in slurm and (job := _job_at_start(slurm.get("job_id", ""))):
        deadline = job.ends or deadline
        if job.is_batch and job.started:
            slurm["batch_start"] = str(job.started)
    return Launch(
        rank=rank,
        local_rank=local_rank,
        world_size=world_size,
        local_world_size=max(local_world_size, local_rank + 1),
        name=_name(environment, slurm, world_size),
        parent=parent_process() if "TORCHELASTIC_RUN_ID" in environment else None,
        restarts=_number(environment, "SLURM_RESTART_COUNT"),
        elastic_restarts=_number(environment, "TORCHELASTIC_RESTART_COUNT"),
        deadline=deadline,
        slurm=slurm,
    )
