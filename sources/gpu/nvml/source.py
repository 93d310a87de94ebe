"""Polls this job's NVIDIA GPUs."""

import contextlib
import math
import os
import sys
import time
from typing import NamedTuple

from trainvitals.pipeline.events import Event
from trainvitals.pipeline.plugins import Run, Source
from trainvitals.sources.gpu.cuda_state import gpus_with_tensors, started_cuda
from trainvitals.sources.gpu.nvml import driver, ordinals
from trainvitals.sources.gpu.nvml.driver import Device, DriverError, Lost, Machine, NoDriver
from trainvitals.sources.gpu.nvml.meter import GpuMeter
from trainvitals.sources.gpu.nvml.processes import JobProcesses
from trainvitals.sources.gpu.shares import Claims, all_visible_are_the_jobs, ordinals_to_poll

# Between looks at whether another rank has let a GPU go, or the job has taken one up.
_FIRST_REVIEW_S = 2.0
_LONGEST_REVIEW_S = 60.0
_SHORTEST_WINDOW_S = 1 / 6  # of a reading of utilisation
_SAMPLED_S = 120.0
_SAMPLED_POLL_S = 2.0  # whoever polls less often than this wants fewer calls
_DITHER_FRAC = 0.25
_GOLDEN_RATIO = 0.618034  # its multiples spread evenly, and draw no random numbers


class _Assignment(NamedTuple):
    """A GPU that this rank polls."""

    ordinal: int
    meter: GpuMeter
    with_energy: bool


class NvmlSource(Source):
    """Utilisation, memory, temperature, power, energy, clocks and errors of this job's GPUs.

    fan: also read the fan's speed, which is slow to ask for and which server GPUs lack.
    """

    interval = 1.0
    uses_event_loop = False

    def __init__(self, fan: bool = False) -> None:
        self._fan = fan
        self._clock = time.monotonic

    def open(self, run: Run) -> None:
        self._run = run
        self._claims = Claims(run)
        self._meters: dict[Device, GpuMeter] = {}
        self._assignments: list[_Assignment] = []
        self._in_use: set[Device] = set()
        self._assumed = False
        self._interval, self._dither = self.interval, 0.0
        self._polled_at, self._sample_at, self._sample_until = 0.0, math.inf, 0.0
        self._situation: object = None
        self._review_at = 0.0
        self._review_s = _FIRST_REVIEW_S
        self._machine = self._connect()
        self._job = JobProcesses(several_ranks=run.local_world_size > 1)

    def poll(self) -> list[Event]:
        if self._machine is None:
            return []
        now = self._clock()
        if self._sample_at <= now < self._polled_at + self._interval - self.interval / 2:
            for each in self._assignments:
                each.meter.sample_utilisation(now)
            self._pick_interval(now)
            return []
        # The script may set its mask, start CUDA or pick its device after the agent has started.
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        situation = mask, started_cuda(), self._run.device, self._run.node_devices
        if situation != self._situation:
            self._situation, self._review_at, self._review_s = situation, now, _FIRST_REVIEW_S
            self._sample_until = 0.0 if self._run.device is None else now + _SAMPLED_S
        if now >= self._review_at:
            self._assign(self._share(self._visible(self._machine, mask)))
            self._review_at = now + self._review_s
            self._review_s = min(self._review_s * 2, _LONGEST_REVIEW_S)

        events = []
        for index, meter, with_energy in self._assignments:
            events += meter.poll(
                index, self._clock(), with_energy=with_energy, assumed=self._assumed
            )
            if meter.unsupported:
                name = meter.device.name or "the GPU"
                self._tell(f"{name} does not report: {', '.join(meter.unsupported)}")
                meter.unsupported.clear()
        self._polled_at = now
        self._pick_interval(now)
        return events

    def close(self) -> None:
        self._claims.keep_only(set())

    def _pick_interval(self, now: float) -> None:
        """A driver with no history shows only a part of the time between polls.

        Early in training, when readings are few, utilisation alone is therefore read in between.
        Later it is enough that polls do not keep in step with the batches.
        """
        self.interval, self._sample_at = self._interval, math.inf
        if all(each.meter.device.keeps_history for each in self._assignments):
            return
        if now < self._sample_until and 2 * _SHORTEST_WINDOW_S <= self._interval <= _SAMPLED_POLL_S:
            self.interval = _SHORTEST_WINDOW_S
            if now + self.interval * 1.5 < self._polled_at + self._interval:
                self._sample_at = now + self.interval * 0.98  # a closing poll comes sooner
        else:
            self._dither = (self._dither + _GOLDEN_RATIO) % 1
            self.interval *= 1 + _DITHER_FRAC * (2 * self._dither - 1)

    def _connect(self) -> Machine | None:
        """Any other DriverError may pass, so it is left to the pipeline to try again."""
        try:
            machine = driver.connect()
        except NoDriver:
            self._tell("no NVIDIA driver found, so there are no GPU readings")
        except (Lost, driver.Unsupported, driver.NoPermission) as error:
            if self._run.local_rank == 0:  # this node's trouble, which rank 0 may not share
                message = f"the NVIDIA driver cannot be used ({error}); there are no GPU readings"
                self._run.warn(message)
        else:
            if machine.gpus:
                return machine
            self._tell("no NVIDIA GPU found, so there are no GPU readings")
        return None

    def _visible(self, machine: Machine, mask: str | None) -> ordinals.Visible:
        cuda = started_cuda()
        if cuda is not None and (known := ordinals.visible_to_torch(machine, cuda)):
            return known
        visible = ordinals.visible_under(machine, mask)
        if not visible:
            self._tell(f"CUDA_VISIBLE_DEVICES={mask!r} names no GPU, so there are no GPU readings")
        elif ordinals.order_is_uncertain(machine, mask, os.environ.get("CUDA_DEVICE_ORDER")):
            if cuda is None and "torch" in sys.modules and not self._run.is_launcher:
                self._tell("this machine mixes GPU models, so readings begin when CUDA starts")
                return []
            self._tell(
                "this machine mixes GPU models, so CUDA may number them differently from these "
                "readings; set CUDA_DEVICE_ORDER=PCI_BUS_ID to be sure"
            )
        return visible

    def _share(self, visible: ordinals.Visible) -> dict[int, Device]:
        share = {}
        for index in ordinals_to_poll(self._run, len(visible), os.environ):
            device = visible[index]
            if isinstance(device, Device):
                share[index] = device
            else:
                self._run.warn(f"GPU {index} cannot be read ({device})")
        told = all_visible_are_the_jobs(os.environ) or self._run.node_devices is not None
        self._assumed = False
        return share if told or len(share) < 2 else self._narrowed_to_use(share)

    def _narrowed_to_use(self, share: dict[int, Device]) -> dict[int, Device]:
        """Nothing says which GPUs are the job's, so once its processes show up, go by them."""
        for device in share.values():
            with contextlib.suppress(DriverError):
                if device not in self._in_use and self._job.includes_any(device.processes()):
                    self._in_use.add(device)
        # In a container the driver's process ids may mean nothing, but torch knows where it works.
        own = {self._run.device, *gpus_with_tensors()}
        used = {i: device for i, device in share.items() if device in self._in_use or i in own}
        self._assumed = not used
        return used or share

    def _assign(self, share: dict[int, Device]) -> None:
        assignments, held = [], set()
        for index, device in share.items():
            if not self._claims.take(device.place):
                continue
            if device not in self._meters:
                self._meters[device] = GpuMeter(device, self._job, self._run, fan=self._fan)
            # MIG instances draw on one board, whose energy only one of them may count.
            board = (device.parent or device).place
            with_energy = board not in held and self._claims.take(board)
            held |= {device.place, board}
            assignments.append(_Assignment(index, self._meters[device], with_energy))
        self._claims.keep_only(held)
        for meter in set(self._meters.values()) - {each.meter for each in assignments}:
            meter.energy.pause()
        self._assignments = assignments

    def _tell(self, message: str) -> None:
        """For what would be the same on every rank."""
        if self._run.rank == 0:
            self._run.warn(message)
