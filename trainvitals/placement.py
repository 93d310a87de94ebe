"""Where an agent records, and as which rank: by a framework's word, or else the environment's."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainvitals.pipeline.config.loader import Config, run_folder
from trainvitals.pipeline.faults import ConfigError
from trainvitals.pipeline.rundir.claim import DEFAULT_PARENT, ClaimedFolder, claim, earlier_run
from trainvitals.pipeline.rundir.launch import Launch, detect_launch, parent_process
from trainvitals.session import Session
from trainvitals.sinks.tensorboard.sink import TensorBoardSink


@dataclass(frozen=True, kw_only=True)
class TrainerInfo:
    """What a framework knows about a job, for `Agent.start`."""

    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    node_devices: tuple[int, ...] | None = None  # the CUDA ordinals that it uses on this node
    # With no `dir`, the run goes in vitals/ in `log_dir`, or else under vitals/ in `root_dir`.
    log_dir: str | os.PathLike[str] | None = None
    root_dir: str | os.PathLike[str] | None = None
    tensorboard_dirs: Sequence[str | os.PathLike[str]] = ()  # where its own event files are
    # Returns rank 0's argument on every rank. It is called once, to agree on the folder.
    broadcast: Callable[[Any], Any] | None = None


def start_session(config: Config, info: TrainerInfo | None, earlier: Path | None) -> Session:
    """`earlier` is the run directory of this agent's previous attempt."""
    root = earlier or config.dir
    if info is None:
        launch = _launch_of_this_process()
        return Session(config, launch, lambda: claim(launch, root), announced=earlier)
    launch = replace(
        detect_launch(),
        rank=info.rank,
        local_rank=info.local_rank,
        world_size=info.world_size,
        local_world_size=info.local_world_size,
        node_devices=info.node_devices,
    )
    broadcast = info.broadcast if info.world_size > 1 else None
    if broadcast is not None and info.rank:
        told = broadcast(None)
        if isinstance(told, str):
            raise ConfigError(told)
        return Session(config, launch, lambda: claim(launch, told[0], attempt=told[1]))
    settled: tuple[Path, int] | str = "rank 0 could not start recording"
    try:
        config = _beside_tensorboard(config, info)
        session = Session(config, launch, lambda: _claim(info, launch, root), announced=earlier)
        settled = session.runtime.place.root, session.runtime.place.attempt
    except ConfigError as error:
        settled = str(error)
        raise
    finally:
        if broadcast is not None:
            broadcast(settled)
    return session


def _claim(info: TrainerInfo, launch: Launch, root: Path | None) -> ClaimedFolder:
    if root is not None:
        return claim(launch, root)
    if version := _local(info.log_dir):
        # A requeued job gets a new version from its logger, but continues our run.
        earlier = earlier_run(version.parent.glob(f"*/{DEFAULT_PARENT}"), launch)
        return claim(launch, earlier or version / DEFAULT_PARENT)
    return claim(launch, None, parent=(_local(info.root_dir) or Path.cwd()) / DEFAULT_PARENT)


def _local(folder: str | os.PathLike[str] | None) -> Path | None:
    """None for a remote folder, which is the framework's to use but not ours."""
    try:
        return None if folder is None else run_folder(folder)
    except ConfigError:
        return None


def _beside_tensorboard(config: Config, info: TrainerInfo) -> Config:
    """A live TensorBoard follows one file in a folder, so two writers must not share one."""
    if config.dir is None or config.dir not in map(_local, info.tensorboard_dirs):
        return config
    sinks = [
        replace(entry, options={"dir": Path(DEFAULT_PARENT), **entry.options})
        if entry.cls is TensorBoardSink
        else entry
        for entry in config.sinks
    ]
    return replace(config, sinks=tuple(sinks))


def _launch_of_this_process() -> Launch:
    """Reads the rank from torch.distributed if it is initialised, and else from the environment."""
    launch = detect_launch()
    torch = sys.modules.get("torch")
    if torch is None or not (
        torch.distributed.is_available() and torch.distributed.is_initialized()
    ):
        return launch
    rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    # Every rank must derive the launch's name from the same facts, whatever its environment holds.
    facts = {"MASTER_PORT": parent_process(), **os.environ}
    facts |= {"RANK": str(rank), "WORLD_SIZE": str(world_size)}
    local_rank, on_node = launch.local_rank, launch.local_world_size
    if (rank, world_size) != (launch.rank, launch.world_size):
        on_node = min(world_size, torch.cuda.device_count() or world_size)
        local_rank = rank % on_node
    return replace(detect_launch(facts), local_rank=local_rank, local_world_size=on_node)
