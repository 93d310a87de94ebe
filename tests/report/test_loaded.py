import json
import math
import sys
from pathlib import Path

import pytest

from tests.report.runs import Process, finish, in_step
from trainvitals import Agent, ConfigError, Event, load
from trainvitals.cli.main import main


class Disk(Event, tag="disk.space", kw_only=True):
    free_bytes: int


def test_the_report_is_that_of_the_command(tmp_path, capsys):
    finish(in_step(tmp_path / "logs/run", 2, 30))
    main(["report", str(tmp_path), "--json"])
    assert load(tmp_path).report == json.loads(capsys.readouterr().out)


def test_a_table_has_every_ranks_events_in_order(tmp_path):
    finish(in_step(tmp_path, 3, 30))
    steps = load(tmp_path).table("step")
    assert steps.groupby("rank").samples.sum().to_dict() == {0: 960, 1: 960, 2: 960}
    assert steps.time.is_monotonic_increasing
    polls = load(tmp_path).table("gpu")
    assert polls.empty and "util_pct" in polls.columns


def test_a_live_run_gives_what_has_been_written_since():
    with Agent(dir="run") as agent:
        agent.log({"loss": 1.5, "time": 7}, step=0)
        agent.flush()
        run = load("run")
        assert (run.report["status"], len(run.table("metrics"))) == ("running", 1)
        agent.log({"loss": math.nan}, step=1)
        agent.publish(Disk(free_bytes=9))
    metrics = run.table("metrics")
    assert metrics.loss.dtype == float and metrics.loss.isna().tolist() == [False, True]
    assert metrics["values.time"][0] == 7 and metrics.time[0] > 1e9
    assert run.report["status"] == "completed"
    assert run.table("disk.space").free_bytes.tolist() == [9]


def test_a_damaged_line_is_skipped_and_told(capsys):
    Process(Path("run")).batches(5).save()
    with open("run/events.jsonl", "ab") as file:
        file.write(b'{"kind":"step",\xff\n{"kind":"step","ti')
    assert len(load("run").table("step")) == 5
    assert "corrupt lines (1)" in capsys.readouterr().err


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(ConfigError, match="nowhere does not exist"):
        load("nowhere")
    run = load(Process(Path("run")).batches(5).save().folder)
    with pytest.raises(ConfigError, match="no event kind 'steps'; choose one of"):
        run.table("steps")
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        run.table("step")
