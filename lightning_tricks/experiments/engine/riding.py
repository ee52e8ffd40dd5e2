"""Scoring, within the base's run, the variants that would not change its training."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks import EMA, SWA, SWAG
from lightning_tricks.callbacks.averaging.extra_validation import ExtraValidation
from lightning_tricks.callbacks.averaging.serving import averagers
from lightning_tricks.callbacks.replay import needs_one_iterator
from lightning_tricks.core.metrics import words
from lightning_tricks.core.namespaces import has_class
from lightning_tricks.core.preserve import preserved_buffers_and_modes
from lightning_tricks.experiments.engine.record import Metrics

#: The words of a metric that sums up earlier validations too, which were the base's.
CUMULATIVE = {"best", "max", "min"}


@dataclass
class Rider:
    """An average, attributes that the module reads only when it evaluates, or both."""

    averager: Any = None
    switches: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, callbacks: Sequence[Any], switches: dict[str, Any]) -> "Rider | None":
        """Return the rider that does what these would, if there is one."""
        if not callbacks:
            return cls(None, switches) if switches else None
        # A subclass may do anything.
        averager = callbacks[0]
        if len(callbacks) > 1 or type(averager) not in (EMA, SWA, SWAG):
            return None
        if averager.serve is False or getattr(averager, "sets_rate", False):
            return None
        recording = copy.deepcopy(averager)
        recording.serve = False
        return cls(recording, switches)

    @contextmanager
    def applied(self, pl_module: LightningModule) -> Iterator[None]:
        with ExitStack() as undo:
            for name, value in self.switches.items():
                undo.callback(setattr, pl_module, name, getattr(pl_module, name))
                setattr(pl_module, name, value)
            if self.averager and self.averager.count:
                undo.enter_context(self.averager.applied())
            yield


def obstacle_to_riding(trainer: Trainer, riders: Sequence[Rider]) -> str | None:
    """Say why a run of its own might go otherwise than the base's."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    riding = [rider.averager for rider in riders if rider.averager]
    if not trainer.enable_validation:
        return "the run does not validate"
    if any(has_class(callback, "EarlyStopping") for callback in callbacks):
        return "EarlyStopping follows the validation score"
    if any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
        return "ReduceLROnPlateau follows the validation score"
    if any(has_class(c, "Timer") and c.time_remaining() is not None for c in callbacks):
        return "the run is limited by time"
    builtins = "StochasticWeightAveraging", "WeightAveraging"
    has_builtin = any(has_class(callback, *builtins) for callback in callbacks)
    if has_builtin or set(averagers(trainer)) != set(riding):
        return "the base averages its weights itself"
    if needs_one_iterator(trainer.lightning_module.validation_step, trainer.val_dataloaders or []):
        return "the validation data can be read only once"
    return None


def validate(trainer: Trainer, pl_module: LightningModule) -> Metrics:
    """Score what the module holds by its own validation hooks, at any moment of a fit."""
    with ExitStack() as undo:
        undo.enter_context(preserved_buffers_and_modes(pl_module))
        undo.enter_context(torch.no_grad())
        undo.callback(setattr, trainer.state, "stage", trainer.state.stage)
        trainer.validating = True
        pl_module.on_validation_model_eval()
        results = ExtraValidation(trainer, pl_module).run()
    return {name: float(value) for name, value in results.items()}


def without_cumulative(metrics: Metrics) -> Metrics:
    return {name: value for name, value in metrics.items() if not words(name) & CUMULATIVE}
