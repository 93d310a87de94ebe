"""`python -m benchmarks [NAME ...]`: each in a fresh process, so that none warms up another."""

import subprocess
import sys

COST = ("step_cost", "row_cost", "checkpoint_size", "idle", "real_model", "volume", "start_up")

if __name__ == "__main__":
    commands = [[sys.executable, "-m", f"benchmarks.{name}"] for name in sys.argv[1:] or COST]
    sys.exit(max([abs(subprocess.call(command)) for command in commands]))
