"""A file that grows by whole writes: one that fails is taken back, so a retry doubles nothing."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import aiofiles
from aiofiles.threadpool.binary import AsyncFileIO


class _SinksOwnThread(Executor):
    """An executor that runs aiofiles' calls in place.

    The default executor refuses work once the interpreter is exiting, which would lose the tail.
    A sink has a daemon thread to itself, and each hop to another would wait for the GIL.
    """

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        future = asyncio.get_running_loop().create_future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


_EXECUTOR = _SinksOwnThread()


class AppendFile:
    """A file that is only added to, all of a write or none of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: AsyncFileIO | None = None
        self._whole_size: int | None = None  # set while the bytes after it belong to a failed write
        self._size = 0

    async def append(self, data: bytes) -> None:
        if self._file is None:
            # Unbuffered, so that a forked child holds no bytes that it could write again.
            self._file = await aiofiles.open(self.path, "ab", buffering=0, executor=_EXECUTOR)
            self._size = os.fstat(self._file.fileno()).st_size
        await self._take_back(self._file)
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[await self._file.write(rest) :]
        except BaseException:
            self._whole_size = self._size
            with contextlib.suppress(OSError):
                await self._take_back(self._file)
            raise
        self._size += len(data)

    async def close(self) -> None:
        """The next `append` opens the path afresh."""
        if self._file is not None:
            await self._take_back(self._file)
            file, self._file = self._file, None
            await file.close()

    async def _take_back(self, file: AsyncFileIO) -> None:
        if self._whole_size is not None and os.fstat(file.fileno()).st_size > self._whole_size:
            await file.truncate(self._whole_size)
        self._whole_size = None
