"""`trainvitals run`: records the GPUs and the process tree of any command."""

import argparse
import os
import shlex
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import msgspec

from trainvitals.autoload import with_hooks
from trainvitals.cli.child import Child, die_as_the_child_did
from trainvitals.cli.slurm_stop import SlurmStop
from trainvitals.pipeline.config.loader import config_file
from trainvitals.pipeline.ending import ending_of_exit_code
from trainvitals.pipeline.faults import ConfigError, say
from trainvitals.pipeline.rundir.launch import CONFIG_VARIABLE, Launch, detect_launch
from trainvitals.pipeline.runtime import Runtime
from trainvitals.report.listing import leave_summary
from trainvitals.sources.host.cgroup import oom_kill_count
from trainvitals.wiring import configure, gaps_for_report, start_launcher, watched_environment

_NOT_FOUND, _CANNOT_EXECUTE = 127, 126  # as a shell has them


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ConfigError("give a command to watch: trainvitals run -- python train.py")
    config = configure(args.config, args.dir)
    if shutil.which(command[0]) is None:
        exists = os.path.exists(command[0])
        say(f"{command[0]}: {'cannot be executed' if exists else 'command not found'}")
        return _CANNOT_EXECUTE if exists else _NOT_FOUND

    child = Child()
    launch = replace(detect_launch(), command=command)
    runtime = start_launcher(config, launch, command)
    if runtime is None:
        status = _run_child(child, command, os.environ, lambda _: None)
    else:
        status = _watch(child, command, args, launch, runtime)
    if status < 0:
        die_as_the_child_did(-status)
    return status if status >= 0 else 128 - status


def _watch(
    child: Child, command: list[str], args: argparse.Namespace, launch: Launch, runtime: Runtime
) -> int:
    root, config = runtime.place.root, runtime.config
    if launch.rank == 0:
        for line in (f"recording to {root}", *gaps_for_report(config)):
            say(line)
    environment = with_hooks(os.environ | watched_environment(root), enabled=not args.no_hooks)
    if args.config is not None:
        environment[CONFIG_VARIABLE] = str(config_file(args.config))

    stop = SlurmStop(launch, runtime)
    began, kills_before = time.monotonic(), oom_kill_count()
    status = _run_child(child, command, environment, stop.on_signal)
    with runtime.faults.surviving("launcher"):  # the command's status must come through
        stop.on_exit(status)
    ending = ending_of_exit_code(status)
    if status and kills_before is not None and (kills := oom_kill_count()) is not None:
        ending = msgspec.structs.replace(ending, oom_killed=kills > kills_before)
    with runtime.faults.surviving("launcher"):
        runtime.close(ending)
    if launch.rank == 0 and config.summary:
        say(f"see what happened: trainvitals report {shlex.quote(str(root))}")
    leave_summary(runtime.run, time.monotonic() - began)
    return status


def _run_child(
    child: Child,
    command: list[str],
    environment: Mapping[str, str],
    on_signal: Callable[[int], None],
) -> int:
    try:
        return child.run(command, environment, on_signal)
    except OSError as error:
        say(f"{command[0]}: {error.strerror}")
        return _CANNOT_EXECUTE
