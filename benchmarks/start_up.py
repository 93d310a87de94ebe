"""How long a fresh interpreter takes to import the package, and to print the help."""

import subprocess
import sys
import time
from functools import partial
from statistics import median

from benchmarks.measuring import interleave, judge, show

PEER = "import anyio, msgspec"


def milliseconds(arguments, folder):
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return (time.perf_counter() - began) * 1e3


def main():
    print("A fresh interpreter, on the wall clock")
    targets = {"import trainvitals": 2, "trainvitals --help": 4}
    commands = {
        PEER: ["-c", PEER],
        "import trainvitals": ["-c", "import trainvitals"],
        "trainvitals --help": ["-m", "trainvitals", "--help"],
    }
    results = interleave({name: partial(milliseconds, c) for name, c in commands.items()}, 21)
    for name, times in results.items():
        show(name, times, "ms")
        if name in targets:
            ratio = median(times) / median(results[PEER])
            judge(
                f"{ratio:.2f} times the first; target under {targets[name]}", ratio < targets[name]
            )


if __name__ == "__main__":
    main()
