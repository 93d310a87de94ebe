"""Injected delays land in the right figure. Bounds are one-sided, or far apart, so load is fine."""

import time
from statistics import median

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.profilers import SimpleProfiler
from torch.utils.data import DataLoader

from tests.readers import events, rows
from tests.toys import Pairs, Stream, Toy, TwoOptimizers, loader, trainer
from trainvitals import VitalsMonitor

PARTS = ("data_wait_s", "transfer_s", "compute_s", "other_s")
SLOW_S = 0.3


def fit(model, *loaders, callbacks=(), **options):
    fitted = trainer(*callbacks, VitalsMonitor(dir="run"), **options)
    fitted.fit(model, *loaders)
    assert not any(health["errors"] for health in events("run", "health"))
    return fitted


def steps(stage="train"):
    return events("run", "step", stage=stage)


def test_20_ms_in_the_loader_and_10_in_the_step_are_what_the_files_say():
    fit(Toy(step_s=0.01), loader(20, delay_s=0.02))
    table = rows("run/steps.csv")
    waits, computes = ([float(row[name]) for row in table] for name in ("data_wait_s", "compute_s"))
    assert 0.02 <= min(waits) < 0.03
    assert 0.01 <= min(computes) < 0.02
    assert [step["data_wait_s"] for step in steps()] == waits
    assert {(row["samples"], row["elements"]) for row in table} == {("4", "32")}


def test_the_parts_add_up_to_the_wall_clock():
    fit(Toy(0.002, 0.003), loader(6, 0.002), loader(2, 0.004), max_epochs=2, val_check_interval=3)
    everything = events("run", "step")
    charged = sum(step.get(part, 0) for step in everything[1:] for part in PARTS)
    assert charged == pytest.approx(everything[-1]["time"] - everything[0]["time"], abs=0.02)


def test_slow_validation_is_never_charged_to_training():
    class SlowToScore(Toy):
        def on_validation_epoch_end(self):
            time.sleep(SLOW_S)

    options = {"val_check_interval": 3, "num_sanity_val_steps": 0}
    fit(SlowToScore(val_s=SLOW_S), loader(5), loader(1, SLOW_S), **options)
    assert max(step[part] for step in steps()[1:] for part in PARTS) < SLOW_S
    [validation] = steps("val")
    assert min(validation[part] for part in ("data_wait_s", "compute_s", "other_s")) >= SLOW_S


def test_a_slow_checkpoint_and_slow_callbacks_are_neither_data_wait_nor_compute():
    class SlowToSave(Toy):
        def on_save_checkpoint(self, checkpoint):
            time.sleep(SLOW_S)

    class Slow(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            time.sleep(SLOW_S * (batch_idx == 1))

    callbacks = [Slow(), ModelCheckpoint("saved", every_n_train_steps=3)]
    fit(SlowToSave(), loader(4), callbacks=callbacks, enable_checkpointing=True)
    _, _, with_callback, after_save = steps()
    assert max(step[part] for step in steps()[1:] for part in ("data_wait_s", "compute_s")) < SLOW_S
    assert with_callback["other_s"] >= SLOW_S
    assert after_save["other_s"] >= after_save["checkpoint_s"] >= SLOW_S
    assert "checkpoint_s" not in with_callback


def test_creating_the_iterator_is_data_wait_in_every_epoch_and_stage():
    class SlowToStart(DataLoader):
        def __iter__(self):
            time.sleep(SLOW_S)
            return super().__iter__()

    loaders = [SlowToStart(Pairs(2), batch_size=4) for _ in range(2)]
    fit(Toy(), *loaders, max_epochs=2, num_sanity_val_steps=0)
    for stage in ("train", "val"):
        assert [step["data_wait_s"] // SLOW_S for step in steps(stage)] == [1, 0, 1, 0]


def test_an_iterable_datasets_prefetch_is_counted_once():
    fit(Toy(), DataLoader(Stream(3, SLOW_S), batch_size=4), max_epochs=2)
    assert sum(step["data_wait_s"] for step in steps()) // SLOW_S == 6
    assert [step["batch"] for step in steps()] == [0, 1, 2] * 2


def test_workers_that_keep_ahead_leave_no_wait():
    fit(Toy(step_s=0.08), loader(8, delay_s=0.04, num_workers=1))
    assert median(step["data_wait_s"] for step in steps()[1:]) < 0.02
    assert events("run", "loader", stage="train", workers=1, batch_size=4, batches=8)


def test_a_fetch_inside_the_step_is_data_wait_too():
    class FetchesForItself(Toy):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    fit(FetchesForItself(), loader(2, SLOW_S))
    assert steps()[1]["data_wait_s"] >= SLOW_S > steps()[1]["compute_s"]


@pytest.mark.parametrize("slow", ["forward_s", "backward_s", "optimizer_s", "transfer_s"])
def test_each_phase_gets_its_own_time(slow):
    class Phased(Toy):
        def backward(self, loss):
            time.sleep(SLOW_S * (slow == "backward_s"))
            loss.backward()

        def configure_gradient_clipping(self, *args, **kwargs):
            time.sleep(SLOW_S * (slow == "optimizer_s"))

        def on_after_batch_transfer(self, batch, dataloader_idx):
            time.sleep(SLOW_S * (slow == "transfer_s"))
            return batch

    fit(Phased(step_s=SLOW_S * (slow == "forward_s")), loader(2))
    phases = ("forward_s", "backward_s", "optimizer_s", "transfer_s", "other_s")
    assert [phase for phase in phases if steps()[1][phase] >= SLOW_S] == [slow]


def test_step_repeats_under_accumulation_and_ignores_a_second_optimizer():
    fit(Toy(), loader(4), accumulate_grad_batches=2)
    fit(TwoOptimizers(), loader(3))
    assert [(step["step"], "optimizer_s" in step) for step in steps()] == [
        *[(0, False), (0, True), (1, False), (1, True)],
        *[(0, True), (1, True), (2, True)],
    ]


def test_the_users_profiler_keeps_working_and_the_trainer_is_left_as_it_was():
    class Checks(Toy):
        def on_train_start(self):
            assert isinstance(self.trainer.profiler, SimpleProfiler)

    profiler = SimpleProfiler(dirpath=".", filename="profile")
    fitted = fit(Checks(), loader(3), profiler=profiler)
    assert fitted.profiler is profiler
    assert len(profiler.recorded_durations["run_training_batch"]) == 3
    assert len(profiler.recorded_durations["[_TrainingEpochLoop].train_dataloader_next"]) == 3
    assert "log_metrics" not in vars(fitted._logger_connector)
    assert "setup_data" not in vars(fitted.fit_loop)
