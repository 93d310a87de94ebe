"""Memory with a dead disk, and the time that ten times the metric names take."""

import contextlib
import io
import resource
import tempfile
import time

import psutil

from benchmarks.measuring import judge, quiet_scratch
from trainvitals import Agent


def new_name_at_each_step(steps):
    with quiet_scratch() as folder:
        began = time.process_time()
        with Agent(dir=folder) as agent:
            for step in range(steps):
                agent.log({f"loss_{step}": 1.0}, step)
        return time.process_time() - began


def growth_with_a_dead_disk(folder):
    process, limit = psutil.Process(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with Agent("everything", dir=folder) as agent:
        before = peak = process.memory_info().rss
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limit[1]))
        for step in range(10_000):
            agent.log({f"grad_norm/layer{n}": step + n / 7 for n in range(1000)}, step)
            peak = max(peak, process.memory_info().rss)
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    return (peak - before) / 1e6


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        grown = growth_with_a_dead_disk(folder)
    judge(f"1,000 values a step on a dead disk hold {grown:.0f} MB; target under 200", grown < 200)
    few, many = map(new_name_at_each_step, (2000, 20_000))
    judge(
        f"ten times the names take {many / few:.0f} times the CPU; target about 10", many < 15 * few
    )


if __name__ == "__main__":
    main()
