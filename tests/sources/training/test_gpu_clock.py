import random
import time

import pytest
import torch

from tests.readers import events
from tests.sources.training.simulated_stream import GpuScalar, Stream
from trainvitals import Agent

CONFIG = {"sources": {"batch": None}, "sinks": {"jsonl": None}}


@pytest.fixture
def stream(monkeypatch):
    return Stream(monkeypatch)


def batches(stream, delays):
    for delay in delays:
        stream.host_works(delay)
        yield delay


def total(name, **wanted):
    return sum(step.get(name, 0) for step in events("run", "step", **wanted))


@pytest.mark.parametrize(("load_s", "idle_s"), [(0.03, 0.0), (0.1, 0.0), (0.25, 0.15)])
def test_time_in_the_loader_is_idle_only_once_the_queue_runs_dry(stream, load_s, idle_s):
    with Agent(CONFIG, dir="run") as agent:
        for _ in agent.steps(batches(stream, [load_s] * 20)):
            stream.launch(0.1)
        stream.host_catches_up()
    first, *rest = events("run", "step")
    assert "gpu_idle_s" not in first
    assert [step["gpu_idle_s"] for step in rest] == pytest.approx([idle_s] * 19, abs=1e-6)
    assert total("gpu_busy_s") == pytest.approx(2.0)


@pytest.mark.parametrize("seed", range(5))
def test_idle_time_is_the_true_one_with_nested_loops_and_few_pooled_events(stream, seed):
    chance, work = random.Random(seed), {"train": 0.0, "val": 0.0}

    def launch(stage):
        work[stage] += (seconds := chance.uniform(0.01, 0.1))
        stream.launch(seconds)

    with Agent(CONFIG, dir="run") as agent:
        delays = [0.0] + [chance.uniform(0, 0.15) for _ in range(499)]
        for index, _ in enumerate(agent.steps(batches(stream, delays))):
            launch("train")
            if index % 100 == 50:
                for _ in agent.steps(batches(stream, [0.08] * 3)):
                    launch("val")
                launch("train")
        stream.host_catches_up()
    assert total("gpu_idle_s") == pytest.approx(stream.idle_s)
    assert {stage: total("gpu_busy_s", stage=stage) for stage in work} == pytest.approx(work)
    assert stream.events_made < 100


def test_nothing_touches_the_stream_while_a_graph_is_captured(stream):
    with Agent(CONFIG, dir="run") as agent:
        for index in agent.steps(range(6)):
            stream.launch(0.1)
            stream.capturing = index == 2
        stream.host_catches_up()
    timed = ["gpu_busy_s" in step for step in events("run", "step")]
    assert timed == [True, True, False, False, True, True]
    assert not any(health["errors"] for health in events("run", "health"))


@pytest.mark.parametrize("fault", ["hangs", "errors"])
def test_a_failing_gpu_costs_only_the_gpu_figures(stream, fault, monkeypatch):
    monkeypatch.setattr("trainvitals.sources.training.gpu_queue._DRAIN_S", 0)
    stream.launch(1e9)
    stream.broken = fault == "errors"
    with Agent(CONFIG, dir="run") as agent:
        assert len(list(agent.steps(range(2000)))) == 2000
        assert len(agent.recorder._clock.gpu.waiting) <= 512
    assert [step["batch"] for step in events("run", "step")] == list(range(2000))
    assert total("gpu_busy_s") == 0


def test_a_gpu_tensor_is_logged_as_it_was_in_order_and_without_waiting(stream):
    loss = GpuScalar(stream, 1.0)
    with Agent(CONFIG, dir="run") as agent:
        stream.launch(1.0)
        agent.log({"loss": loss, "rate": 0.1}, step=0)
        loss.value = 2.0
        agent.log({"plain": 5}, step=1)
        stream.capturing = True
        agent.log({"loss": loss, "rate": 0.2}, step=2)
        stream.capturing = False
        stream.host_catches_up()
    logged = [event["values"] for event in events("run", "metrics")]
    assert logged == [{"loss": 1.0, "rate": 0.1}, {"plain": 5}, {"rate": 0.2}]


@pytest.mark.gpu
def test_on_a_real_gpu_idle_time_is_measured_and_nothing_syncs():
    def loader(delay_s):
        for _ in range(30):
            time.sleep(delay_s)
            yield None

    value = torch.ones((), device="cuda")
    with Agent(dir="run") as agent:
        for delay_s in (0.2, 0.001):
            torch.cuda.set_sync_debug_mode("error")
            try:
                for _ in agent.steps(loader(delay_s)):
                    torch.cuda._sleep(40_000_000)
                    agent.log({"value": value})
                    value += 1
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert total("gpu_idle_s", epoch=0) > total("gpu_busy_s", epoch=0)
    assert total("gpu_idle_s", epoch=1) < 0.1 * total("gpu_busy_s", epoch=1)
    assert [event["values"]["value"] for event in events("run", "metrics")] == list(range(1, 61))
    assert not any(health["errors"] for health in events("run", "health"))


@pytest.mark.gpu
def test_on_a_real_gpu_a_capture_succeeds_under_the_agent():
    value, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with Agent(dir="run") as agent:
        agent.log({"value": value})
        with torch.cuda.graph(graph):
            for _ in agent.steps(range(3)):
                value += 1
                time.sleep(0.6)  # the pollers and sinks run meanwhile
        for _ in agent.steps(range(2)):
            graph.replay()
    assert value.item() == 6
    assert len(events("run", "step")) == 5
