"""What we rely on in transformers beyond its callback interface."""

import sys
from typing import Any

# The Trainer's methods that are listened to, and what is lost without each.
METHODS = {
    "get_batch_samples": "data wait is not measured",
    "training_step": "training batches are not timed",
    "compute_loss": "the forward pass is not timed",
    "evaluation_loop": "evaluation is not timed apart",
    "prediction_step": "evaluation batches are not timed",
    "_save_checkpoint": "checkpoints are not timed",
}
SAVE = "_save_checkpoint"
# Since transformers 5, all of an epoch runs in this method, so every exception passes through it.
EPOCH = "_run_epoch"


def calling_trainer() -> tuple[Any, set[str]]:
    """The Trainer that is calling a hook, which it does not pass, and its methods under way."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    trainer, methods = None, set()
    frame: Any = sys._getframe()
    while frame is not None:
        # Reading a frame's locals keeps them alive, so stay out of the user's own functions.
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, trainer_class) and (trainer is None or owner is trainer):
                trainer = owner
                methods.add(frame.f_code.co_name)
            elif trainer is not None:
                break
        frame = frame.f_back
    return trainer, methods


def has_more_batches(trainer: Any, loader: Any) -> bool:
    """Accelerate's loaders read one batch ahead, so they know. Of any other, this says no."""
    state = trainer.accelerator.gradient_state
    return state.active_dataloader is loader and not state.end_of_dataloader
