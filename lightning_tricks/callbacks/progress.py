"""Where a run stands, from the Trainer's public attributes alone."""

import math

from lightning.pytorch import Trainer

Start = int | float
#: How much of a run is done and how long it is, in the same unit.
Clock = tuple[float, int]


def check_start(start: Start) -> Start:
    """Return `start` if it is an epoch index or a fraction of the run."""
    if isinstance(start, bool) or not (start >= 0 and (isinstance(start, int) or start < 1)):
        raise ValueError(
            f"start must be an epoch index (an int) or a fraction of the run (a float below 1), "
            f"not {start!r}"
        )
    return start


def require_length(trainer: Trainer, who: str) -> None:
    if (trainer.max_epochs or 0) < 0 and trainer.max_steps < 0:
        raise ValueError(f"{who} needs the length of the run. Set max_epochs or max_steps.")


def _clocks(trainer: Trainer, epochs: float) -> list[Clock]:
    # max_steps limits global_step, so their ratio is right for any number of optimizers.
    limits = (epochs, trainer.max_epochs or 0), (trainer.global_step, trainer.max_steps)
    return [(done, length) for done, length in limits if length > 0]


def _mark(fraction: float, length: int) -> float:
    # The margin keeps rounding from counting the work that ends exactly on the start.
    return fraction * length + 1e-9


def is_past(start: Start, trainer: Trainer, epochs_done: float, steps: Clock | None = None) -> bool:
    """Tell whether the work that ends at `epochs_done`, or else at `steps`, lies after `start`."""
    if isinstance(start, int):
        return trainer.current_epoch >= start
    clocks = [steps] if steps else _clocks(trainer, epochs_done)
    return start == 0 or any(done > _mark(start, length) for done, length in clocks)


def share_of_wait(start: Start, trainer: Trainer) -> float:
    """Return how much of the way to `start` is over: 1 or more from the work that is past it."""
    if isinstance(start, int) or start == 0:
        waits = [(float(trainer.current_epoch), int(start))]
    else:
        clocks = _clocks(trainer, trainer.current_epoch)
        waits = [(done, int(_mark(start, length))) for done, length in clocks]
    return max(done / wait if wait else 1.0 for done, wait in waits)


def epochs_done(trainer: Trainer, batches: int) -> float:
    """Count the epochs after so many batches of this one. One of unknown length counts whole."""
    length = trainer.num_training_batches
    return trainer.current_epoch + (batches / length if math.isfinite(length) else 1)


def epoch_position(trainer: Trainer, batches: int) -> tuple[int, int]:
    """Return the steps in so many batches of an epoch of known length, and in all of it."""
    length, accumulated = trainer.num_training_batches, trainer.accumulate_grad_batches
    steps = math.ceil(length / accumulated)
    return steps if batches >= length else batches // accumulated, steps


def run_position(trainer: Trainer, batches: int, who: str) -> tuple[int, int]:
    """Return the steps that are over after so many batches of this epoch, and those of the run.

    Skipped steps count too, so that a schedule ends when the run does.
    """
    clocks = []
    if trainer.max_steps > 0:
        clocks.append((trainer.global_step, trainer.max_steps))
    if (
        trainer.max_epochs
        and trainer.max_epochs > 0
        and math.isfinite(trainer.num_training_batches)
    ):
        done, steps = epoch_position(trainer, batches)
        clocks.append((trainer.current_epoch * steps + done, trainer.max_epochs * steps))
    if not clocks:
        raise ValueError(
            f"{who} needs the number of steps. Set max_steps, or max_epochs with a loader that "
            "has a length."
        )
    return max(clocks, key=lambda clock: (clock[0] / clock[1], -clock[1]))
