"""A Slurm job: its label, and what only Slurm knows, such as why it is being stopped."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

STOP_FINDING = "stopped_by_slurm"  # its evidence has the `reason`
STOP_REASONS = {
    "timed_out": "Slurm stopped the job at its time limit.",
    "requeued": "Slurm requeued the job.",
    "cancelled": "The job was cancelled.",
    "preempted": "Slurm preempted the job.",
    "node_failed": "Slurm stopped the job because one of its nodes failed.",
}

_FIELDS = ("JobID", "State", "Reason", "RestartCnt", "StartTime", "EndTime", "BatchFlag")
_FORMAT = ",".join(f"{name}:|" for name in (*_FIELDS, "PreemptTime", "Name"))
_PATIENCE_S = 3.0  # a busy controller can take minutes


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job as the controller lists it, which is until some minutes after its end."""

    name: str
    state: str
    reason: str
    restarts: int
    started: int | None
    ends: int | None
    is_batch: bool
    preempted: bool

    def stop_reason(self, restarts: int) -> str | None:
        """Why Slurm stopped the run that began after so many restarts, if it did."""
        # While a job is being stopped, COMPLETING hides the state that it will end in.
        if self.restarts > restarts:
            return "requeued"
        if self.state == "TIMEOUT" or (self.state, self.reason) == ("COMPLETING", "TimeLimit"):
            return "timed_out"
        if self.state == "NODE_FAIL" or (self.state, self.reason) == ("COMPLETING", "NodeDown"):
            return "node_failed"
        if self.preempted:
            return "preempted"
        return "cancelled" if self.state == "CANCELLED" else None

    @property
    def is_active(self) -> bool:
        """Whether it may still have processes."""
        return self.state in ("RUNNING", "SUSPENDED", "STOPPED", "COMPLETING", "SIGNALING")


def job_label(slurm: Mapping[str, str]) -> str | None:
    """The id that `squeue` shows: 123, or 123_4 for a task of an array. None outside Slurm."""
    if "array_job_id" in slurm and "array_task_id" in slurm:
        return f"{slurm['array_job_id']}_{slurm['array_task_id']}"
    return slurm.get("job_id")


def _squeue(job_id: str, *options: str) -> list[str] | None:
    if not job_id.isdecimal():
        return None
    # SQUEUE_ variables would filter the answer.
    environment = {name: text for name, text in os.environ.items() if name[:7] != "SQUEUE_"}
    try:
        return subprocess.run(
            ["squeue", "--noheader", f"--jobs={job_id}", *options],
            env={**environment, "SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_PATIENCE_S,
            check=True,
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None


def find_job(job_id: str) -> Job | None:
    """None if Slurm is not there, does not answer in time, or has forgotten the job."""
    for line in _squeue(job_id, "--states=all", f"--Format={_FORMAT}") or ():
        cells = line.removesuffix("|").split("|", len(_FIELDS) + 1)
        # One task of an array has the id of the whole array, for which all are listed.
        if len(cells) == len(_FIELDS) + 2 and cells[0] == job_id and cells[3].isdecimal():
            _, state, reason, restarts, started, ends, batch, preempted, name = cells
            return Job(
                name=name,
                state=state,
                reason=reason,
                restarts=int(restarts),
                started=int(started) if started.isdecimal() else None,
                ends=int(ends) if ends.isdecimal() else None,
                is_batch=batch != "0",
                preempted=preempted.isdecimal(),
            )
    return None


def running_steps(job_id: str) -> set[str] | None:
    lines = _squeue(job_id, "--steps", "--format=%i")
    return None if lines is None else {line.strip().rpartition(".")[2] for line in lines}
