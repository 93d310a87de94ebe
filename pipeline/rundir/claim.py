"""Chooses a run directory and an attempt number, on which ranks agree without talking."""

import errno
import itertools
import os
import re
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from trainvitals.pipeline.faults import ConfigError
from trainvitals.pipeline.rundir.launch import Launch
from trainvitals.pipeline.rundir.layout import LAUNCHER_PREFIX, Attempt, rank_folder
from trainvitals.pipeline.rundir.open_folder import OpenFolder
from trainvitals.pipeline.rundir.ownership import FolderBusy, Ownership, is_live
from trainvitals.pipeline.rundir.record import last_attempt
from trainvitals.pipeline.rundir.requeue import is_from_before, requeued_run

DEFAULT_PARENT = "vitals"
TRIAL_PREFIX = "trial_"
_NO_ROOM = (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", None))
_START_SKEW_S = 60.0  # how far apart ranks may start, clock differences included


@dataclass(frozen=True)
class ClaimedFolder:
    """A folder that this process has claimed."""

    root: Path
    dir: Path
    attempt: int
    ownership: Ownership

    @property
    def folder(self) -> OpenFolder:
        """`dir`, held open."""
        return self.ownership.folder


def claim(
    launch: Launch,
    root: Path | None,
    *,
    attempt: int | None = None,
    launcher: bool = False,
    parent: Path | None = None,
) -> ClaimedFolder:
    """Claims this rank's folder in `root` or, without one, in a run directory under `parent`.

    Raises ConfigError only for a `root` that is the wrong choice. A full disk is an OSError.
    """
    if root is None:
        return _claim_under(parent or Path.cwd() / DEFAULT_PARENT, launch, launcher)
    with _blaming_the_choice(root):
        return _claim_in(root, launch, attempt, launcher)


def claim_near(launch: Launch, root: Path) -> ClaimedFolder:
    """Claims `root` or, if another writer has it, the first free one of `root-2`, `root-3`..."""
    for number in itertools.count(1):
        with suppress(FolderBusy):
            return claim(launch, _numbered(root, number))
    raise AssertionError


def claim_trial(launch: Launch, root: Path, since: float, *, trains: bool) -> ClaimedFolder:
    """Claims a run for one trial of a command that began at `since`: `root`, `root/trial_2`...

    Work that does not train belongs to the latest trial, if that has ended.
    """

    def trial(number: int) -> Path:
        return root if number == 1 else root / f"{TRIAL_PREFIX}{number}"

    def used(number: int) -> bool:
        last = last_attempt(rank_folder(trial(number), launch.rank))
        return last is not None and last.started >= since and not _restarted(last, launch)

    unused = (number for number in itertools.count(1) if not used(number))
    first = next(unused)
    latest = [] if trains or first == 1 else [first - 1]
    for number in itertools.chain(latest, [first], unused):
        with suppress(FolderBusy):
            place = claim(launch, trial(number))
            if number in latest or not used(number):  # a short trial may have come and gone
                return place
            place.ownership.release()
    raise AssertionError


@contextmanager
def _blaming_the_choice(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise OSError(error.errno, error.strerror, str(root)) from None
        raise ConfigError(f"cannot write to {root}: {error.strerror}") from None


def _numbered(folder: Path, number: int) -> Path:
    return folder if number == 1 else folder.with_name(f"{folder.name}-{number}")


def earlier_run(roots: Iterable[Path], launch: Launch) -> Path | None:
    """Which of `roots`, if any, this job wrote to before it was restarted."""
    if not (launch.restarts or launch.elastic_restarts):
        return None
    roots = list(roots)
    if continued := _continued(roots, launch, launcher=False):
        return continued
    attempts = ((last_attempt(root), root) for root in roots)
    mine = [(last.started, root) for last, root in attempts if last and _restarted(last, launch)]
    return max(mine)[1] if mine else None


def _continued(roots: Iterable[Path], launch: Launch, *, launcher: bool) -> Path | None:
    """After a requeue. A second agent in the same step does not continue the first one's run."""

    def unused(root: Path) -> bool:
        mine = last_attempt(_own_folder(root, launch, launcher))
        return mine is None or mine.restarts < launch.restarts or _restarted(mine, launch)

    requeued = launch.restarts and "job_id" in launch.slurm
    return requeued_run(filter(unused, roots), launch) if requeued else None


def _restarted(last: Attempt, launch: Launch) -> bool:
    if last.launch != launch.name:
        return False
    # torchrun counts a restart only on the node whose worker failed; the others keep their agent.
    same_agent = launch.parent is not None and last.parent == launch.parent
    return (
        launch.restarts > last.restarts
        or launch.elastic_restarts > last.elastic_restarts
        or (same_agent and last.pid != os.getpid())
    )


def _own_folder(root: Path, launch: Launch, launcher: bool) -> Path:
    if not launcher:
        return rank_folder(root, launch.rank)
    host = re.sub(r"[^\w.-]", "_", socket.gethostname())
    return root / (LAUNCHER_PREFIX + host + (f"_{launch.local_rank}" if launch.local_rank else ""))


def _claim_in(root: Path, launch: Launch, attempt: int | None, launcher: bool) -> ClaimedFolder:
    first_choice = _own_folder(root, launch, launcher)
    # Several launchers on one host may share a run, each around some of its ranks.
    others = (first_choice.with_name(f"{first_choice.name}_{n}") for n in itertools.count(1))
    folder = first_choice
    while True:
        mine = last_attempt(folder)  # refuses a newer format before anything is written
        folder.mkdir(parents=True, exist_ok=True)
        try:
            ownership = Ownership(folder, job=launch.slurm.get("job_id"), restarts=launch.restarts)
            break
        except FolderBusy:
            if not launcher:
                raise
            folder = next(others)
    if attempt is None:
        attempt = _next_attempt(mine, None if launcher or not launch.rank else root, launch)
    return ClaimedFolder(root, folder, attempt, ownership)


def _next_attempt(mine: Attempt | None, leader: Path | None, launch: Launch) -> int:
    """Follows rank 0, whether that has already begun this attempt or is yet to."""
    first = None if leader is None else last_attempt(leader)
    if leader is None or first is None:
        return 0 if mine is None else mine.attempt + 1
    not_joined = mine is None or mine.attempt < first.attempt
    same_launch = (first.launch, first.restarts) == (launch.name, launch.restarts)
    current = is_live(leader) or (first.ended is not None and first.started > _long_ago())
    return first.attempt if not_joined and same_launch and current else first.attempt + 1


def _long_ago() -> float:
    return psutil.Process().create_time() - _START_SKEW_S


def _claim_under(parent: Path, launch: Launch, launcher: bool) -> ClaimedFolder:
    parent.mkdir(parents=True, exist_ok=True)
    name = launch.name or time.strftime("%Y%m%d-%H%M%S")

    def root_number(number: int) -> Path:
        return _numbered(parent / name, number)

    steps = parent.glob(f"{name.partition('.')[0]}*")
    if continued := _continued(steps, launch, launcher=launcher):
        with suppress(FolderBusy):
            return _claim_in(continued, launch, None, launcher)
    number = next(n for n in itertools.count(1) if not root_number(n).exists())
    if launch.name and number > 1 and _belongs_in(root_number(number - 1), launch, launcher):
        number -= 1
    elif launch.world_size == 1 or not launch.name:
        number = next(n for n in itertools.count(number) if _made(root_number(n)))
    while True:
        try:
            return _claim_in(root_number(number), launch, None, launcher)
        except FolderBusy:
            number += 1


def _made(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def _belongs_in(root: Path, launch: Launch, launcher: bool) -> bool:
    """Whether the latest folder with this launch's name is this run's, or an earlier run's."""
    if launch.restarts and "job_id" in launch.slurm and is_from_before(root, launch):
        return False  # another step had this number before the requeue
    mine = last_attempt(_own_folder(root, launch, launcher))
    if mine is not None:
        return _restarted(mine, launch)
    if launch.restarts or launch.elastic_restarts:
        return True
    if launch.world_size == 1 and not launcher:
        return False
    return root.stat().st_mtime > _long_ago() or any(map(is_live, [root, *root.iterdir()]))
