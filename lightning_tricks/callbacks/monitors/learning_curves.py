"""Learning curves as a figure."""

import time
from collections import defaultdict
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks.base import Stateful
from lightning_tricks.reporting import publish_figure
from lightning_tricks.reporting.plots import Curve, plot_curves

REDRAW_SECONDS = 60


class LearningCurves(Stateful):
    """Draw every metric logged as `train/<name>` or `val/<name>` against the epoch.

    The figure, `learning_curves`, is redrawn about once a minute and at the end.
    """

    def __init__(self) -> None:
        self.history: dict[str, dict[int, float]] = {}
        self._drawn_at = time.monotonic()

    def _record(self, trainer: Trainer, prefix: str, epochs: int) -> None:
        for name, value in trainer.callback_metrics.items():
            if name.startswith(prefix):
                self.history.setdefault(name, {})[epochs] = float(value)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._record(trainer, "val/", trainer.current_epoch + 1)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._record(trainer, "train/", trainer.current_epoch + 1)
        if time.monotonic() - self._drawn_at > REDRAW_SECONDS:
            self._draw(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw(trainer)

    def _draw(self, trainer: Trainer) -> None:
        panels: dict[str, dict[str, Curve]] = defaultdict(dict)
        for name, values in sorted(self.history.items()):
            split, metric = name.split("/", 1)
            panels[metric][split] = list(values), list(values.values())
        if panels and trainer.is_global_zero:
            publish_figure(trainer, "learning_curves", plot_curves(panels, "epoch"))
        self._drawn_at = time.monotonic()

    def saved_state(self) -> dict[str, Any]:
        return {"history": self.history}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.history = state["history"]
