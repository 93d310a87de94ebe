import pytest

from tests.report.runs import EPOCH, GB, Process
from trainvitals.pipeline.events import ModelEvent
from trainvitals.report.rules.analysis import read_report

GIB = 2**30


def options(root):
    return dict(
        line.removeprefix("#SBATCH --").split("=") for line in read_report(root).request.sbatch
    )


def two_nodes(root, parent=None):
    for rank in range(4):
        process = Process(root, rank, ranks=4, host=f"node-{rank // 2}").loader(2)
        process.record.parent = parent
        process.batches(100, wait=0, compute=99, other=0).gpu(rank % 2, every=99)
        process.host(every=99, cpus_used=3.5, cpus_allowed=16, memory_used_bytes=10 * GIB)
        process.add(ModelEvent, parameters=124_000_000, parameter_bytes=496_000_000).end().save()


def test_the_request_is_what_was_used_plus_the_margin(tmp_path):
    two_nodes(tmp_path)
    assert options(tmp_path) == {
        "nodes": "2",
        "ntasks-per-node": "2",
        "gpus-per-node": "2",
        "cpus-per-task": "5",
        "mem": "24G",
        "time": "03:18:00",
    }
    assert "Each GPU needs 36 GB" in read_report(tmp_path).request.notes[0]


def test_torchrun_is_one_task_a_node(tmp_path):
    two_nodes(tmp_path, parent="agent")
    assert options(tmp_path).items() >= {"ntasks-per-node": "1", "cpus-per-task": "9"}.items()


def test_the_time_covers_every_attempt_and_the_imports_before_them(tmp_path):
    Process(tmp_path, process_start=EPOCH - 300).wait(86_400).end("killed").save()
    Process(tmp_path, attempt=1, began=EPOCH + 1e6).wait(86_400).end().save()
    assert options(tmp_path)["time"] == "2-09:42:00"


def test_what_ran_out_is_not_offered_as_enough(tmp_path):
    Process(tmp_path).batches(100).host(memory_used_bytes=63 * GB).save()
    assert not {"mem", "time"} & options(tmp_path).keys()
    assert "more than 63 GB" in " ".join(read_report(tmp_path).request.notes)


def test_what_was_not_measured_is_not_requested(tmp_path):
    Process(tmp_path).batches(100).end().save()
    assert options(tmp_path).keys() == {"nodes", "ntasks-per-node", "time"}
    assert "GPU" not in read_report(tmp_path).paper_paragraph


@pytest.mark.parametrize(
    "words",
    ["124 M parameters", "4 x Test GPU", "2 nodes", "PyTorch 2.13.0", "11 GPU-hours", "3.3 kWh"],
)
def test_the_paragraph_for_a_paper_states_hardware_versions_and_cost(tmp_path, words):
    two_nodes(tmp_path)
    assert words in read_report(tmp_path).paper_paragraph
