"""What the pipeline knows of sinks that write files: their folder, and which ranks use them."""

from pathlib import Path

from trainvitals.pipeline.plugins import Run, Sink
from trainvitals.pipeline.rundir.layout import PLAIN_FORMAT_VERSION, rank_folder
from trainvitals.pipeline.rundir.open_folder import OpenFolder


class FileSink(Sink):
    """A sink that writes files. `dir` is inside the run directory unless it is absolute."""

    uses_event_loop = False  # aiofiles' calls run in place, on the sink's own thread
    claimed: OpenFolder | None = None  # `run.dir`, as it was when the runtime claimed it
    format_version = PLAIN_FORMAT_VERSION  # what a reader needs for this sink's files

    def __init__(self, dir: Path | None = None, all_ranks: bool = False) -> None:
        self._dir = Path(dir or ".")
        self.all_ranks = all_ranks

    def open_folder(self, run: Run) -> OpenFolder:
        if not self._dir.is_absolute():
            return (self.claimed or OpenFolder(run.dir)).subfolder(self._dir)
        folder = self._dir / run.dir.name if run.is_launcher else rank_folder(self._dir, run.rank)
        folder.mkdir(parents=True, exist_ok=True)
        return OpenFolder(folder)
