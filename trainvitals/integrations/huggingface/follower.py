"""Tells the Recorder what one Hugging Face Trainer does, through one train, evaluate or predict."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from trainvitals import Recorder
from trainvitals.integrations.huggingface import internals

_FIRST_SETTINGS = (
    "learning_rate",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "dataloader_num_workers",
)
_NOT_SETTINGS = {"output_dir", "logging_dir", "run_name", "local_rank"}  # they differ in every run
_UNTIMED_CALLBACKS = {"TrainerCallback", "DefaultFlowCallback"}


class _Override:
    """A stand-in for one object's method: `call` gets the method, and then its arguments."""

    def __init__(self, owner: Any, name: str, call: Callable[..., Any]) -> None:
        self._attributes, self._name, self._call = vars(owner), name, call
        self._shadowed = {name: vars(owner)[name]} if name in vars(owner) else {}
        self.__wrapped__ = getattr(owner, name)  # the Trainer inspects some signatures
        self._attributes[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        if self._attributes.get(self._name) is self:
            del self._attributes[self._name]
            self._attributes.update(self._shadowed)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__wrapped__], 0)


class _TimedFetches:
    """A stand-in for an epoch's iterator, while one step's batches are fetched from it."""

    def __init__(self, iterator: Iterator[Any], recorder: Recorder) -> None:
        self._iterator, self._recorder = iterator, recorder

    def __iter__(self) -> "_TimedFetches":
        return self

    def __next__(self) -> Any:
        self._recorder.begin("data_wait", "train")
        try:
            return next(self._iterator)
        finally:
            self._recorder.end("data_wait")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


class TrainerFollower:
    """The overrides on one Trainer, and what the monitor's hooks do.

    A batch is one micro-batch. `failed` is told of an exception that ends the Trainer's call.
    """

    def __init__(
        self, trainer: Any, recorder: Recorder, failed: Callable[[BaseException], None]
    ) -> None:
        self.recorder = recorder
        self._trainer = trainer
        self._failed = failed
        self._overrides: list[_Override] = []
        self._depth = 0  # of overridden methods under way
        self._fetched: bool | None = None  # since the last batch; None if fetches are not seen
        self._in_training_step = False
        self._evaluation: tuple[str, Any] | None = None  # its stage and its loader
        self._begin_training_batch = recorder.guard(self._training_batch_started)

    def attach(self) -> None:
        trainer, recorder = self._trainer, self.recorder
        recorder.use_device(trainer.args.device)
        calls: dict[str, Callable[..., Any]] = {
            "get_batch_samples": self._fetch,
            "training_step": self._train,
            "compute_loss": functools.partial(self._in_phase, "forward"),
            "evaluation_loop": self._evaluate,
            "prediction_step": self._predict,
            internals.SAVE: self._save,
            internals.EPOCH: lambda method, /, *args, **kwargs: method(*args, **kwargs),
        }
        for name, call in calls.items():
            if hasattr(trainer, name):
                self._overrides.append(
                    _Override(trainer, name, functools.partial(self._watching, call))
                )
            elif name in internals.METHODS:
                recorder.warn(f"this Trainer has no {name}, so {internals.METHODS[name]}")
        backward = functools.partial(self._in_phase, "backward")
        self._overrides.append(_Override(trainer.accelerator, "backward", backward))
        for callback in trainer.callback_handler.callbacks:
            self._overrides += [_Override(callback, n, self._call_hook) for n in _hooks(callback)]

    def detach(self) -> None:
        while self._overrides:
            self._overrides.pop().remove()

    def training_started(self, loader: Any) -> None:
        trainer, recorder = self._trainer, self.recorder
        recorder.watch(trainer.model_wrapped, [trainer.optimizer])
        recorder.describe_loader(loader, "train", framework="huggingface")
        settings = dict.fromkeys(_FIRST_SETTINGS) | trainer.args.to_dict()
        recorder.log_hyperparameters({k: v for k, v in settings.items() if k not in _NOT_SETTINGS})

    def epoch_started(self) -> None:
        state = self._trainer.state
        self.recorder.begin_loop("train", epoch=int(state.epoch or 0), step=state.global_step)

    def evaluation_started(self, stage: str, loader: Any) -> None:
        self._evaluation = stage, loader
        self.recorder.begin_loop(stage, step=self._trainer.state.global_step)
        self.recorder.describe_loader(loader, stage, framework="huggingface")

    def evaluation_batch_ended(self) -> None:
        """What follows is a fetch, unless the batch was the last or its metrics are due."""
        if self._evaluation is not None:
            stage, loader = self._evaluation
            self.recorder.end_batch()
            metrics_due = self._trainer.args.batch_eval_metrics
            if not metrics_due and internals.has_more_batches(self._trainer, loader):
                self.recorder.begin("data_wait", stage)

    def _training_batch_started(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = args[1] if len(args) > 1 else kwargs.get("inputs")
        if self._fetched is False:  # a step's first micro-batch waited for all, so this did not
            self.recorder.begin("data_wait", "train")
            self.recorder.end("data_wait")
        elif self._fetched:
            self._fetched = False
        samples = self._trainer.args.train_batch_size if _is_flattened(inputs) else None
        step = self._trainer.state.global_step
        self.recorder.begin_batch(inputs, stage="train", step=step, samples=samples)

    # Each method below stands in for one of the Trainer's, and lets its exceptions through.

    def _watching(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            return call(*args, **kwargs)
        except BaseException as error:
            if self._depth == 1:
                self._failed(error)
            raise
        finally:
            self._depth -= 1

    def _fetch(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Only the iterator is timed: the method also waits for the other ranks."""
        if args and hasattr(args[0], "__next__"):
            self._fetched = True
            args = _TimedFetches(args[0], self.recorder), *args[1:]
        return method(*args, **kwargs)

    def _train(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._begin_training_batch(args, kwargs)
        self._in_training_step = True
        try:
            return method(*args, **kwargs)
        finally:
            self._in_training_step = False

    def _in_phase(self, phase: str, method: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        if not self._in_training_step:
            return method(*args, **kw)
        self.recorder.phase(phase)
        try:
            return method(*args, **kw)
        finally:
            self.recorder.phase("compute")

    def _evaluate(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        stage = "predict" if kwargs.get("description") == "Prediction" else "val"
        loader = args[0] if args else kwargs.get("dataloader")
        self.recorder.guard(self.evaluation_started)(stage, loader)
        self.recorder.begin("data_wait", stage)
        try:
            return method(*args, **kwargs)
        finally:
            self._evaluation = None
            self.recorder.end_loop(stage)

    def _predict(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._evaluation is not None:
            self.recorder.end("data_wait")
            inputs = args[1] if len(args) > 1 else kwargs.get("inputs")
            self.recorder.begin_batch(inputs, stage=self._evaluation[0])
        return method(*args, **kwargs)

    def _save(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.recorder.begin("checkpoint")
        try:
            return method(*args, **kwargs)
        finally:
            self.recorder.end("checkpoint")

    def _call_hook(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.recorder.begin("callback", method=method)
        try:
            return method(*args, **kwargs)
        finally:
            self.recorder.end("callback")


def _hooks(callback: Any) -> set[str]:
    """The hooks that a callback's own classes define."""
    classes = type(callback).__mro__
    if not hasattr(callback, "__dict__") or any(
        c.__name__ == "HuggingFaceMonitor" for c in classes
    ):
        return set()
    own = [vars(c).items() for c in classes if c.__name__ not in _UNTIMED_CALLBACKS]
    return {n for items in own for n, hook in items if n.startswith("on_") and callable(hook)}


def _is_flattened(inputs: Any) -> bool:
    """Whether a padding-free collator has joined the batch's samples into one row."""
    if not hasattr(inputs, "get") or "attention_mask" in inputs:
        return False
    return tuple(getattr(inputs.get("position_ids"), "shape", ()))[:1] == (1,)
