import json
from argparse import Namespace

import pytest

from tests.report.runs import Process
from trainvitals.cli import compare
from trainvitals.pipeline.events import MetricsEvent
from trainvitals.pipeline.faults import ConfigError


@pytest.fixture
def runs(tmp_path):
    for name, workers, wait, loss in (
        ("slow", 0, 0.1, 0.5),
        ("fed", 4, 0, 0.4),
        ("same", 0, 0.102, 0.5),
    ):
        process = Process(tmp_path / name).loader(workers).batches(100, wait=wait, compute=0.099)
        process.add(MetricsEvent, values={"[red]loss": loss, "lr": 0.1}).host().end().save()
    return [tmp_path / name for name in ("slow", "fed", "same")]


def test_json_gives_the_speed_up_and_only_what_differs(runs, capsys):
    assert compare.run(Namespace(dirs=runs[:2], json=True)) == 0
    result = json.loads(capsys.readouterr().out)
    differences = {found["name"]: found["values"] for found in result["differences"]}
    assert list(result) == ["speedups", "differences", "runs"]
    assert result["speedups"] == pytest.approx([1, 2])
    assert differences["num_workers"] == [0, 4]
    assert differences["verdict"] == ["input_bound", "compute_bound"]
    assert differences["metrics.[red]loss"] == [0.5, 0.4]
    assert not {"batch_size", "status", "cpus_used", "metrics.lr", "energy_j"} & differences.keys()


def test_noise_is_no_difference(runs, capsys):
    compare.run(Namespace(dirs=runs[::2], json=True))
    assert json.loads(capsys.readouterr().out)["differences"] == []


def test_the_table_ends_with_each_runs_speed_against_the_first(runs, capsys):
    compare.run(Namespace(dirs=runs, json=False))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"slow fed same", "loader workers 0 4 0", "last [red]loss 0.5 0.4 0.5"} <= set(lines)
    assert lines[-2:] == ["fed trains 2.00x as fast as slow.", "same trains about as fast as slow."]


def test_a_run_without_steps_has_no_speed_to_compare(runs, tmp_path, capsys):
    Process(tmp_path / "bare").end().save()
    compare.run(Namespace(dirs=[runs[0], tmp_path / "bare"], json=False))
    assert "cannot be compared" in capsys.readouterr().out


def test_one_run_or_a_wrong_folder_is_refused(runs, tmp_path):
    with pytest.raises(ConfigError, match="at least two"):
        compare.run(Namespace(dirs=runs[:1], json=False))
    with pytest.raises(ConfigError, match="nowhere does not exist"):
        compare.run(Namespace(dirs=[runs[0], tmp_path / "nowhere"], json=False))
