"""Where a run stands, from the Trainer's public attributes alone."""

import math
from typing import Any

from lightning.pytorch import Trainer

from lightning_tricks.core.namespaces import has_class

Start = int | float
#: How much of a run is done and how long it is, in the same unit.
Clock = tuple[float, float]
#: Time sets the pace only when it leads the steps by this share of the run. So a generous limit
#: leaves a run reproducible, however slow its first steps are.
TIME_LEAD = 0.002
#: The length of a run that only time limits, before any step has been timed.
UNTIMED_STEPS = 10**9


def check_start(start: Start) -> Start:
    """Return `start` if it is an epoch index or a fraction of the run."""
    is_number = isinstance(start, int | float) and not isinstance(start, bool)
    if not (is_number and start >= 0 and (isinstance(start, int) or start < 1)):
        raise ValueError(
            f"start must be an epoch index (an int) or a fraction of the run (a float below 1), "
            f"not {start!r}"
        )
    return start


def timers(trainer: Trainer) -> list[Any]:
    """Return the callbacks that limit the run's time. `max_time` adds one."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [c for c in callbacks if has_class(c, "Timer") and c.time_remaining() is not None]


def has_length(trainer: Trainer) -> bool:
    return (trainer.max_epochs or 0) >= 0 or trainer.max_steps >= 0 or bool(timers(trainer))


def require_length(trainer: Trainer, who: str) -> None:
    if not has_length(trainer):
        raise ValueError(
            f"{who} needs the length of the run. Set max_epochs, max_steps or max_time."
        )


def _clocks(trainer: Trainer, epochs: float, agreed: bool = True) -> list[Clock]:
    # max_steps limits global_step, so their ratio is right for any number of optimizers.
    limits: list[Clock] = [
        (epochs, trainer.max_epochs or 0),
        (trainer.global_step, trainer.max_steps),
    ]
    limits += _watches(trainer, agreed)
    return [(done, length) for done, length in limits if length > 0]


def _watches(trainer: Trainer, agreed: bool = True) -> list[Clock]:
    watches = []
    for timer in timers(trainer):
        elapsed = float(timer.time_elapsed())
        watch = elapsed, elapsed + timer.time_remaining()
        # The first rank's watch counts, so that all ranks act at the same step.
        watches.append(trainer.strategy.broadcast(watch) if agreed else watch)
    return [(elapsed, limit) for elapsed, limit in watches if limit > 0]


def steps_in_time(trainer: Trainer, done: int, planned: int | None) -> int:
    """Return the steps of the run: those planned, or as many as fit into `max_time` at this pace.

    Under a time limit, every rank must call this.
    """
    share = _furthest(_watches(trainer))
    if planned is not None and share < min(1, done / planned + TIME_LEAD):
        return planned
    if done == 0 or share == 0:
        return planned or UNTIMED_STEPS
    return max(done, round(done / share))


def _mark(fraction: float, length: float) -> float:
    # The margin keeps rounding from counting the work that ends exactly on the start.
    return fraction * length + 1e-9


def is_past(start: Start, trainer: Trainer, epochs_done: float, steps: Clock | None = None) -> bool:
    """Tell whether the work that ends at `epochs_done`, or else at `steps`, lies after `start`.

    A fraction is one of the limit that is nearest: epochs, steps or time. Under a time limit,
    every rank must call this.
    """
    if isinstance(start, int) or start == 0:
        return trainer.current_epoch >= start
    clocks = [steps] if steps else _clocks(trainer, epochs_done)
    return any(done > _mark(start, length) for done, length in clocks)


def share_of_wait(start: Start, trainer: Trainer) -> float:
    """Return how much of the way to `start` is over: 1 or more from the work that is past it."""
    if isinstance(start, int) or start == 0:
        return trainer.current_epoch / start if start else 1.0
    shares = []
    for done, length in _clocks(trainer, trainer.current_epoch):
        mark = _mark(start, length)
        # Epochs and steps are whole, and seconds are not.
        wait = int(mark) if isinstance(length, int) else mark
        shares.append(done / wait if wait else 1.0)
    return max(shares)


def share_of_run(trainer: Trainer, epochs_done: float) -> float:
    """Return how much of the run is over, or 0 if it has no limit. Every rank must call this."""
    return _furthest(_clocks(trainer, epochs_done))


def own_share_of_run(trainer: Trainer, epochs_done: float) -> float:
    """Return the same by this rank's watch, so that one rank may ask alone."""
    return _furthest(_clocks(trainer, epochs_done, agreed=False))


def _furthest(clocks: list[Clock]) -> float:
    return max((done / length for done, length in clocks), default=0.0)


def steps_per_epoch(trainer: Trainer) -> float:
    """Return the steps of an epoch, which are infinite for a loader without a length."""
    sized = math.isfinite(trainer.num_training_batches)
    return epoch_position(trainer, 0)[1] if sized else math.inf


def most_epochs(trainer: Trainer) -> float:
    """Return how many epochs the run cannot exceed. It may be a fraction, or infinite."""
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs
    assert epochs is not None
    if trainer.max_steps > 0 and 0 < steps_per_epoch(trainer) < math.inf:
        return min(epochs, trainer.max_steps / steps_per_epoch(trainer))
    return epochs


def most_steps(trainer: Trainer) -> float:
    """Return how many steps the run cannot exceed. It may be infinite."""
    steps = most_epochs(trainer) * steps_per_epoch(trainer)
    return min(steps, trainer.max_steps) if trainer.max_steps > 0 else steps


def steps_until_stop(trainer: Trainer, batch_idx: int, steps_done: int) -> float:
    """Estimate the steps until the run may end. Every rank must call this.

    Beside the run's limits, that is each epoch's end and validation if it can stop early.
    """
    sized = math.isfinite(trainer.num_training_batches)
    epochs = epochs_done(trainer, batch_idx + 1) if sized else trainer.current_epoch
    share = share_of_run(trainer, epochs)
    steps = steps_done * max(0, 1 - share) / share if share else math.inf
    if sized and any(has_class(c, "EarlyStopping") for c in trainer.callbacks):  # type: ignore[attr-defined]
        batches = trainer.num_training_batches - batch_idx - 1
        if (interval := trainer.val_check_batch) and math.isfinite(interval):
            batches = min(batches, -(batch_idx + 1) % interval)
        steps = min(steps, batches / trainer.accumulate_grad_batches)
    return steps


def is_last_batch(trainer: Trainer, batch_idx: int) -> bool:
    return trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches


def is_ending(trainer: Trainer) -> bool:
    """Tell whether the run has taken its last step."""
    in_last_epoch = 0 < (trainer.max_epochs or 0) <= trainer.current_epoch + 1
    # Lightning's `is_last_batch` stays False in an epoch that `limit_train_batches` cuts short.
    batch_idx = trainer.fit_loop.epoch_loop.batch_idx
    out_of_epochs = in_last_epoch and is_last_batch(trainer, batch_idx)
    return trainer.should_stop or out_of_epochs or 0 < trainer.max_steps <= trainer.global_step


def epochs_done(trainer: Trainer, batches: int) -> float:
    """Count the epochs after so many batches of this one. One of unknown length counts whole."""
    length = trainer.num_training_batches
    return trainer.current_epoch + (batches / length if math.isfinite(length) else 1)


def epoch_position(trainer: Trainer, batches: int) -> tuple[int, int]:
    """Return the steps in so many batches of an epoch of known length, and in all of it."""
    length = trainer.num_training_batches
    accumulated = trainer.accumulate_grad_batches
    steps = math.ceil(length / accumulated)
    return steps if batches >= length else batches // accumulated, steps


def run_position(trainer: Trainer, batches: int, who: str) -> tuple[int, int]:
    """Return the steps that are over after so many batches of this epoch, and those of the run.

    Skipped steps count too, so that a schedule ends when the run does. Under a time limit the
    length is an estimate, which changes from step to step, and every rank must call this.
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
    if clocks:
        done, planned = max(clocks, key=lambda clock: (clock[0] / clock[1], -clock[1]))
        return done, steps_in_time(trainer, done, planned)
    if timers(trainer):
        return trainer.global_step, steps_in_time(trainer, trainer.global_step, None)
    raise ValueError(
        f"{who} needs the number of steps. Set max_steps, max_time, or max_epochs with a loader "
        "that has a length."
    )
