"""`events.jsonl.gz`, against the standard library's gzip and our own reader."""

import gzip
import json
import os
import random
from pathlib import Path

import anyio
import pytest

import trainvitals
from trainvitals import Agent, MetricsEvent, Run
from trainvitals.report.read.event_file import EventFile
from trainvitals.sinks.append_file import AppendFile
from trainvitals.sinks.jsonl import JsonlSink

FILE = Path("events.jsonl.gz")
COMPRESSED = {"sources": {}, "sinks": {"jsonl": {"compress": True}}}


def write(*batches, close=True, after_each=lambda: None):
    """Each batch is some steps. Without `close`, it ends as a kill would."""

    async def main():
        sink, chance = JsonlSink(compress=True), random.Random(0)
        await sink.open(Run(dir=Path()))
        for steps in batches:
            batch = [MetricsEvent(time=1.0, step=n, values={"a": chance.random()}) for n in steps]
            try:
                await sink.write(batch)
            except OSError:
                await sink.write(batch)
            after_each()
        if close:
            await sink.close()

    anyio.run(main)


def by_gzip():
    return [json.loads(line)["step"] for line in gzip.decompress(FILE.read_bytes()).splitlines()]


def read(file, finished=True):
    return [event.step for events in file.read(finished=finished) for event in events]


def reader():
    return EventFile(Path("events.jsonl"))


def hundreds(count):
    return [range(start, start + 100) for start in range(0, count, 100)]


def test_each_write_can_be_read_at_once_and_the_closed_file_is_plain_gzip():
    live, seen = reader(), []
    write(*hundreds(10_000), after_each=lambda: seen.append(read(live, finished=False)))
    assert seen == list(map(list, hundreds(10_000)))
    assert by_gzip() == list(range(10_000))
    assert (read(live), live.problems()) == ([], [])


def test_a_file_cut_at_any_byte_keeps_its_whole_writes_and_is_continued(monkeypatch):
    monkeypatch.setattr("trainvitals.sinks.gzip_file.MEMBER_BYTES", 150)
    ends = []
    write([0], [1], [2], [3], after_each=lambda: ends.append(FILE.stat().st_size))
    whole = FILE.read_bytes()
    for cut in range(10, len(whole) + 1):
        FILE.write_bytes(whole[:cut])
        write([9])
        kept = [step for step, end in enumerate(ends) if end <= cut]
        assert by_gzip() == read(reader()) == [*kept, 9]


def test_a_write_that_fails_is_not_doubled_and_breaks_nothing(monkeypatch):
    append, outcomes = AppendFile.append, iter([False, True, False, False])

    async def flaky(file, data):
        if next(outcomes):
            raise OSError(28, "No space left on device")
        await append(file, data)

    monkeypatch.setattr(AppendFile, "append", flaky)
    write([0], [1], [2])
    assert by_gzip() == [0, 1, 2]


def test_damage_costs_only_its_own_member_and_is_told():
    write(*hundreds(20_000))
    with FILE.open("r+b") as file:
        file.seek(FILE.stat().st_size // 2)
        file.write(bytes(500))
    steps = read(file := reader())
    assert steps[:7000] == list(range(7000))
    assert steps[-6000:] == list(range(14_000, 20_000))
    assert any("damaged in 1 place" in problem for problem in file.problems())


def test_reading_can_start_near_the_end():
    write(*hundreds(30_000), close=False)
    (file := reader()).skip_to_last(50_000)
    steps = read(file)
    assert 200 < len(steps) < 5000
    assert (steps, file.problems()) == (list(range(steps[0], 30_000)), [])


@pytest.mark.parametrize("zipped_by_hand", [False, True])
def test_a_compressed_run_that_goes_on_as_plain_text_is_read_in_order(zipped_by_hand):
    first = {"sources": {}} if zipped_by_hand else COMPRESSED
    for step, config in enumerate([first, {"sources": {}}, COMPRESSED]):
        with Agent(config, dir="run") as agent:
            agent.log({"a": 1}, step)
        if zipped_by_hand and not step:
            Path("run", FILE).write_bytes(gzip.compress(Path("run/events.jsonl").read_bytes()))
            os.remove("run/events.jsonl")
    run = trainvitals.load("run")
    assert (list(run.table("metrics").step), run.report["attempts"]) == ([0, 1, 2], 3)


def test_only_a_run_that_compresses_is_marked_as_format_2():
    for folder, config in (("1", None), ("2", "slurm")):
        Agent(config, dir=folder).start().close()
        assert json.loads(Path(folder, "run.json").read_text())["format_version"] == int(folder)
