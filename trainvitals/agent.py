"""The agent for any Python program."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Generic, TypeVar, get_args

import anyio

from trainvitals.integrations.loop.steps import PlainLoop
from trainvitals.pipeline.config.loader import ConfigSource
from trainvitals.pipeline.events import Event, Stage
from trainvitals.pipeline.faults import Faults
from trainvitals.pipeline.rundir.claim import claim
from trainvitals.pipeline.rundir.launch import Launch, detect_launch, parent_process
from trainvitals.session import Session
from trainvitals.wiring import configure

T = TypeVar("T")


class Agent:
    """Records a run. Use it with `with`, with `async with`, or with `start` and `close`.

    `config` is a path, the name of a shipped configuration, a dict of the YAML's shape, or None
    for the defaults. `dir` overrides `run.dir`. A mistake in either raises ConfigError here or in
    `start`; after that, nothing raises.
    """

    def __init__(
        self, config: ConfigSource = None, *, dir: str | os.PathLike[str] | None = None
    ) -> None:
        self._arguments = config, dir
        self._config = configure(config, dir)
        self._session: Session | None = None
        self._loop: PlainLoop | None = None
        self._is_copy = False
        self._handling_at_start: BaseException | None = None
        self._hidden_from_compiler = False
        self._faults = Faults()
        self._hide_from_compiler()

    @property
    def dir(self) -> Path | None:
        """The run directory, once it is known."""
        return self._session.runtime.place.root if self._session else self._config.dir

    def start(self) -> "Agent":
        """Starts recording, unless it already is. After `close`, begins a new attempt."""
        if self._session is None or self._session.closed:
            launch, root = _launch(), self.dir
            announced = root if self._session else None
            session = Session(
                self._config, launch, lambda: claim(launch, root), announced=announced
            )
            loop = PlainLoop(session.timer, session.shared, session.metrics.queue.poll)
            session.before_close = lambda error: loop.close(failed=error is not None)
            self._session, self._loop, self._is_copy = session, loop, False
            self._handling_at_start = sys.exc_info()[1]
            self._hide_from_compiler()
        return self

    def close(self) -> None:
        """Writes what is left and stops. It happens by itself when the program exits."""
        if self._session is not None:
            error = sys.exc_info()[1]  # set if this is a `finally` or an `except` around the run
            self._session.close(None if error is self._handling_at_start else error)

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Records numbers, text, and one-element tensors or arrays, as they are now."""
        session = self._session
        if (session is None or session.closed) and (session := self._recording()) is None:
            return
        try:
            shared = session.shared
            if step is None:
                step = shared.step
            elif shared.last_batch is None and session.timer.batch is None and type(step) is int:
                shared.step = step  # with no batches to count, these steps are the x-axis
            session.metrics.log(values, step)
        except Exception as error:
            session.shared.faults.survived("log", error)

    def publish(self, event: Event) -> None:
        """Sends any event to the sinks, from any thread."""
        if (session := self._recording()) is not None:
            try:
                session.runtime.publish(event, block=True)
            except Exception as error:
                session.shared.faults.survived("publish", error)

    def flush(self) -> None:
        """Returns once the healthy sinks have written everything so far."""
        if self._session is not None:
            self._session.flush()

    def watch(self, model: Any, optimizer: Any = None) -> None:
        """Records a model's size, and splits batches into forward, backward and optimizer time.

        `optimizer` is one optimizer or a list of them.
        """
        session = self._recording()
        if session is None or self._loop is None:
            return
        self._hide_from_compiler()
        several = isinstance(optimizer, list | tuple)
        optimizers = list(optimizer) if several else [] if optimizer is None else [optimizer]
        try:
            self._loop.watch(model, optimizers, session.watch_model(model, optimizers))
        except Exception as error:
            session.shared.faults.survived("watch", error)

    def steps(
        self, loader: Iterable[T], stage: Stage | None = None, *, first_step: int | None = None
    ) -> "Steps[T]":
        """Yields the loader's batches and times each. Every pass over the result is an epoch.

        `stage` is train, val, test or predict. Left out, it is val inside another `steps` loop or
        under `torch.no_grad()`, and otherwise train. `first_step` continues a resumed run's count.
        """
        if stage is not None and stage not in get_args(Stage):
            self._faults.notice(
                "steps", f"the stage must be one of {get_args(Stage)}, not {stage!r}"
            )
            stage = "val" if str(stage).lower().startswith(("val", "eval")) else None
        return Steps(self, loader, stage, first_step)

    def __enter__(self) -> "Agent":
        return self.start()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if self._session is not None:
            self._session.close(error)

    async def __aenter__(self) -> "Agent":
        return await anyio.to_thread.run_sync(self.start)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self.__exit__, kind, error, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Agent":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (*self._arguments, self._session is not None)

    def _recording(self) -> Session | None:
        """The open session. First use starts one, so that nothing is lost."""
        if self._session is None and not self._is_copy:
            self.start()
        if self._session is not None and not self._session.closed:
            return self._session
        if self._is_copy or (self._session is not None and self._session.disowned):
            self._faults.notice(
                "agent", "only the process that started it records; this one is not"
            )
        else:
            self._faults.notice("agent", "it is closed, so nothing more is recorded")
        return None

    def _hide_from_compiler(self) -> None:
        """Otherwise torch.compile would trace these methods, and recompile for each new value."""
        compiler = getattr(sys.modules.get("torch"), "compiler", None)
        if compiler is not None and not self._hidden_from_compiler:
            self._hidden_from_compiler = True
            try:
                vars(self).update(
                    log=compiler.disable(self.log), publish=compiler.disable(self.publish)
                )
            except Exception as error:  # this imports the compiler, which can be broken
                self._faults.survived("agent", error)


class Steps(Generic[T]):
    """What `Agent.steps` returns. It has the loader's length and attributes."""

    def __init__(
        self, agent: Agent, loader: Iterable[T], stage: Stage | None, first_step: int | None
    ) -> None:
        self._agent = agent
        self._loader = loader
        self._stage = stage
        self._first_step = first_step
        self._by_next: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        self._agent._hide_from_compiler()
        if self._agent._recording() is None or self._agent._loop is None:
            return iter(self._loader)
        first_step, self._first_step = self._first_step, None
        return self._agent._loop.batches(self._loader, self._stage, first_step)

    def __next__(self) -> T:
        self._by_next = self._by_next or iter(self)
        return next(self._by_next)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)


def _unpickled(config: ConfigSource, dir: str | os.PathLike[str] | None, started: bool) -> Agent:
    agent = Agent(config, dir=dir)
    agent._is_copy = started
    return agent


def _launch() -> Launch:
    """The environment's word, unless a process group, as from `mp.spawn`, knows better."""
    launch = detect_launch()
    torch = sys.modules.get("torch")
    if torch is None or not (
        torch.distributed.is_available() and torch.distributed.is_initialized()
    ):
        return launch
    rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    # Every rank must derive the launch's name from the same facts, whatever its environment holds.
    facts = {"MASTER_PORT": parent_process(), **os.environ}
    facts |= {"RANK": str(rank), "WORLD_SIZE": str(world_size)}
    local_rank, on_node = launch.local_rank, launch.local_world_size
    if (rank, world_size) != (launch.rank, launch.world_size):
        on_node = min(world_size, torch.cuda.device_count() or world_size)
        local_rank = rank % on_node
    return replace(detect_launch(facts), local_rank=local_rank, local_world_size=on_node)
