"""Learning curves as a figure."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from matplotlib.figure import Figure
from torch import Tensor

from lightning_tricks.callbacks.base import Stateful
from lightning_tricks.callbacks.steps import StepWatcher
from lightning_tricks.core.ranks import from_all_ranks
from lightning_tricks.reporting import publish_figure
from lightning_tricks.reporting.metric_history import MetricHistory
from lightning_tricks.reporting.metric_names import panel_and_curve
from lightning_tricks.reporting.plots import Curve, plot_curves

REDRAW_SECONDS = 60
MAX_PANELS = 24
#: Batches whose values may wait on the device, to be fetched together.
MAX_WAITING = 500


class LearningCurves(StepWatcher, Stateful):
    """Draw whatever the module logs, with a metric's training and validation curves in one panel.

    `train_loss`, `train/loss`, `loss/train` and a plain `loss` all pair with `val_loss`, and
    `val_loss/raw` and `val_loss/EMA(...)` join them. A value of each step is averaged over its
    epoch. A run of one or two epochs is drawn by step. No step waits for the device.

    The figure, `learning_curves`, is redrawn about once a minute and at the end.
    """

    def __init__(self) -> None:
        self._record = MetricHistory()
        self._drawn_at = time.monotonic()
        self._detach()

    def _detach(self) -> None:
        # Lightning updates this dict in place. Asking for it again would fetch the progress
        # bar's values from the device.
        self._logged: Mapping[str, Tensor] = {}
        self._seen: dict[str, Tensor] = {}
        # Lightning enters values only after a callback's hook, so they are read in the next one.
        self._read_late: Callable[[], None] | None = None
        self._waiting: dict[str, list[tuple[int, int, Tensor]]] = defaultdict(list)

    @property
    def history(self) -> dict[str, dict[int, float]]:
        """Each metric's values, by the number of epochs trained."""
        return self._record.by_epoch

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and trainer.global_step == 0:
            self._record = MetricHistory()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._detach()
        self._logged = trainer.callback_metrics
        self._is_first_batch = True

    def _fresh(self) -> dict[str, Tensor]:
        """Return what was logged since the last call. Lightning's dict also keeps older values."""
        fresh = {name: x for name, x in self._logged.items() if x is not self._seen.get(name)}
        self._seen = dict(self._logged)
        return {name: x for name, x in fresh.items() if isinstance(x, Tensor) and x.numel() == 1}

    def _catch_up(self) -> None:
        if self._read_late:
            self._read_late()
        self._read_late = None
        self._seen = dict(self._logged)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._catch_up()
        if any(len(values) >= MAX_WAITING for values in self._waiting.values()):
            self._fetch()
            self._redraw_if_due(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        super().on_train_batch_end(trainer, pl_module, *args)
        self._record.step += self.stepped
        self._read_late = partial(self._read_batch, trainer.current_epoch + 1)
        if self._is_first_batch:
            # The end of the epoch must know which names are logged by step.
            self._is_first_batch = False
            self._logged = trainer.callback_metrics
            self._catch_up()

    def _read_batch(self, epoch: int) -> None:
        fresh = self._fresh()
        for name, value in fresh.items():
            # What is logged by step and by epoch appears with and without a suffix.
            if not (name.endswith("_step") and name.removesuffix("_step") in fresh):
                self._waiting[name].append((epoch, self._record.step, value.detach()))
        if fresh:
            self._read_late = None

    def _fetch(self) -> None:
        for name, entries in self._waiting.items():
            values = torch.stack([value.reshape(()) for *_, value in entries]).tolist()
            for (epoch, step, _), value in zip(entries, values, strict=True):
                self._record.add_batch(name, epoch, step, value)
        self._waiting.clear()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._catch_up()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        self._logged = trainer.callback_metrics
        scores = self._fresh()
        epoch = trainer.current_epoch + 1
        self._add_validation(epoch, scores)
        self._read_late = partial(self._read_variants, epoch, tuple(f"{name}/" for name in scores))
        self._redraw_if_due(trainer)

    def _read_variants(self, epoch: int, prefixes: tuple[str, ...]) -> None:
        """Read the `<metric>/<label>` that a later callback has added."""
        variants = {name: x for name, x in self._fresh().items() if name.startswith(prefixes)}
        self._add_validation(epoch, variants)

    def _add_validation(self, epoch: int, scores: Mapping[str, Tensor]) -> None:
        for name, value in scores.items():
            if "_epoch" in name and name.replace("_epoch", "") in scores:
                continue
            has_split = panel_and_curve(name)[1].startswith(("val", "test"))
            self._record.add_summary(name if has_split else f"val/{name}", epoch, float(value))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fetch()
        if getattr(self._read_late, "func", None) == self._read_batch:
            # An earlier callback may have had the epoch's values entered beside the last batch's.
            others = self._logged.keys() - self._record.batch_counts.keys()
            self._seen |= {name: self._logged[name] for name in others}
        self._catch_up()
        self._fetch()
        self._average_over_ranks(trainer)
        self._logged = trainer.callback_metrics
        # Once more afterwards, for what the module logs in its own hook.
        self._read_late = partial(self._read_epoch, trainer.current_epoch + 1)
        self._read_late()
        self._redraw_if_due(trainer)

    def _average_over_ranks(self, trainer: Trainer) -> None:
        """Join the epoch's means of values by step, which are seldom logged with `sync_dist`."""
        epoch = trainer.current_epoch + 1
        names = [name for name in self._record.batch_counts if epoch in self.history[name]]
        own = {name: self.history[name][epoch] for name in names}
        ranks = from_all_ranks(own, trainer.world_size)
        for name in names:
            values = [means[name] for means in ranks if name in means]
            self.history[name][epoch] = sum(values) / len(values)

    def _read_epoch(self, epoch: int) -> None:
        fresh = self._fresh()
        for name, value in fresh.items():
            if not (name.endswith("_epoch") and name.removesuffix("_epoch") in fresh):
                self._record.add_summary(name.removesuffix("_epoch"), epoch, float(value))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._catch_up()
        self._draw(trainer)
        self._detach()

    def _redraw_if_due(self, trainer: Trainer) -> None:
        if time.monotonic() - self._drawn_at > REDRAW_SECONDS:
            self._draw(trainer)

    def _draw(self, trainer: Trainer) -> None:
        self._fetch()
        if self.history and trainer.is_global_zero:
            publish_figure(trainer, "learning_curves", self.figure())
        self._drawn_at = time.monotonic()

    def figure(self) -> Figure:
        """Draw what has been recorded. Metrics with a validation curve come first."""
        unit, curves = self._record.curves()
        panels: dict[str, dict[str, Curve]] = defaultdict(dict)
        for name in sorted(curves):
            metric, label = panel_and_curve(name, curves)
            # `loss` and `train_loss` may both be logged.
            panels[metric][name if label in panels[metric] else label] = curves[name]
        titles = sorted(panels, key=lambda title: ("val" not in panels[title], title))
        figure = plot_curves({title: panels[title] for title in titles[:MAX_PANELS]}, unit)
        if len(titles) > MAX_PANELS:
            figure.suptitle(f"{MAX_PANELS} of {len(titles)} metrics")
        return figure

    def saved_state(self) -> dict[str, Any]:
        if self._read_late:
            self._read_late()
        self._fetch()
        return self._record.state()

    def restore_state(self, state: dict[str, Any]) -> None:
        self._record = MetricHistory.from_state(state)
