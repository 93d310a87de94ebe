"""`trainvitals demo`: a run that is starved for data, the line to blame, and the advice taken."""

import argparse
import importlib
import itertools
import logging
import shlex
import sys
import warnings
from importlib import resources
from pathlib import Path
from types import ModuleType

from trainvitals.pipeline.config.loader import run_folder
from trainvitals.pipeline.faults import ConfigError
from trainvitals.pipeline.rundir.claim import DEFAULT_PARENT
from trainvitals.report.read.reader import read_history
from trainvitals.report.render import terminal
from trainvitals.report.render.comparison import compare, print_comparison
from trainvitals.report.render.text import print_report
from trainvitals.report.rules.analysis import read_report
from trainvitals.report.rules.speed import measure

_RUNS = ("starved", "fed")


def _unused_folders(parent: Path) -> list[Path]:
    """An existing run would be continued, and would blur the comparison."""
    suffixes = (f"-{number}" if number > 1 else "" for number in itertools.count(1))
    pairs = ([parent / f"{name}{suffix}" for name in _RUNS] for suffix in suffixes)
    return next(pair for pair in pairs if not any(folder.exists() for folder in pair))


def _as_the_users_script(parent: Path) -> ModuleType:
    """Imports a copy of the training code. The report names only lines that are not a library's."""
    source = (resources.files("trainvitals.cli") / "demo_training.py").read_bytes()
    names = (f"digits{f'_{n}' * (n > 1)}.py" for n in itertools.count(1))
    script = next(
        p for p in map(parent.joinpath, names) if not p.exists() or p.read_bytes() == source
    )
    try:
        parent.mkdir(parents=True, exist_ok=True)
        script.write_bytes(source)
    except OSError as error:
        raise ConfigError(f"cannot write to {parent}: {error.strerror}") from None
    sys.path.insert(0, str(parent))  # where spawned workers find it too
    return importlib.import_module(script.stem)


def run(args: argparse.Namespace) -> int:
    starved, fed = _unused_folders(run_folder(args.dir or Path(DEFAULT_PARENT, "demo")))
    console = terminal.console()
    console.rule("1. Read handwritten digits, with no loader workers")
    train = _as_the_users_script(starved.parent).train  # slow, so after the first line is shown

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.")  # it has its own advice on workers
    train(starved, workers=0)

    console.rule("2. trainvitals report")
    before = read_report(starved)
    print_report(before, console)

    workers = before.advised_num_workers or 1
    reason = "Take the advice" if before.advised_num_workers else "No advice here; try it anyway"
    console.rule(f"3. {reason}: num_workers={workers}")
    train(fed, workers=workers)

    console.rule("4. trainvitals compare")
    print_comparison(compare([measure(read_history(root)) for root in (starved, fed)]), console)

    first, second, both = (shlex.quote(str(path)) for path in (starved, fed, fed.parent))
    print(
        f"\nThe CSV, JSONL and TensorBoard files are in {first} and {second}. To open them:\n"
        f"  trainvitals report {first} --html report.html\n"
        f"  trainvitals compare {first} {second}\n"
        f"  tensorboard --logdir {both}"
    )
    return 0
