"""Times a plain PyTorch or Fabric loop, by standing in for its loader.

The stand-in makes the loader's calls, no more and no later, and lets its exceptions through.
"""

import dis
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from trainvitals.integrations.loop.phase_hooks import PhaseHooks

if TYPE_CHECKING:
    from trainvitals import Recorder

T = TypeVar("T")

_FOR_ITER = dis.opmap["FOR_ITER"]
_PASSED_ON = (
    "__len__",
    "__bool__",
    "__getitem__",
    "__contains__",
    "__length_hint__",
    "__reversed__",
)


class _Pass:
    """One iterator over one loader."""

    def __init__(self, loader: Any, stage: str | None, first_step: int | None) -> None:
        self.loader = loader
        self.stage = stage or ("val" if _gradients_are_off() else "")
        self.first_step = first_step
        self.batches = 0
        self.epoch: int | None = None
        self.in_for = False  # a `for` statement asks for its batches, and not `next()`
        self.made_in = -1  # the batch that was open when it was made
        self.joined = -1  # the batch of another pass, for which it last fetched

    @property
    def is_peek(self) -> bool:
        return self.batches == 1 and not self.in_for


class PlainLoops:
    """The loops of one attempt. It tells the Recorder how their passes nest and follow."""

    def __init__(self, recorder: "Recorder") -> None:
        self.recorder = recorder
        self._open: list[_Pass] = []  # each is inside a batch of the one before
        self._watched: list[PhaseHooks] = []
        self._epochs = 0
        self._batch = 0  # counts the batches of all passes
        self._companion: Any = None  # the loader that last fetched for another's batch
        self._lengths: dict[str, tuple[int, int]] = {}  # by stage: a loader's id, and its batches

    def watch(self, model: Any, optimizers: Sequence[Any]) -> None:
        self.recorder.watch(model, optimizers)
        self._watched.append(PhaseHooks(model, optimizers, self.recorder))

    def remove_hooks(self) -> None:
        for hooks in self._watched:
            hooks.remove()

    def before_iterator(self, this: _Pass) -> None:
        outer = self._open[-1] if self._open else None
        if not this.stage:
            # A loop that was only peeked at, or that starts again, does not enclose this one.
            left = not outer or outer.is_peek or (not outer.in_for and outer.loader is this.loader)
            this.stage = "train" if left or this.loader is self._companion else "val"
        this.made_in = self._batch
        if outer is not None and outer.stage != this.stage:
            self._enter(this)
        elif outer is not None and outer.is_peek and outer.loader is this.loader:
            self._leave(outer)
        self.recorder.begin("data_wait", this.stage)

    def before_fetch(self, this: _Pass) -> bool:
        """Returns whether the data will be a batch of its own."""
        top = self._open[-1] if self._open else None
        own = True
        if top is this or this in self._open:
            if top is not this:
                self._leave(self._open[self._open.index(this) + 1])
            self._arm(False)
            self.recorder.end_batch()
        elif top is not None and self._joins(this, top):
            own, this.joined, self._companion = False, self._batch, this.loader
        else:
            self._enter(this)
        self.recorder.begin("data_wait", this.stage)
        return own

    def begin_batch(self, this: _Pass, data: Any) -> None:
        self._batch += 1
        self.recorder.begin_batch(data, stage=this.stage, index=this.batches)
        this.batches += 1
        self._arm(this.stage == "train")

    def finish(self, this: _Pass, *, exhausted: bool) -> None:
        if exhausted and this.batches and not hasattr(this.loader, "__next__"):
            self._lengths[this.stage] = id(this.loader), this.batches
        # After `next(iter(loader))` the iterator is gone, and the batch's work is yet to come.
        if this in self._open and (exhausted or not this.is_peek):
            self._leave(this)

    def _joins(self, this: _Pass, top: _Pass) -> bool:
        """Whether it fetches beside the open batch's loader, as under `zip`."""
        beside = this.made_in < self._batch or this.loader is self._companion
        same = this.loader is top.loader and top.is_peek
        return beside and not same and this.stage == top.stage and this.joined != self._batch

    def _enter(self, this: _Pass) -> None:
        if earlier := next((other for other in self._open if other.stage == this.stage), None):
            self._leave(earlier)
        if this.stage == "train" and this.epoch is None:
            this.epoch, self._epochs = self._epochs, self._epochs + 1
        self._arm(False)
        self._open.append(this)
        self.recorder.begin_loop(this.stage, epoch=this.epoch, step=this.first_step)
        this.first_step = None
        known, batches = self._lengths.get(this.stage, (0, 0))
        self.recorder.describe_loader(
            this.loader, this.stage, batches=batches if known == id(this.loader) else None
        )

    def _leave(self, this: _Pass) -> None:
        del self._open[self._open.index(this) :]
        if this.is_peek and this.epoch == self._epochs - 1:
            self._epochs, this.epoch = self._epochs - 1, None
        self.recorder.end_loop(this.stage)
        self._arm(bool(self._open) and self._open[-1].stage == "train")

    def _arm(self, armed: bool) -> None:
        for hooks in self._watched:
            hooks.arm(armed)


class _StandIn:
    """An object that has another's attributes."""

    _inner: Any

    def __getattr__(self, name: str) -> Any:
        if name == "_inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._inner, name, value)


class Steps(_StandIn, Generic[T]):
    """What `Agent.steps` returns: a stand-in for a loader, whose iterators are timed."""

    def __init__(
        self,
        loader: Iterable[T],
        loops: Callable[[], PlainLoops | None],
        stage: str | None,
        first_step: int | None,
    ) -> None:
        vars(self).update(
            _inner=loader, _loops=loops, _stage=stage, _first_step=first_step, _by_next=None
        )

    def __iter__(self) -> Iterator[T]:
        if (loops := self._loops()) is None:
            return iter(self._inner)  # type: ignore[no-any-return]
        this = _Pass(self._inner, self._stage, vars(self)["_first_step"])
        self._first_step = None
        loops.recorder.guard(loops.before_iterator)(this)
        try:
            iterator = iter(self._inner)
        finally:
            loops.recorder.end("data_wait")
        return _like(_TimedIterator, iterator)(iterator, loops, this)  # type: ignore[no-any-return]

    def __next__(self) -> T:
        if vars(self)["_by_next"] is None:
            self._by_next = iter(self)
        return next(self._by_next)

    def __reduce__(self) -> tuple[Any, ...]:
        return steps_of, (self._inner, self._loops, self._stage, self._first_step)


class _TimedIterator(_StandIn):
    """A stand-in for a loader's iterator. A batch lasts until the next is asked for."""

    def __init__(self, iterator: Iterator[Any], loops: PlainLoops, this: _Pass) -> None:
        guard = loops.recorder.guard
        vars(self).update(
            _inner=iterator,
            _pass=this,
            _end=loops.recorder.end,
            _before_fetch=guard(loops.before_fetch),
            _begin_batch=guard(loops.begin_batch),
            _finish=guard(loops.finish),
        )

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        this = self._pass
        if not this.batches and (caller := sys._getframe().f_back) is not None:
            this.in_for = caller.f_code.co_code[caller.f_lasti] == _FOR_ITER
        own = self._before_fetch(this)
        try:
            try:
                data = next(self._inner)
            finally:
                self._end("data_wait")
        except StopIteration:
            self._finish(this, exhausted=True)
            raise
        if own:
            self._begin_batch(this, data)
        return data

    def __del__(self) -> None:
        self._finish(self._pass, exhausted=False)


def steps_of(
    loader: Iterable[T],
    loops: Callable[[], PlainLoops | None],
    stage: str | None,
    first_step: int | None,
) -> Steps[T]:
    return _like(Steps, loader)(loader, loops, stage, first_step)  # type: ignore[no-any-return]


def _like(stand_in: type, inner: object) -> Any:
    """A subclass with only the special methods that `inner` has, since Python asks the class."""
    return _subclass(stand_in, tuple(name for name in _PASSED_ON if hasattr(type(inner), name)))


@functools.cache
def _subclass(stand_in: type, names: tuple[str, ...]) -> type:
    def passing_on(name: str) -> Callable[..., Any]:
        return lambda self, *args: getattr(self._inner, name)(*args)

    return type(stand_in.__name__, (stand_in,), {name: passing_on(name) for name in names})


def _gradients_are_off() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and not torch.is_grad_enabled()
