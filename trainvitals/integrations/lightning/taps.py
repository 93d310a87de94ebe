"""Listens to one Trainer where it has no callback hook. Nothing global is touched."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from trainvitals.integrations.lightning.packages import both
from trainvitals.pipeline.faults import Faults

Action = Callable[[], None]

_DO_NOTHING = both("profilers", "PassThroughProfiler")
_HOOK_SPANS = ("[Callback]", "[LightningModule]", "[LightningDataModule]", "[Strategy]")


def _same(value: Any) -> Any:
    return value


class _Span:
    """The user's profiler's span, with our actions just inside it."""

    __slots__ = ("_actions", "_faults", "_inner")

    def __init__(
        self, inner: AbstractContextManager[Any], actions: tuple[Action, Action], faults: Faults
    ) -> None:
        self._inner = inner
        self._actions = actions
        self._faults = faults

    def __enter__(self) -> Any:
        result = self._inner.__enter__()
        try:
            self._actions[0]()
        except Exception as error:
            self._faults.survived("source batch", error)
        return result

    def __exit__(self, *details: Any) -> bool | None:
        try:
            self._actions[1]()
        except Exception as error:
            self._faults.survived("source batch", error)
        return self._inner.__exit__(*details)


class ProfilerTap:
    """Stands in for `trainer.profiler`, to which Lightning announces fetches, steps and saves."""

    def __init__(self, inner: Any, spans: dict[str, tuple[Action, Action]], faults: Faults) -> None:
        profile, start, stop = inner.profile, inner.start, inner.stop

        # The default profiler does nothing, at the price of a generator for every span. Reusing
        # one inert object for each of Lightning's own spans pays for much of our work.
        inert = type(inner) in _DO_NOTHING and not {"profile", "start", "stop"} & vars(inner).keys()
        reusable: dict[str, AbstractContextManager[Any]] = {}

        # Closures, since Lightning calls these dozens of times for each batch.
        def tapped_profile(action_name: str) -> AbstractContextManager[Any]:
            span = reusable.get(action_name)
            if span is None:
                reuse = inert and (action_name in spans or str(action_name).startswith(_HOOK_SPANS))
                span = nullcontext(action_name) if reuse else profile(action_name)
                if action_name in spans:
                    span = _Span(span, spans[action_name], faults)
                if reuse:
                    reusable[action_name] = span
            return span

        def act(action: Action) -> None:
            try:
                action()
            except Exception as error:
                faults.survived("source batch", error)

        def tapped_start(action_name: str) -> None:
            start(action_name)
            if action_name in spans:
                act(spans[action_name][0])

        def tapped_stop(action_name: str) -> None:
            if action_name in spans:
                act(spans[action_name][1])
            stop(action_name)

        vars(self).update(
            tapped=inner, profile=tapped_profile, start=tapped_start, stop=tapped_stop
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.tapped)  # so that isinstance still finds the user's profiler

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.tapped, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _same, (self.tapped,)


class MethodTap:
    """Stands in for one object's method. `around` gets its arguments and returns an exit action."""

    def __init__(
        self, owner: Any, name: str, around: Callable[..., Action], faults: Faults
    ) -> None:
        self._owner = owner
        self._name = name
        self._shadowed = vars(owner).get(name)
        self._method = getattr(owner, name)
        self._around = around
        self._faults = faults
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        after = self._guarded(self._around, *args, **kwargs)
        try:
            return self._method(*args, **kwargs)
        finally:
            if after is not None:
                self._guarded(after)

    def remove(self) -> None:
        if vars(self._owner).get(self._name) is self:
            delattr(self._owner, self._name)
            if self._shadowed is not None:
                setattr(self._owner, self._name, self._shadowed)

    def _guarded(self, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return work(*args, **kwargs)
        except Exception as error:
            self._faults.survived("source batch", error)
            return None

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self._method,)
