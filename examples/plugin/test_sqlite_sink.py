import sqlite3
from contextlib import closing

from vitals_sqlite.sink import SqliteSink

from trainvitals.testing import check_sink


def count_rows(folder):
    with closing(sqlite3.connect(folder / "events.db")) as db:
        return db.execute("SELECT count(*) FROM events").fetchone()[0]


def test_sqlite_sink_conforms():
    check_sink(SqliteSink, count_rows)
