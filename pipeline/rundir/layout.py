"""The names and records of a run directory, for its writers and its readers."""

from pathlib import Path

import msgspec

FORMAT_VERSION = 2  # the newest: its events may be compressed
PLAIN_FORMAT_VERSION = 1  # which is still written where they are not
RECORD_FILE = "run.json"
EVENTS_FILE = "events.jsonl"
COMPRESSED_EVENTS_FILE = "events.jsonl.gz"  # in a folder that has both, this one is the earlier
OWNER_FILE = ".owner.json"
REPORTED_FILES = (EVENTS_FILE, COMPRESSED_EVENTS_FILE, RECORD_FILE)
RANK_PREFIX = "rank_"
LAUNCHER_PREFIX = "launcher_"


class Attempt(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The record of one attempt of one process."""

    attempt: int
    host: str
    pid: int
    started: float
    ended: float | None = None
    status: str | None = None
    command: list[str] = []
    launch: str | None = None  # the same for all ranks that were started together
    parent: str | None = None  # torchrun's agent, which outlives its workers' restarts
    restarts: int = 0  # by Slurm
    elastic_restarts: int = 0  # by torchrun
    slurm: dict[str, str] = {}  # job_id, job_name, array_task_id, step_id, partition, nodes, ...


class MachineRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The machine that a process ran on."""

    cpu: str | None = None
    cpus: int | None = None
    memory_bytes: int | None = None
    gpus: list[str] = []


class RunRecord(msgspec.Struct, kw_only=True):
    """`run.json`. Every rank's folder and every launcher's has its own."""

    format_version: int
    hardware: MachineRecord = msgspec.field(default_factory=MachineRecord)
    software: dict[str, str] = {}  # trainvitals, python, platform, torch, cuda, lightning
    attempts: list[Attempt] = []


class _Version(msgspec.Struct):
    """The one field that every format has."""

    format_version: int


def format_version_of(record: bytes) -> int:
    """Read on its own, since the rest of a newer `run.json` may not decode."""
    return msgspec.json.decode(record, type=_Version).format_version


def rank_folder(root: Path, rank: int) -> Path:
    return root / f"{RANK_PREFIX}{rank}" if rank else root
