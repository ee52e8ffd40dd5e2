"""Serving an average to validation, to checkpoints and after the fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_tricks.callbacks.averaging.serving import averagers, choose_servers, raw_weights
from lightning_tricks.callbacks.averaging.starting import AverageStart, StartWatch
from lightning_tricks.callbacks.averaging.tracking import Stage, WeightTracker
from lightning_tricks.callbacks.checkpoint_editing import CheckpointEditor
from lightning_tricks.callbacks.progress import epochs_done, is_ending
from lightning_tricks.core.names import Patterns


class WeightAverage(CheckpointEditor, WeightTracker):
    """Keeps an average and serves it to validation, to checkpoints and after `fit`.

    To write an averager, override `on_step` and call `add` from it::

        class PolynomialAverage(WeightAverage):
            def on_step(self, trainer, batch_idx):
                self.add(4 / (self.count + 4))

    Beside its `stage`, an average is in one of three states:

    ======  =====================================  ===========================================
    empty   `count` is 0                           everything uses the raw weights
    stale   from each `add` on                     BatchNorm and spectral norm do not fit it yet
    ready   once it was put into the module        its buffers fit, and it can be saved as it is
    ======  =====================================  ===========================================

    The module holds it (`store.applied`) within `applied()` and, if it `serves`, during
    validation and from `on_train_end` on. At all other times, and after an exception, the module
    holds the raw weights.

    Args:
        start: An epoch index (int), a fraction of the run (float), `"plateau"` or a `Plateau`.
        part: Patterns for the submodules to average; by default all.
        device: Where to keep the average, such as `cpu`; by default beside the weights.
        serve: Whether this is the average in use. Among several that do not say, the last is.
        recompute: Recompute BatchNorm's statistics from the training data, or else average them.
        bn_batches: Most batches to use for recomputing; by default an epoch.

    Attributes:
        count: How many sets of weights the average holds.
        steps: How many steps came between `start` and the current one.
        serves: Whether this is the average in use, as opposed to one that is only recorded.
    """

    def __init__(
        self,
        start: AverageStart = 0,
        part: Patterns | None = None,
        device: str | None = None,
        serve: bool | None = None,
        recompute: bool = True,
        bn_batches: int | None = None,
    ) -> None:
        self.start = start
        self.serve = serve
        self.serves = False
        super().__init__(part, device, recompute, bn_batches)

    def on_step(self, trainer: Trainer, batch_idx: int) -> None:
        """Decide whether to `add` the weights. This follows every step from `start` on."""

    def add(self, share: float) -> None:
        """Set average += share · (weights − average). The first call copies the weights."""
        self.find_moving_weights()
        if self.count == 0:
            self.store.start(self.store.names)
        else:
            averaged = self.store.parameters if self.recompute else self.store.names
            self.store.move_towards_live(averaged, share)
        self.count += 1
        self.stale = True

    def settings(self) -> dict[str, Any]:
        return {"start": self.start} | super().settings()

    def reset(self) -> None:
        super().reset()
        self.steps = 0
        self.stale = False
        self._start_watch = StartWatch(self.start)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the module for the length of a `with` block."""
        self._require_average()
        was_applied = self.store.applied
        try:
            self._apply()
            yield
        finally:
            if not was_applied:
                self.store.restore()

    def _require_average(self) -> None:
        if self._module is None or self.count == 0:
            raise RuntimeError(f"{self.label} has averaged nothing yet.")
        if self.serves and not self.is_fitting and not self._is_untouched(self._module):
            raise RuntimeError(f"The module's weights were replaced, and with them {self.label}.")
        if self._waiting_state:
            self.serves = "raw" in self._waiting_state
            self._make_store(self._module)
            if self.serves:
                self.store.apply()

    def _apply(self) -> None:
        self.catch_up()
        if self.stale and self.recompute:
            self.store.start(self.store.buffers)
        self.store.apply()
        if self.stale:
            self.refitter.refit()
            self.store.keep_live_buffers()
            self.stale = False

    def _make_ready(self, trainer: Trainer) -> None:
        """Fit the buffers to the average, and leave the module as it is."""
        if self.serves:
            self._apply()
            self.store.restore()
        else:
            with raw_weights(trainer), self.applied():
                pass

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._start_watch.require_possible(trainer, self.label)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        if self is averagers(trainer)[-1]:
            covered = {other: other.store.covered for other in averagers(trainer)}
            servers = choose_servers(trainer, covered)
            for other in covered:
                other.serves = other in servers

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self.refitter.check(self.label)
        if self.count == 0 and (doubt := self._start_watch.doubt(trainer)):
            self._warn(trainer, doubt)

    def _warn(self, trainer: Trainer, problem: str) -> None:
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            rank_zero_warn(f"{self.label} {problem}")

    def _has_started(self, trainer: Trainer, epochs: float) -> bool:
        return bool(self.count or self.steps) or self._start_watch.is_past(trainer, epochs)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if self.stepped and self._has_started(trainer, epochs_done(trainer, batch_idx + 1)):
            self.on_step(trainer, batch_idx)
            self.steps += 1

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.stage is Stage.TRAINING and self.serves and self.count:
            self._apply()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.stage is Stage.TRAINING:
            self.store.restore()
            if not trainer.sanity_checking:
                self._start_watch.observe(trainer, self.label)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        if not trainer.enable_validation:
            self._start_watch.observe(trainer, self.label)
        if not self.has_stepped and self.count == 0:
            self._warn(
                trainer,
                "has seen no optimizer step in a whole epoch. Return the optimizer from "
                "configure_optimizers, or keep it as an attribute of the module.",
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.count == 0 and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            rank_zero_warn(
                f"The run ended before {self.label} began. The weights are the raw ones."
            )
        if self.serves and self.count:
            self._apply()
        elif self.count and self.stale:
            self._make_ready(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A resumed run with nothing left to do never reaches on_train_end.
        if self.serves and self.count:
            self._apply()
        super().on_fit_end(trainer, pl_module)

    @property
    def served_label(self) -> str | None:
        """The label, while checkpoints hold this average in place of the raw weights."""
        return self.label if self.has_store and self.serves and self.count else None

    def edit_checkpoint(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Put a served average into `state_dict`. In a run's last one, refit any average."""
        if not (self.has_store and self.count):
            return
        self.catch_up()
        has_states = "callbacks" in checkpoint
        is_last = self.stage is Stage.TRAINING and is_ending(trainer)
        if self.stale and (self.serves or (has_states and is_last)):
            self._make_ready(trainer)
            if has_states:
                checkpoint["callbacks"][self.state_key] = self.state_dict()
        if self.serves:
            self.store.substitute(checkpoint["state_dict"])

    def current_state(self) -> dict[str, Any]:
        state = super().current_state() | self._start_watch.state()
        state |= {"steps": self.steps, "stale": self.stale}
        if self.count:
            store = self.store
            state["average"] = store.gathered({name: store.average(name) for name in store.names})
            if self.serves:
                state["raw"] = store.gathered({name: store.raw(name) for name in store.names})
        return state

    def take_over(self, state: dict[str, Any]) -> None:
        self.steps = state.get("steps", 0)
        self.stale = state["stale"]
        self._start_watch.restore(state)
        if self.count:
            self.store.load(state["average"], state.get("raw", {}))
