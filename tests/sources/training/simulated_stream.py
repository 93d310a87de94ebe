"""An asynchronous CUDA stream on a clock that the test moves, so its true idle time is known."""

from types import SimpleNamespace

import torch


class Stream:
    def __init__(self, monkeypatch):
        self.host_time = self.free_at = self.idle_s = 0.0
        self.capturing = self.broken = False
        self.events_made = 0
        for name, value in {
            "Event": lambda **_: Marker(self),
            "is_initialized": lambda: True,
            "current_device": lambda: 0,
            "current_stream": lambda device=None: self,
            "is_current_stream_capturing": lambda: self.capturing,
            "device_count": lambda: 1,
            "memory_stats_as_nested_dict": lambda _: {"allocated_bytes": {"all": {"current": 1}}},
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        for module in ("gpu_timer", "host_clock"):
            monkeypatch.setattr(f"trainvitals.sources.training.{module}.perf_counter", self.now)

    def now(self):
        return self.host_time

    def host_works(self, seconds):
        self.host_time += seconds

    def launch(self, seconds):
        self.host_time += 1e-9
        self.idle_s += max(0.0, self.host_time - self.free_at)
        self.free_at = max(self.free_at, self.host_time) + seconds

    def host_catches_up(self):
        self.host_time = max(self.host_time, self.free_at)


class Marker:
    """It has no `synchronize`, so code that waits for the GPU fails."""

    def __init__(self, stream):
        self._stream = stream
        stream.events_made += 1

    def record(self, stream):
        assert not stream.capturing, "recorded during a capture"
        self.at = max(stream.free_at, stream.host_time)

    def query(self):
        assert not self._stream.capturing, "queried during a capture"
        if self._stream.broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return self._stream.host_time >= self.at

    def elapsed_time(self, later):
        if not (self.query() and later.query()):
            raise RuntimeError("CUDA error: device not ready")
        return (later.at - self.at) * 1000


class GpuScalar:
    """A one-element tensor on that stream, whose copy may not be read before it arrives."""

    device = SimpleNamespace(type="cuda")

    def __init__(self, stream, value):
        self._stream, self.value = stream, value

    def numel(self):
        return 1

    def detach(self):
        return self

    def to(self, device, non_blocking):
        assert (device, non_blocking) == ("cpu", True)
        stream, value, arrives = self._stream, self.value, self._stream.free_at
        return SimpleNamespace(size=1, item=lambda: value if stream.host_time >= arrives else -1.0)
