"""Finds the run directory that a user means, and the writers' folders in it."""

import os
import re
from pathlib import Path

from trainvitals.pipeline.faults import ConfigError, say
from trainvitals.pipeline.rundir.layout import (
    EVENTS_FILE,
    LAUNCHER_PREFIX,
    RANK_PREFIX,
    RECORD_FILE,
)

_RANK_FOLDER = re.compile(rf"{RANK_PREFIX}([1-9][0-9]{{0,5}})")
_DEEPEST = 4  # logs/name/version_0/vitals
_MOST_FOLDERS = 5000  # a folder given by mistake may hold a data set


def rank_of(folder: Path) -> int | None:
    match = _RANK_FOLDER.fullmatch(folder.name)
    return int(match[1]) if match else None


def _written(folder: Path) -> bool:
    return os.path.isfile(folder / EVENTS_FILE) or os.path.isfile(folder / RECORD_FILE)


def _children(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(Path(entry) for entry in entries if entry.is_dir())
    except OSError:
        return []


def _is_part(folder: Path) -> bool:
    return rank_of(folder) is not None or folder.name.startswith(LAUNCHER_PREFIX)


def writer_folders(root: Path) -> list[Path]:
    parts = [child for child in _children(root) if _is_part(child)]
    return [folder for folder in (root, *parts) if _written(folder)]


def _last_written(root: Path) -> float:
    files = [
        folder / name for folder in writer_folders(root) for name in (EVENTS_FILE, RECORD_FILE)
    ]
    return max(file.stat().st_mtime for file in files if file.is_file())


def find_run(given: Path) -> Path:
    """Accepts a run directory, a file or a rank's folder in one, or a folder above some."""
    if not os.path.exists(given):
        raise ConfigError(f"{given} does not exist")
    folder = given if given.is_dir() else given.parent
    if not given.is_dir() and not _written(folder):
        raise ConfigError(f"{given} is a file; give the run directory, which holds {EVENTS_FILE}")
    if not os.access(folder, os.R_OK | os.X_OK):
        raise ConfigError(f"{folder} cannot be read: permission denied")
    if _is_part(folder.resolve()) and _written(folder):
        say(f"{folder} is one part of a run; reading all of it")
        return folder.resolve().parent
    if writer_folders(folder):
        return folder
    runs = _runs_below(folder)
    if not runs:
        raise ConfigError(
            f"{folder} holds no run: there is no {EVENTS_FILE} in it or below it. "
            "Training prints its run directory as it starts"
        )
    newest = max(runs, key=_last_written)
    say(f"reading {newest}" + (f", the newest of {len(runs)} runs" if len(runs) > 1 else ""))
    return newest


def _runs_below(top: Path) -> list[Path]:
    runs: list[Path] = []
    level, budget = [top], _MOST_FOLDERS
    for _ in range(_DEEPEST):
        children = [c for folder in level for c in _children(folder) if not c.name.startswith(".")]
        level = []
        for child in children[:budget]:
            (runs if writer_folders(child) else level).append(child)
        budget = max(budget - len(children), 0)
    return runs
