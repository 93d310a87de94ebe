"""`python -m benchmarks [NAME ...]`: each in a fresh process, so that none warms up another."""

import subprocess
import sys

COST = (
    *("real_model", "step_cost", "framework_cost", "row_cost", "file_sizes", "limits"),
    *("checkpoint_size", "idle", "volume", "start_up"),
)

if __name__ == "__main__":
    commands = [[sys.executable, "-m", f"benchmarks.{name}"] for name in sys.argv[1:] or COST]
    sys.exit(max([abs(subprocess.call(command)) for command in commands]))
