"""How a Slurm job is named to its user."""

from collections.abc import Mapping


def job_label(slurm: Mapping[str, str]) -> str | None:
    """The id that `squeue` shows: 123, or 123_4 for a task of an array. None outside Slurm."""
    if "array_job_id" in slurm and "array_task_id" in slurm:
        return f"{slurm['array_job_id']}_{slurm['array_task_id']}"
    return slurm.get("job_id")
