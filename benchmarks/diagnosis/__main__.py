"""`python -m benchmarks.diagnosis [tuning|held_out|healthy|mixed] [CASE ...]`

A share's and a speed-up's truth is the same job with the cause removed, run before and after it.
A shared machine's speed drifts between those runs, so each is also scored at equal speed: with
every run's step time taken relative to that of its own backward passes.
"""

import importlib
import itertools
import os
import pickle
import sys
import traceback
from collections import defaultdict
from statistics import fmean, median

import torch
import torch._dynamo  # the optimizers import it, and each forked job would do so again

import trainvitals
from benchmarks.diagnosis import mixed_loader
from benchmarks.diagnosis.job import MODELS, Case, train
from benchmarks.measuring import judge, quiet_scratch

AT_EQUAL_SPEED = " at equal speed"
TARGETS = {"the right cause first": 0.95, "the right function": 0.9}
SHARES = (0.15, 0.3, 0.55)
STEP_S = 0.02  # roughly; it only sets the size of what is planted


def forked(function, *arguments):
    """Each job starts from the same process, and leaves nothing behind in it."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writer, pickle.dumps(function(*arguments)))
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writer)
    os.waitpid(pid, 0)
    with open(reader, "rb") as answer:
        return pickle.load(answer)


def report_of(folder):
    costs = trainvitals.load(f"{folder}/run").report["costs"]
    return [cost for cost in costs if cost["cause"] != "startup"]


def measure(kind, extra_s, model, framework, read=report_of, seconds=None):
    with quiet_scratch() as folder:
        os.chdir(folder)
        case = kind(extra_s)
        case.seconds = seconds or case.seconds
        return train(case, model, framework, folder), read(folder)


def planted(cases):
    tallies, drifts = defaultdict(list), []
    models = itertools.cycle(MODELS)
    for kind in cases:
        for framework in kind.frameworks:
            model = next(models)
            fixed = [forked(measure, kind, 0, model, framework, bool, 1.0)[0]]
            for share in SHARES:
                extra_s = STEP_S * share / (1 - share)
                (step_s, backward_s), costs = forked(measure, kind, extra_s, model, framework)
                fixed.append(forked(measure, kind, 0, model, framework, bool, 1.0)[0])
                drifts.append(abs(fixed[-1][0] / fixed[-2][0] - 1))
                speedups = {
                    "": step_s / fmean(step for step, _ in fixed[-2:]),
                    AT_EQUAL_SPEED: step_s / backward_s / fmean(a / b for a, b in fixed[-2:]),
                }
                line = score(kind, speedups, costs, tallies)
                print(f"  {kind.__name__:25}{framework:10}{model.__name__:12}{line}", flush=True)
    print(f"  two runs with no cause differ by a median of {median(drifts):.0%}")
    for claim, results in tallies.items():
        right, target = sum(results), TARGETS.get(claim, 1)
        met = right >= target * len(results)
        judge(f"{claim} in {right} of {len(results)} runs; target {target:.0%}", met)


def score(kind, speedups, costs, tallies):
    nothing = {"cause": None, "frac": 0.0, "speedup_if_fixed": 1.0, "where": None}
    first = costs[0] if costs else nothing
    found = next((cost for cost in costs if cost["cause"] == kind.cause), nothing)
    function = (found["where"] or {}).get("function")
    tallies["the right cause first"].append(first["cause"] == kind.cause)
    if kind.function:
        tallies["the right function"].append(function == kind.function)
    for how, speedup in speedups.items():
        share_error = abs(found["frac"] - (1 - 1 / speedup))
        tallies[f"the share within 5 points{how}"].append(share_error <= 0.05)
        speedup_error = abs(found["speedup_if_fixed"] / speedup - 1)
        tallies[f"the speed-up within 10 %{how}"].append(speedup_error <= 0.1)
    true, at_equal_speed = (1 - 1 / speedup for speedup in speedups.values())
    said = f"said {found['frac']:4.0%} {first['cause']} {function or ''}"
    return f"true {true:4.0%} ({at_equal_speed:4.0%}{AT_EQUAL_SPEED}), {said}"


def healthy():
    largest = []
    jobs = itertools.cycle(itertools.product(MODELS, ("plain", "lightning")))
    for model, framework in itertools.islice(jobs, 20):
        _, costs = forked(measure, Case, 0, model, framework)
        largest.append(max(((cost["frac"], cost["cause"]) for cost in costs), default=(0, "none")))
    frac, cause = max(largest)
    judge(f"the largest cost in 20 healthy runs is {cause}, {frac:.1%}; target 5%", frac <= 0.05)


def mixed():
    errors = []
    for framework in ("plain", "lightning"):
        job = mixed_loader.MixedLoader, 0, MODELS[0], framework, mixed_loader.shares
        for name, (true, found) in forked(measure, *job)[1].items():
            print(f"  {framework:10}{name:10} true {true:4.0%}, sampled {found:4.0%}")
            errors.append(abs(found - true))
    judge(f"each line's share within {100 * max(errors):.1f} points; target 10", max(errors) <= 0.1)


def main(part=None, *names):
    torch.set_num_threads(1)
    for each in [part] if part else ["healthy", "mixed", "tuning", "held_out"]:
        print(f"Diagnosis: {each}", flush=True)
        if each in ("healthy", "mixed"):
            {"healthy": healthy, "mixed": mixed}[each]()
        else:
            cases = importlib.import_module(f"benchmarks.diagnosis.{each}_cases").CASES
            planted([kind for kind in cases if kind.__name__ in names or not names])


if __name__ == "__main__":
    main(*sys.argv[1:])
