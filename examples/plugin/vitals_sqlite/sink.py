import sqlite3
from collections.abc import Sequence

import msgspec

from trainvitals import Event, Run, Sink


class SqliteSink(Sink):
    """Keeps every event in one table, with its fields as JSON."""

    def __init__(self, file: str = "events.db") -> None:
        self._file = file

    def open(self, run: Run) -> None:
        self._db = sqlite3.connect(run.dir / self._file)
        self._db.execute("CREATE TABLE IF NOT EXISTS events (time REAL, kind TEXT, fields TEXT)")

    def write(self, events: Sequence[Event]) -> None:
        rows = [(event.time, event.kind, msgspec.json.encode(event).decode()) for event in events]
        with self._db:  # one transaction, so a batch that is retried is not doubled
            self._db.executemany("INSERT INTO events VALUES (?, ?, ?)", rows)

    def close(self) -> None:
        self._db.close()
