"""What a report costs in time and memory: `python -m benchmarks.report_speed [--quick]`.

The runs are generated, with every field that a GPU job records. The peer only decodes the same
file into the same structs with msgspec. The report is the whole command, imports included.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Union

import msgspec

from trainvitals.pipeline.encoding import json_lines
from trainvitals.pipeline.events import (
    BUILT_IN_EVENTS,
    GpuEvent,
    HostEvent,
    MetricsEvent,
    RunEvent,
    StepEvent,
)
from trainvitals.pipeline.rundir.layout import (
    EVENTS_FILE,
    FORMAT_VERSION,
    RECORD_FILE,
    RunRecord,
    rank_folder,
)
from trainvitals.report.live import LiveAnalysis

COMMAND = [sys.executable, "-c", "from trainvitals.cli.main import main; main()", "report"]
ROUNDS = 3
MB = 1e6


def events_of(rank, ranks):
    """Endless 50 ms steps, with polls and metrics at their default rates. The last rank is slow."""
    jitter = random.Random(rank).random
    slow = 0.01 if 0 < rank == ranks - 1 else 0.0
    now, step = 1.8e9, 0
    host = f"node-{rank // 8}"
    yield RunEvent(time=now, rank=rank, phase="start", host=host, world_size=ranks)
    while True:
        wait, forward, backward = jitter() / 1000, 0.015 + slow + jitter() / 1000, 0.03 - slow
        compute, other = forward + backward + 0.003, jitter() / 1000
        now += wait + compute + other
        yield StepEvent(
            time=now,
            rank=rank,
            stage="train",
            step=step,
            epoch=step // 5000,
            batch=step % 5000,
            samples=64,
            data_wait_s=round(wait, 6),
            transfer_s=0.0001,
            compute_s=round(compute, 6),
            other_s=round(other, 6),
            forward_s=round(forward, 6),
            backward_s=round(backward, 6),
            optimizer_s=0.003,
            gpu_busy_s=round(compute, 6),
            gpu_idle_s=round(wait, 6),
            gpu_util_start_pct=97.0,
            gpu_util_end_pct=97.0,
        )
        if step % 20 == 0:
            yield GpuEvent(
                time=now,
                rank=rank,
                step=step,
                index=rank % 8,
                uuid=f"GPU-{rank:036}",
                name="Generated GPU",
                util_pct=97.0,
                memory_util_pct=40.0,
                memory_used_bytes=30 * 10**9,
                memory_free_bytes=50 * 10**9,
                memory_total_bytes=80 * 10**9,
                temperature_c=65.0,
                power_w=300 + jitter(),
                energy_j=step * 15.0,
                energy_source="counter",
                sm_clock_mhz=1700,
                max_sm_clock_mhz=1980,
                throttle_reasons=("power_cap",),
            )
        if step % 50 == 0:
            yield MetricsEvent(time=now, rank=rank, step=step, values={"loss": jitter()})
        if step % 100 == 0:
            yield HostEvent(
                time=now,
                rank=rank,
                step=step,
                cpus_allowed=64.0,
                cpus_used=3 + jitter(),
                memory_used_bytes=10**10,
                memory_limit_bytes=10**12,
            )
        step += 1


def generate(root, ranks, *, events=None, steps=None):
    """Returns the number of events written."""
    written = 0
    for rank in range(ranks):
        folder = rank_folder(root, rank)
        folder.mkdir(parents=True, exist_ok=True)
        record = RunRecord(format_version=FORMAT_VERSION)
        (folder / RECORD_FILE).write_bytes(msgspec.json.encode(record))
        with (folder / EVENTS_FILE).open("wb") as file:
            chunk = []
            for count, event in enumerate(events_of(rank, ranks), 1):
                if count == events or (steps and event.step == steps):
                    break
                chunk.append(event)
                if len(chunk) == 1000:
                    file.write(json_lines(chunk))
                    chunk = []
            end = RunEvent(time=event.time, rank=rank, phase="end", status="completed")
            file.write(json_lines([*chunk, end]))
            written += count
    return written


def decoding_s(root):
    decoder = msgspec.json.Decoder(Union[BUILT_IN_EVENTS])  # noqa: UP007 - built from a tuple
    began = time.process_time()
    with (root / EVENTS_FILE).open("rb") as file:
        while chunk := file.read(1 << 18) + file.readline():
            decoder.decode_lines(chunk)
    return time.process_time() - began


def report(root, *options):
    """The command's CPU seconds, its peak resident bytes, and its report."""
    with tempfile.TemporaryFile() as output:
        command = [*COMMAND, str(root), "--json", *options]
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise SystemExit(f"the report on {root} exited with {process.returncode}")
        output.seek(0)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return usage.ru_utime + usage.ru_stime, peak, json.load(output)


def check(name, value, bound, unit=""):
    print(f"{name}: {value:.2f}{unit} (target under {bound}{unit})")
    return value < bound


def long_runs(root, events):
    generate(root, 1, events=events)
    rounds = [(decoding_s(root), report(root)[0]) for _ in range(ROUNDS)]
    decode_s, report_s = map(statistics.median, zip(*rounds, strict=True))
    print(f"{events:,} events: decoding {decode_s:.2f} s, report {report_s:.2f} s of CPU")
    yield check("  report over decoding", report_s / decode_s, 3, "x")
    generate(root, 1, events=events * 10)
    long_s, peak, _ = report(root, "--html", str(root / "report.html"))
    print(f"{events * 10:,} events, with --html: {long_s:.2f} s of CPU")
    yield check("  peak memory", peak / MB, 200, " MB")
    yield check("  time an event, at 10 times the events", long_s / report_s / 10, 1.5, "x")


def wide_runs(root, most_ranks):
    costs = []
    for ranks in (most_ranks // 4, most_ranks):
        events = generate(root / str(ranks), ranks, steps=1000)
        seconds, peak, result = report(root / str(ranks), "--html", str(root / "report.html"))
        costs.append(seconds / events)
        print(
            f"{ranks:,} ranks by 1,000 steps, with --html: {seconds:.2f} s of CPU, "
            f"{costs[-1] * 1e6:.1f} us an event; straggler {result['straggler_rank']}"
        )
        yield result["straggler_rank"] == ranks - 1
    yield check("  peak memory", peak / MB, 500, " MB")
    yield check("  time an event, at 4 times the ranks", costs[1] / costs[0], 1.25, "x")


def live_cost(count):
    """The same analysis beside training, given a third of a second's events at a time."""
    stream = events_of(0, 1)
    batches = [[next(stream) for _ in range(8)] for _ in range(count // 8)]
    analysis = LiveAnalysis(lambda finding: None)
    began = time.process_time()
    for batch in batches:
        analysis.write(batch)
    print(f"Beside training: {(time.process_time() - began) / count * 1e6:.1f} us an event")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="smaller runs, which prove no target")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        met = list(long_runs(root / "long", 100_000 if quick else 1_000_000))
        shutil.rmtree(root / "long")
        met += wide_runs(root, 128 if quick else 1024)
    live_cost(200_000)  # last, since a child's peak memory starts from its parent's
    raise SystemExit(0 if quick or all(met) else 1)


if __name__ == "__main__":
    main()
