"""A daemon thread with an event loop of its own, so that nothing it does can block another."""

import asyncio
import contextlib
import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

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
    """An executor of daemon threads. The standard one refuses work at exit, and can block it."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        future: Future[T] = Future()
        job = threading.Thread(target=fulfil, args=(future, fn, *args), kwargs=kwargs, daemon=True)
        try:
            job.start()
        except RuntimeError:  # an exiting interpreter may start no more threads
            fulfil(future, fn, *args, **kwargs)
        return future


async def outcome(result: T | Awaitable[T], uses_event_loop: bool = True) -> T:
    """The result of a plugin's method, whether that is `def` or `async def`."""
    if not inspect.isawaitable(result):
        return result
    if not uses_event_loop:  # a time-out can only end a wait on the loop
        return await result
    with anyio.fail_after(CALL_TIMEOUT_S):
        return await result


class Worker(ABC):
    """A daemon thread that runs `_work` on an event loop of its own."""

    def __init__(self, name: str, faults: Faults, *, uses_event_loop: bool = False) -> None:
        self.name = name
        self._thread = threading.Thread(target=self._main, name=f"trainvitals-{name}", daemon=True)
        self._work_done = False
        self._faults = faults
        self._stopping = False
        self._uses_event_loop = uses_event_loop
        self._woken = threading.Lock()  # unlocked by `wake`; an Event is not safe in a handler
        self._woken.acquire()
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
        with contextlib.suppress(RuntimeError):  # it has been woken already
            self._woken.release()
        if self._uses_event_loop and self._loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._ring)

    @abstractmethod
    async def _work(self) -> None: ...

    async def _nap(self, seconds: float) -> None:
        if not self._uses_event_loop:  # with cold caches, a turn of the loop costs five times this
            self._woken.acquire(timeout=min(max(seconds, 0.0), threading.TIMEOUT_MAX))
            return
        if self._woken.locked():
            self._alarm = anyio.Event()
            # A timer, where a cancel scope would raise and unwind an exception on every tick.
            timer = asyncio.get_running_loop().call_later(seconds, self._ring)
            await self._alarm.wait()
            timer.cancel()
        else:
            await anyio.lowlevel.checkpoint()
        self._woken.acquire(blocking=False)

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
