import shutil

from trainvitals import Event, Source


class DiskEvent(Event, tag="disk.space", frozen=True, kw_only=True):
    step: int | None = None  # the agent fills this in
    free_bytes: int


class DiskSource(Source):
    """The room that is left where checkpoints go."""

    interval = 30.0

    def __init__(self, path: str = ".") -> None:
        self._path = path

    def poll(self) -> list[DiskEvent]:
        return [DiskEvent(free_bytes=shutil.disk_usage(self._path).free)]
