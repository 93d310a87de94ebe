import copy
import io
import time
import weakref
from collections import UserDict, namedtuple
from dataclasses import dataclass

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.readers import events
from tests.toys import Stream, loader, network
from trainvitals import Agent
from trainvitals.sources.training.batch_shape import batch_size

SLOW_S = 0.2
PARTS = ("data_wait_s", "compute_s", "other_s")


def places():
    return [(s["stage"], s["step"], s.get("epoch"), s["batch"]) for s in events("run", "step")]


def train_on(batch, model, optimizer):
    loss = torch.nn.functional.mse_loss(model(batch[0]), batch[1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def test_epochs_break_and_validation_are_numbered_as_in_lightning():
    with Agent(dir="run") as agent:
        batches = agent.steps(loader(3), first_step=10)
        assert (len(batches), batches.batch_size) == (3, 4)
        for _ in range(2):
            for index, _ in enumerate(batches):
                if index == 1:
                    break
            with torch.no_grad():
                list(agent.steps(DataLoader(Stream(1), batch_size=4)))
    assert places() == [
        *[("train", 10, 0, 0), ("train", 11, 0, 1), ("val", 11, 0, 0)],
        *[("train", 12, 1, 0), ("train", 13, 1, 1), ("val", 13, 1, 0)],
    ]
    assert len(events("run", "loader")) == 2


def test_nested_validation_is_not_charged_to_the_batch_around_it():
    with Agent(dir="run") as agent:
        for _ in agent.steps(loader(1, SLOW_S)):
            time.sleep(SLOW_S)
            for _ in agent.steps(loader(2, SLOW_S)):
                time.sleep(SLOW_S)
            time.sleep(SLOW_S)
    found = [(s["stage"], *(s[part] // SLOW_S for part in PARTS)) for s in events("run", "step")]
    assert found == [("val", 1, 1, 0), ("val", 1, 1, 0), ("train", 1, 2, 0)]


def test_next_on_a_kept_iterator_works_and_its_last_batch_is_recorded():
    with Agent(dir="run") as agent:
        batches = agent.steps(iter(range(100)))
        assert [next(batches) for _ in range(3)] == [0, 1, 2]
    assert [place[1] for place in places()] == [0, 1, 2]


def test_the_loaders_own_error_gets_out_and_earlier_batches_are_kept():
    def broken():
        yield 1
        raise KeyError("sample")

    with pytest.raises(KeyError), Agent(dir="run") as agent:
        list(agent.steps(broken()))
    assert len(places()) == 1
    assert events("run", "run", status="failed", error_type="KeyError")


def test_a_batch_that_the_loop_lets_go_of_is_not_kept_alive():
    with Agent(dir="run") as agent:
        for batch in agent.steps(torch.ones(2) for _ in range(2)):
            reference = weakref.ref(batch)
            del batch
            assert reference() is None


@pytest.mark.parametrize("slow", ["forward_s", "backward_s", "optimizer_s"])
def test_watch_splits_a_batch_into_phases(slow):
    def pause(phase):
        return lambda *_: time.sleep(SLOW_S * (slow == phase))

    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model[0].register_forward_hook(pause("forward_s"))
    model[0].weight.register_hook(pause("backward_s"))
    optimizer.register_step_post_hook(pause("optimizer_s"))
    with Agent(dir="run") as agent:
        agent.watch(model, optimizer)
        for batch in agent.steps(loader(2)):
            train_on(batch, model, optimizer)
    step = events("run", "step")[1]
    assert [p for p in ("forward_s", "backward_s", "optimizer_s") if step[p] >= SLOW_S] == [slow]
    before, after = events("run", "model")
    assert "optimizer_bytes" not in before
    assert after["optimizer_bytes"] > 2 * after["gradient_bytes"] == 2 * after["parameter_bytes"]


def test_a_watched_model_trains_copies_saves_and_scripts_as_before():
    def final_weights(agent):
        torch.manual_seed(0)
        model = network()
        optimizer = torch.optim.Adam(model.parameters())
        if agent:
            agent.watch(model, optimizer)
        for batch in agent.steps(loader(shuffle=True)) if agent else loader(shuffle=True):
            torch.save(model, saved := io.BytesIO())
            assert b"trainvitals." not in saved.getvalue()
            copy.deepcopy(model).eval()(batch[0])
            train_on(batch, model, optimizer)
        if hasattr(torch.jit, "script"):
            torch.jit.script(model)
        return model[0].weight.tolist(), torch.get_rng_state().tolist()

    with Agent(dir="run") as agent:
        assert final_weights(agent) == final_weights(None)


def test_a_fabric_loop_gets_the_same_events():
    fabric, model = L.Fabric(accelerator="cpu"), network()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    with Agent(dir="run") as agent:
        agent.watch(model, optimizer)
        for inputs, _ in agent.steps(fabric.setup_dataloaders(loader(2))):
            fabric.backward(model(inputs).sum())
            optimizer.step()
    assert all(
        s["samples"] == 4 and s["backward_s"] and s["optimizer_s"] for s in events("run", "step")
    )
    assert events("run", "loader", workers=0, batch_size=4)
    assert events("run", "model")[-1]["optimizer_bytes"]


def test_a_watched_model_compiles_whole_and_once():
    graphs = []
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    forward = torch.compile(
        lambda inputs: model(inputs), fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    with Agent(dir="run") as agent:
        agent.watch(model, optimizer)
        for _ in range(2):
            for batch in agent.steps(loader(3)):
                train_on(batch, forward, optimizer)
    assert len(graphs) == 1
    assert len(places()) == 6


@dataclass
class Sample:
    name: str
    image: torch.Tensor


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        (torch.ones(5, 3), (5, 15)),
        ([np.ones((5, 2)), 1], (5, 10)),
        ({"id": ["a"] * 5, "scale": torch.tensor(1.0), "x": {"ids": torch.ones(5, 7)}}, (5, 35)),
        (UserDict(ids=torch.ones(5, 7)), (5, 35)),
        (Sample("a", torch.ones(5, 3)), (5, 15)),
        (namedtuple("Pair", "x y")(torch.ones(5), None), (5, 5)),
        (([torch.ones(3, 8, 8), torch.ones(3, 9, 9)], [{}, {}]), (2, None)),
        (["a text", "another"], (2, None)),
        (object(), (None, None)),
        ([], (None, None)),
    ],
)
def test_the_size_of_a_batch(batch, size):
    assert batch_size(batch) == size
