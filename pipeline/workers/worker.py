"""A daemon thread with an event loop of its own, so that nothing it does can block another."""

import asyncio
import contextlib
import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import anyio

from trainvitals.pipeline.faults import Faults

T = TypeVar("T")

CALL_TIMEOUT_S = 30.0


def fulfil(future: "Future[T]", function: Callable[..., T], *args: Any, **kwargs: Any) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)


class _DaemonExecutor(ThreadPoolExecutor):
    """For plugins. The standard executor refuses work at exit, and a hung call blocks exit."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        future: Future[T] = Future()
        job = threading.Thread(target=fulfil, args=(future, fn, *args), kwargs=kwargs, daemon=True)
        try:
            job.start()
        except RuntimeError:  # an exiting interpreter may start no more threads
            fulfil(future, fn, *args, **kwargs)
        return future


async def outcome(result: T | Awaitable[T], timeout_s: float | None = None) -> T:
    """The result of a plugin's method, whether that is `def` or `async def`."""
    if not inspect.isawaitable(result):
        return result
    if timeout_s is None:
        return await result
    with anyio.fail_after(timeout_s):
        return await result


class Worker(ABC):
    def __init__(self, name: str, faults: Faults, plugin: object) -> None:
        self.name = name
        # Built-in plugins never yield to the loop and leave nothing on it. Sleeping outside it,
        # and going without time-outs that could never fire, halves what each wake-up costs.
        self._uses_loop = not type(plugin).__module__.startswith("trainvitals.")
        self._timeout_s = CALL_TIMEOUT_S if self._uses_loop else None
        self._wake_ups: SimpleQueue[None] = SimpleQueue()  # its put is safe in a signal handler
        self._thread = threading.Thread(target=self._main, name=f"trainvitals-{name}", daemon=True)
        self._work_done = False
        self._faults = faults
        self._stopping = False
        self._woken = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._alarm: anyio.Event | None = None

    @property
    def finished(self) -> bool:
        """Its loop's shutdown included: that starts a thread, which can crash an exiting Python."""
        return not self._thread.is_alive()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    def wake(self) -> None:
        """Ends the current nap, or the next. Safe from any thread and from a signal handler."""
        self._woken = True
        if not self._uses_loop:
            self._wake_ups.put(None)
        elif self._loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._ring)

    @abstractmethod
    async def _work(self) -> None: ...

    async def _nap(self, seconds: float) -> None:
        if not self._uses_loop:
            with contextlib.suppress(Empty):
                self._wake_ups.get(timeout=max(seconds, 0))
                while not self._wake_ups.empty():
                    self._wake_ups.get()
        elif not self._woken:
            self._alarm = anyio.Event()
            # A timer, where a cancel scope would raise and unwind an exception on every tick.
            timer = asyncio.get_running_loop().call_later(seconds, self._ring)
            await self._alarm.wait()
            timer.cancel()
        self._woken = False

    def _ring(self) -> None:
        if self._alarm is not None:
            self._alarm.set()

    def _main(self) -> None:
        try:
            anyio.run(self._host)
        except BaseException as error:
            if not self._work_done:  # at exit, Python 3.12 refuses to start that thread
                self._faults.survived(self.name, error)

    async def _host(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_default_executor(_DaemonExecutor())
        await self._work()
        self._work_done = True
