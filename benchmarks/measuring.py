"""Runs contenders in turn, so that a machine's moods fall on all of them alike."""

import contextlib
import gc
import io
import logging
import tempfile
import warnings
from statistics import median


@contextlib.contextmanager
def quiet_scratch():
    """A scratch folder, with start-up and summary lines kept out of the results."""
    logging.disable(logging.WARNING)
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(),
        contextlib.redirect_stderr(said := io.StringIO()),
    ):
        warnings.simplefilter("ignore")
        yield folder
    if "dropping" in said.getvalue() or "training goes on" in said.getvalue():
        raise SystemExit(f"this measurement does not count:\n{said.getvalue()}")


def unseen(wait):
    """`wait`, called through a frame of torch's, for use inside a training step.

    The stack sampler would otherwise take the wait for a turn for a slow line, and stay busy.
    """
    import torch

    return torch.enable_grad()(wait)


def interleave(contenders, rounds):
    """Each contender takes a scratch folder. Returns their results, less one round of warm-up."""
    results = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name in list(contenders)[:: 1 if number % 2 else -1]:
            gc.collect()
            with quiet_scratch() as folder:
                results[name].append(contenders[name](folder))
    return {name: found[1:] for name, found in results.items()}


def show(label, values, unit):
    print(f"  {label:50}{median(values):10.2f} {unit:3} ({min(values):.2f} to {max(values):.2f})")


def judge(claim, met):
    print(f"  -> {claim}: {'met' if met else 'MISSED'}", flush=True)


def judge_ratio(peer, ours, target):
    if median(ours) <= 0:
        judge(f"ours is lost in the noise, so no ratio; target {target:,g}", False)
    else:
        ratio = median(peer) / median(ours)
        judge(f"{ratio:,.1f} times cheaper; target {target:,g}", ratio >= target)
