"""How often `compare --fail-if-slower 10%` is right: `python -m benchmarks.speed_gate`.

Each pair is two real training runs, one after the other. In a slower pair, the second run makes 6
passes a step where the first makes 5. With `--work device` a pass takes a random time around 4 ms,
as on a device whose speed is its own. With `--work cpu` it is a pass of a larger model, and so
takes as long as this machine does at that moment.
"""

import argparse
import contextlib
import io
import json
import random
import time
from collections import Counter

import torch

from benchmarks.measuring import judge, quiet_scratch, show
from trainvitals import Agent
from trainvitals.cli.main import main as trainvitals

PASSES = 5
DEVICE_PASS_S, JITTER = 0.004, 0.1
CASES = {"equal": (5, 0), "slower": (6, 1)}  # the second run's passes, and the right exit status


def train(folder, passes, seconds, work):
    width = 128 if work == "cpu" else 4
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    batch = torch.randn(2 * width, width)
    with Agent(dir=folder) as agent:
        end = time.monotonic() + seconds
        for inputs in agent.steps(batch for _ in iter(lambda: time.monotonic() < end, False)):
            done = time.monotonic() + passes * DEVICE_PASS_S * random.lognormvariate(0, JITTER)
            optimizer.zero_grad()
            for _ in range(passes):
                model(inputs).square().mean().backward()
            optimizer.step()
            if work == "device":
                time.sleep(max(done - time.monotonic(), 0))


def gate(passes, seconds, work):
    with (
        quiet_scratch() as folder,
        contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as out,
    ):
        train(f"{folder}/a", PASSES, seconds, work)
        train(f"{folder}/b", passes, seconds, work)
        status = trainvitals(["compare", folder, "--fail-if-slower", "10%", "--json"])
    return status, json.loads(out.buffer.getvalue())["gate"]["results"][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=4.0, help="the length of each run")
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--work", choices=("device", "cpu"), default="device")
    args = parser.parse_args()
    torch.set_num_threads(1)
    gate(PASSES, 0.5, args.work)  # warms up
    met = []
    for case in [args.only] if args.only else CASES:
        passes, right = CASES[case]
        found = [gate(passes, args.seconds, args.work) for _ in range(args.pairs)]
        statuses = Counter(status for status, _ in found)
        print(f"{case}: {statuses[0]} passed, {statuses[1]} failed, {statuses[2]} could not tell")
        show("slower by", [100 * result["slower_frac"] for _, result in found], "%")
        show("noise, either way", [50 * (r["high_frac"] - r["low_frac"]) for _, r in found], "%")
        met.append(statuses[right] == args.pairs)
        judge(f"all {args.pairs} pairs exit with {right}", met[-1])
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
