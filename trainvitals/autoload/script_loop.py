"""Works out a script's batches from its fetches, its models' calls and its optimizers' steps."""

import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from trainvitals.sources.training.batch_shape import batch_size
from trainvitals.sources.training.recorder import Recorder
from trainvitals.sources.training.token_counts import tokens_in

_MOST_FETCHED_AHEAD = 256


@dataclass(eq=False)
class _Pass:
    """One pass over a DataLoader. It keeps the sizes of the batches not yet used, and no data."""

    loader: Any  # its settings
    sizes: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=_MOST_FETCHED_AHEAD))
    batches: int = 0
    epoch: int | None = None


class ScriptLoop:
    """The state machine of one trial.

    A training batch runs from its fetch, or else its forward pass, to the optimizer's step or,
    where gradients accumulate, to the next batch. An evaluation batch is one call of the model.
    """

    def __init__(
        self, recorder: Recorder, loaders: Mapping[Any, Any], iterator: Any, step: int
    ) -> None:
        """`iterator` is the one that fetched last before the trial's first `step`, if any."""
        self.survive = recorder.guard(_raise)
        self.steps_begun = 0
        self.latest_iterator: Callable[[], Any] = lambda: None
        self._recorder = recorder
        self._loaders = loaders
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._models: list[weakref.ref[Any]] = []
        self._optimizers: Collection[Any] = ()
        self._latest: _Pass | None = None
        self._source: _Pass | None = None  # what the next batch comes from
        self._fetched_since = False  # since the last batch began
        self._training_loader: Any = None
        self._loop: tuple[str, _Pass | None] | None = None
        self._stage: str | None = None  # of the open batch
        self._forwarded = self._differentiated = self._stepped = False  # in the open batch
        self._from_loader = False  # likewise
        self._stepping: int | None = None  # the id of the optimizer whose step is under way
        self._fetching = self._calls = self._backwards = 0  # how deeply each is nested
        self._time_major = False  # so the first dimension of a model's input may not be samples
        self._calls_seen = True
        self._called = False  # since the last step
        self._step = self._first_step = step
        self._epochs = 0
        if iterator is not None:
            self._source = self._pass_of(iterator)

    def watch(self, models: Sequence[Any], optimizers: Collection[Any]) -> None:
        self._models, self._optimizers = list(map(weakref.ref, models)), optimizers
        layers = (layer for model in models for layer in model.modules())
        self._time_major = any(vars(layer).get("batch_first") is False for layer in layers)
        for model in reversed(models):  # the report names the last
            self._recorder.watch(model, list(optimizers))

    def pass_began(self, iterator: Any) -> None:
        self._passes.pop(iterator, None)  # persistent workers reuse their iterator
        self._latest = None

    def fetch_began(self, iterator: Any) -> None:
        self._fetching += 1
        if self._fetching > 1:  # a data set that reads from a loader of its own
            return
        if self._stage is not None and self._at_rest():
            abandoned = iterator is None and not self._forwarded  # as by `break`, or to evaluate
            if abandoned or not self._awaits_backward():
                self._end_batch()
        if self._stage is None and self._loop is not None:
            this = None if iterator is None else self._pass_of(iterator)
            if this is None or this is not self._loop[1]:
                self._end_loop()  # or this loop's stage would be charged with the wait
        self._recorder.begin("data_wait")

    def fetch_ended(self, iterator: Any = None, data: Any = None) -> None:
        if self._fetching > 1:
            self._fetching -= 1
            return
        self._fetching = 0
        self._recorder.end("data_wait")
        if iterator is None:
            return
        this, source = self._pass_of(iterator), self._source
        # Under `zip`, the first loader counts the samples. A pass with none left is over.
        if not (self._fetched_since and source and source.sizes and source.batches):
            self._source = this
        self._fetched_since = True
        stage = self._stage_at_fetch(this) if self._stage is None and self._at_rest() else None
        at_once = stage is not None and self._source is this and not this.sizes
        this.sizes.append({} if at_once else _size(data, getattr(this.loader, "batch_size", None)))
        if stage is not None:
            self._begin_batch(stage, data)

    def _stage_at_fetch(self, this: _Pass) -> str | None:
        """Work before the forward pass, such as a teacher's or an encoder's, is the batch's."""
        known, gradients = this.loader == self._training_loader, torch.is_grad_enabled()
        training = not self._models
        for model in self._models:
            training = training or getattr(model(), "training", False)
        if self._calls_seen:
            return "train" if known and gradients and training else None
        return "train" if gradients and (known or training) else "val"

    def forward_began(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        at_rest = self._at_rest() and not self._fetching
        self._calls += 1
        self._called = self._calls_seen = True
        # Usually the fetch has begun this batch, and nothing has been fetched since.
        if at_rest and (self._fetched_since or not self._awaits_backward()):
            other_loader = self._fresh() and self._source_loader() != self._training_loader
            evaluating = (not torch.is_grad_enabled()) + (not model.training) + other_loader >= 2
            if self._awaits_backward():
                begins = evaluating and other_loader and not self._forwarded
            else:  # several passes over one fetched batch, as a GAN's, are one batch
                same_data = self._stage == "train" and self._from_loader and not self._fresh()
                begins = evaluating or not same_data
            if begins:
                self._end_batch()
                inputs = None if self._time_major else _inputs(args, kwargs)
                self._begin_batch("val" if evaluating else "train", inputs)
        if self._stage == "train" and self._calls == 1 and not self._backwards:
            self._forwarded = True
            self._recorder.phase("forward")

    def forward_ended(self) -> None:
        self._calls = max(self._calls - 1, 0)
        if not (self._calls or self._backwards):
            if self._stage == "val":
                self._end_batch()
            else:
                self._resume()

    def backward_began(self) -> None:
        self._backwards += 1
        if self._backwards == 1 and not self._fetching:
            self._ensure_training_batch()
            self._differentiated = True
            self._recorder.phase("backward")

    def backward_ended(self) -> None:
        self._backwards = max(self._backwards - 1, 0)
        if not self._backwards:
            self._resume()

    def step_began(self, optimizer: Any) -> None:
        self.steps_begun += 1
        if self._stepping is None or not any(id(o) == self._stepping for o in self._optimizers):
            self._ensure_training_batch()
            self._stepping = id(optimizer)
            if not self._backwards:
                self._recorder.phase("optimizer")

    def step_ended(self, optimizer: Any) -> None:
        if self._stepping != id(optimizer):
            return
        self._stepping, self._stepped = None, True
        if self._backwards:  # each parameter's optimizer steps as its gradient arrives
            return
        if (
            self._step > self._first_step
        ):  # the first step's forward pass came before anything listened
            self._calls_seen = self._called
        if len(self._optimizers) > 1 or (self._step == self._first_step and self._from_loader):
            self._recorder.phase("other")  # another may be yet to step
        else:
            self._end_batch()
            if not self._calls_seen and self._source is None:  # nothing else will begin the next
                self._begin_batch("train", None)

    def stepped_unseen(self, optimizer: Any) -> None:
        """The step ran in compiled code, some time after the last call that was heard."""
        self.steps_begun += 1
        self._ensure_training_batch()
        self._stepping = id(optimizer)
        self.step_ended(optimizer)

    def save_began(self) -> None:
        self._recorder.begin("checkpoint")

    def save_ended(self) -> None:
        self._recorder.end("checkpoint")

    def finish(self) -> None:
        self._end_batch(completed=self._at_rest())

    def _at_rest(self) -> bool:
        return not (self._calls or self._backwards or self._stepping)

    def _awaits_backward(self) -> bool:
        begun = self._stage == "train" and self._calls_seen
        return begun and not (self._differentiated or self._stepped)

    def _fresh(self) -> bool:
        return self._source is not None and bool(self._source.sizes)

    def _source_loader(self) -> Any:
        return None if self._source is None else self._source.loader

    def _pass_of(self, iterator: Any) -> _Pass:
        if self._latest is None or self.latest_iterator() is not iterator:
            self._latest = self._passes.setdefault(iterator, _Pass(self._loaders.get(iterator)))
            self.latest_iterator = weakref.ref(iterator)
        return self._latest

    def _resume(self) -> None:
        self._recorder.phase("compute" if self._stepping is None else "optimizer")

    def _ensure_training_batch(self) -> None:
        if self._stage != "train":
            self._end_batch(completed=False)
            self._begin_batch("train", None)

    def _begin_batch(self, stage: str, data: Any) -> None:
        recorder, this = self._recorder, self._source
        under_way = self._step > self._first_step
        if this is not None and not this.sizes and self._loop != (stage, this) and under_way:
            this = self._source = None  # this stage has data of its own
        if self._loop is None or self._loop[0] != stage or self._loop[1] is not this:
            self._begin_loop(stage, this)
        size: dict[str, Any] = {}
        index = None
        self._from_loader = this is not None and (bool(this.sizes) or not under_way)
        if this is not None:
            size, index = this.sizes.popleft() if this.sizes else {}, this.batches
            this.batches += 1
            if size and not self._fetched_since:  # it was fetched ahead, so it did not wait
                with recorder.fetching(stage):
                    pass
        self._stage, self._fetched_since = stage, False
        recorder.begin_batch(data, stage=stage, step=self._step, index=index, **size)

    def _begin_loop(self, stage: str, this: _Pass | None) -> None:
        self._end_loop()
        self._loop = stage, this
        if this is not None and stage == "train":
            self._training_loader = this.loader
            if this.epoch is None:
                this.epoch, self._epochs = self._epochs, self._epochs + 1
        self._recorder.begin_loop(stage, epoch=this.epoch if this else None)
        if this is not None:
            self._recorder.describe_loader(this.loader, stage)

    def _end_loop(self) -> None:
        if self._loop is not None:
            self._recorder.end_loop(self._loop[0])
            self._loop = None

    def _end_batch(self, *, completed: bool = True) -> None:
        if self._stage is not None:
            # A backward pass alone is another model's, such as the next trial's.
            ours = self._differentiated and (self._forwarded or not self._calls_seen)
            worked = self._stage == "val" or self._stepped or ours
            self._recorder.end_batch(completed=completed and worked)
            self._step += self._stepped
            self._stage = None
            self._forwarded = self._differentiated = self._stepped = False


def _raise(error: Exception) -> None:
    raise error


def _size(data: Any, expected: int | None) -> dict[str, Any]:
    tokens, positions = tokens_in(data)
    padding = None if positions is None else positions - tokens
    return {"samples": batch_size(data, expected)[0], "tokens": tokens, "padding": padding}


def _inputs(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if args and "attention_mask" in kwargs:
        return {"input_ids": args[0], **kwargs}
    return args[0] if args else kwargs
