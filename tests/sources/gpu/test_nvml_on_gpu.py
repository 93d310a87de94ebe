"""The real driver. Each case has a process of its own, since CUDA starts once in a process."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.gpu

GIB = 1 << 30
PRELUDE = """
import json, time
from pathlib import Path
import msgspec, torch
from trainvitals.pipeline.plugins import Progress, Run
from trainvitals.sources.gpu.nvml.source import NvmlSource

def start(**facts):
    source = NvmlSource()
    source.open(Run(dir=Path(), **facts))
    return source

def result(*values):
    print(json.dumps(msgspec.to_builtins(values)))
"""


def run(body, **variables):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(body)]
    output = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout.splitlines()[-1])


def test_polling_does_not_start_cuda():
    events, started = run(
        "result(start().poll(), torch.cuda.is_initialized())", CUDA_DEVICE_ORDER="PCI_BUS_ID"
    )
    assert events and not started


def test_under_a_reversed_mask_ordinals_are_those_that_cuda_gives():
    (count,) = run("result(torch.cuda.device_count())")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    events, uuids = run(
        """
        events = start().poll()
        devices = range(torch.cuda.device_count())
        result(events, [str(torch.cuda.get_device_properties(i).uuid) for i in devices])
        """,
        CUDA_VISIBLE_DEVICES=",".join(reversed(visible.split(","))),
        CUDA_DEVICE_ORDER="PCI_BUS_ID",
    )
    assert [event["index"] for event in events] == list(range(len(uuids)))
    for event, uuid in zip(events, uuids, strict=True):
        assert uuid in event["uuid"] + event.get("parent_uuid", "")


def test_an_allocation_shows_as_the_jobs_memory():
    before, after = run("""
        torch.ones(1, device="cuda")
        before = start(node_devices=(0,)).poll()[0]
        held = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
        result(before, start(node_devices=(0,)).poll()[0])
    """)
    assert after["memory_used_bytes"] - before["memory_used_bytes"] == pytest.approx(GIB, rel=0.1)
    assert after.get("other_memory_bytes", 0) - before.get("other_memory_bytes", 0) < GIB
    if "job_memory_bytes" in after:  # not where the driver gives another namespace's ids
        assert after["job_memory_bytes"] - before["job_memory_bytes"] == pytest.approx(GIB, rel=0.1)


def test_a_busy_gpu_reads_busy_and_its_energy_agrees_with_its_power():
    (events,) = run("""
        matrix = torch.randn(4096, 4096, device="cuda")
        source, events = start(node_devices=(0,)), []
        for _ in range(6):
            until = time.monotonic() + 1
            while time.monotonic() < until:
                [matrix @ matrix for _ in range(10)]
                torch.cuda.synchronize()
            events.append(source.poll()[0])
        result(events[1:])
    """)
    first, last = events[0], events[-1]
    assert 10 < last["temperature_c"] < 110
    assert "parent_uuid" in last or last["util_pct"] > 70
    watts = (last["energy_j"] - first["energy_j"]) / (last["time"] - first["time"])
    assert watts == pytest.approx(sum(event["power_w"] for event in events) / len(events), rel=0.25)
