"""Gives each model that a process trains in turn an agent, and so a run, of its own."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from trainvitals.agent import Agent
from trainvitals.autoload.models import CallTap, holds_any, owners, parameter_ids, steps_taken
from trainvitals.autoload.script_loop import ScriptLoop
from trainvitals.autoload.torch_hooks import uninstall
from trainvitals.pipeline import exit_hooks, takeover

_MOST_FRUITLESS_SEARCHES = 3  # a script may make an optimizer for bare tensors in every batch


class Trials:
    """The trials of one process.

    A new trial begins with an optimizer that was made after the last step, for another model.
    Optimizers that were made together, as a GAN's are, belong to one trial.
    """

    def __init__(
        self, loaders: Mapping[Any, Any], made_at: Mapping[Any, Any], iterator: Callable[[], Any]
    ) -> None:
        """`loaders` has each iterator's loader, and `made_at` each optimizer's `moment`."""
        self._loaders, self._made_at, self._first_iterator = loaders, made_at, iterator
        self._count = 0
        self._agent: Agent | None = None
        self._loop: ScriptLoop | None = None
        self._taps: list[CallTap] = []
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._earlier: weakref.WeakSet[Any] = weakref.WeakSet()  # of trials that have ended
        self._splitting = True
        self._fruitless = 0

    @property
    def moment(self) -> tuple[int, int]:
        """A value that changes with every step."""
        return self._count, self._loop.steps_begun if self._loop else 0

    def loop_for(self, optimizer: Any, *, has_stepped: bool) -> ScriptLoop | None:
        if optimizer not in self._optimizers:
            self._adopt(optimizer, has_stepped=has_stepped)
        return self._loop

    def close(self, error: BaseException | None = None) -> None:
        agent, loop = self._agent, self._loop
        self.disown()
        exit_hooks.forget(self)
        if agent is not None and loop is not None:
            agent.recorder.guard(loop.finish)()
            agent.close(error)

    def disown(self) -> None:
        self._agent = self._loop = None
        while self._taps:
            self._taps.pop().remove()

    def _adopt(self, optimizer: Any, *, has_stepped: bool) -> None:
        parameters = parameter_ids(optimizer)
        known = [model for tap in self._taps if (model := tap.module()) is not None]
        found = []
        searching = self._fruitless < _MOST_FRUITLESS_SEARCHES
        if searching and not any(holds_any(model, parameters) for model in known):
            found = owners(parameters)
            self._fruitless += not found
        if optimizer in self._earlier:  # as in meta-learning: the "trials" were inner loops
            self._splitting = False
        fresh = self._made_at.get(optimizer) == self.moment or not self._optimizers
        if self._loop is None or (found and fresh and self._splitting):
            self._begin_trial(max(steps_taken(optimizer) - has_stepped, 0))
        assert self._agent is not None and self._loop is not None
        self._optimizers.add(optimizer)
        self._taps = [tap for tap in self._taps if tap.module() is not None]
        self._taps += [CallTap(model) for model in found]
        models = [model for tap in self._taps if (model := tap.module()) is not None]
        self._loop.watch(models, self._optimizers)

    def _begin_trial(self, step: int) -> None:
        iterator = self._first_iterator() if self._loop is None else self._loop.latest_iterator()
        self.close()
        self._count += 1
        self._earlier |= self._optimizers
        self._optimizers = weakref.WeakSet()
        takeover.forget(uninstall)
        with takeover.automatically(uninstall):
            self._agent = Agent().start()
        self._loop = ScriptLoop(self._agent.recorder, self._loaders, iterator, step)
        exit_hooks.remember(self)  # after the agent, so that it is closed first
