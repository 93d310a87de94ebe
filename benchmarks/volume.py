"""Nothing dropped and flat memory, in a tight loop and at 100,000 events a second."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.measuring import judge, quiet_scratch
from trainvitals import Agent

RATE = 100_000
SECONDS = 60
NAMES = [f"metric_{n}" for n in range(10)]


def lines_in(path, containing):
    with open(path, "rb") as lines:
        return sum(containing in line for line in lines)


def tight_loop(count):
    """With no torch in the process, whose size would hide any growth."""
    with quiet_scratch() as folder:
        began = time.process_time()
        with Agent({"sinks": {"csv": None}}, dir=folder) as agent:
            for step in range(count):
                agent.log(dict.fromkeys(NAMES, step / 7), step)
        took = time.process_time() - began
        written = lines_in(Path(folder, "metrics.csv"), b",") - 1
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(json.dumps({"written": written, "peak_mb": peak / 1e6, "us": took / count * 1e6}))


def steady_stream():
    print(f"{RATE:,} rows of ten floats a second into JSONL for {SECONDS} s, never waiting")
    config = {"sinks": {"jsonl": {"buffer": {"when_full": "drop_oldest"}}}}
    sizes, burst = [], RATE // 1000
    with quiet_scratch() as folder:
        with Agent(config, dir=folder) as agent:
            began = time.monotonic()
            for first in range(0, RATE * SECONDS, burst):
                time.sleep(max(0, began + first / RATE - time.monotonic()))
                for step in range(first, first + burst):
                    agent.log(dict.fromkeys(NAMES, step / 7), step)
                if first % RATE == 0:
                    sizes.append(psutil.Process().memory_info().rss / 1e6)
            rate = RATE * SECONDS / (time.monotonic() - began)
        lost = RATE * SECONDS - lines_in(Path(folder, "events.jsonl"), b'"kind":"metrics"')
    early, late = max(sizes[: SECONDS // 10]), max(sizes)
    print(
        f"  {rate:,.0f} a second, {lost} dropped; "
        f"{early:.1f} MB by {SECONDS // 10} s, peak {late:.1f} MB"
    )
    judge(
        "target none dropped, memory within 10 %",
        not lost and late < 1.1 * early and rate > 0.99 * RATE,
    )


def main():
    print("Rows of ten floats in a tight loop, into CSV")
    peaks, lost = [], 0
    for count in (200_000, 2_000_000):
        command = [sys.executable, "-m", "benchmarks.volume", str(count)]
        found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        peaks.append(found["peak_mb"])
        lost += count - found["written"]
        print(
            f"  {count:9,} rows: {found['written']:,} written, "
            f"{found['us']:.1f} µs each, peak {peaks[-1]:.1f} MB"
        )
    judge("target none dropped, peaks within 10 %", not lost and peaks[1] < 1.1 * peaks[0])
    steady_stream()


if __name__ == "__main__":
    tight_loop(int(sys.argv[1])) if sys.argv[1:] else main()
