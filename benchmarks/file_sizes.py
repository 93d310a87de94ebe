"""Bytes and files that one rank with one GPU writes in an hour, from each kind's real size."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import quiet_scratch
from tests.readers import events
from tests.simulated_nvml import driver_env

STEPS_A_SECOND = 5


def bytes_per_event(event, rank):
    """Through the default sinks: the growth of the folder for a thousand more events."""
    from trainvitals import Agent

    sizes = []
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    for count in (1, 1001):
        with quiet_scratch() as folder:
            with Agent({"sources": {}}, dir=folder) as agent:
                for _ in range(count):
                    agent.publish(event)
            sizes.append(sum(f.stat().st_size for f in Path(folder).rglob("*") if f.is_file()))
    return (sizes[1] - sizes[0]) / 1000


def measure():
    import msgspec
    import torch

    from tests.toys import Toy, loader, trainer
    from trainvitals import GpuEvent, HostEvent, StepEvent, VitalsMonitor

    torch.cuda.is_available = lambda: False  # a CUDA build would believe the simulated driver
    with quiet_scratch() as folder:
        trainer(VitalsMonitor(dir=folder)).fit(Toy(step_s=0.02), loader(100))
        files = len(os.listdir(folder))
        latest = {kind: events(folder, kind)[-1] for kind in ("step", "gpu", "host")}
    step = latest["step"]
    step |= {"gpu_busy_s": step["compute_s"], "gpu_idle_s": step["other_s"]}  # as long as real ones
    an_hour = {"step": 3600 * STEPS_A_SECOND, "gpu": 3600, "host": 720}
    print(f"With the defaults at {STEPS_A_SECOND} steps a second; rank 0 left {files} files")
    for rank in (0, 1):
        each = {
            kind: bytes_per_event(msgspec.convert(event, StepEvent | GpuEvent | HostEvent), rank)
            for kind, event in latest.items()
        }
        hourly = sum(each[kind] * an_hour[kind] for kind in each)
        parts = ", ".join(f"{size:.0f} B a {kind} event" for kind, size in each.items())
        print(f"  rank {rank}: {parts}; {hourly / 1e6:.1f} MB an hour")


def main():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.file_sizes", "measure"]
        subprocess.run(command, env={**os.environ, **driver_env(Path(folder), gpus=1)}, check=True)


if __name__ == "__main__":
    measure() if "measure" in sys.argv else main()
