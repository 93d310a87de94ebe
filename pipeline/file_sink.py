"""What the pipeline knows of sinks that write files: their folder, and which ranks use them."""

from pathlib import Path

from trainvitals.pipeline.plugins import Run, Sink
from trainvitals.pipeline.rundir.layout import rank_folder


class FileSink(Sink):
    """A sink that writes files. `dir` is inside the run directory unless it is absolute."""

    def __init__(self, dir: Path | None = None, all_ranks: bool = False) -> None:
        self._dir = Path(dir or ".")
        self.all_ranks = all_ranks

    def make_folder(self, run: Run) -> Path:
        if not self._dir.is_absolute():
            folder = run.dir / self._dir
        elif run.is_launcher:
            folder = self._dir / run.dir.name
        else:
            folder = rank_folder(self._dir, run.rank)
        folder.mkdir(parents=True, exist_ok=True)
        return folder
