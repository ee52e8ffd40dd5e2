"""The callback that scores a run of a study by the weights that its user would ship."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer

from lightning_tricks.callbacks.averaging.serving import averagers
from lightning_tricks.callbacks.base import Stateful, pending_scaler
from lightning_tricks.callbacks.progress import is_ending
from lightning_tricks.core import shards
from lightning_tricks.core.finite import first_non_finite
from lightning_tricks.core.metrics import direction, monitored
from lightning_tricks.core.namespaces import has_class
from lightning_tricks.experiments.engine.ensembles import gathers_ensemble, score_ensemble
from lightning_tricks.experiments.engine.jumping import OffTrackError
from lightning_tricks.experiments.engine.record import Metrics, Record, Scores, Weights
from lightning_tricks.experiments.engine.riding import (
    Rider,
    obstacle_to_riding,
    validate,
    without_cumulative,
)
from lightning_tricks.experiments.engine.samples import SampleWatch, named_samples
from lightning_tricks.optim.weight_store import checksum

#: The key of the run's own scores, beside those of its riders.
OWN = ""


def _logged(trainer: Trainer) -> Metrics:
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


def _rates(trainer: Trainer) -> list[float]:
    return [float(group["lr"]) for each in trainer.optimizers for group in each.param_groups]


class Referee(Stateful):
    """Fills a `Record`. It follows the user's `ModelCheckpoint` for each rider as well.

    Args:
        record: What to fill.
        riders: The variants to score on the way, by their keys.
        weights: Which to judge; by default the best checkpoint's, if the run keeps one.
    """

    def __init__(self, record: Record, riders: dict[str, Rider], weights: Weights | None) -> None:
        self.record = record
        self.riders = riders
        self.weights = weights
        self._saver: Any = None
        self._watch: SampleWatch | None = None
        self._reset()

    def _reset(self) -> None:
        self._best: dict[str, Metrics] = {}
        #: The scores of the latest validation, until the epoch's own metrics have joined them.
        self._pending: dict[str, Metrics] = {}
        self._validated_step = -1
        self._pending_epoch = 0
        self._seconds = 0.0
        self._since = time.perf_counter()
        self._rates_at_validation: list[float] | None = None
        self._was_ending = True
        self._gradient_norms: list[Any] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.record.is_open = True
        if stage != "fit":
            return
        self._reset()
        savers = [
            saver
            for saver in trainer.checkpoint_callbacks
            if getattr(saver, "monitor", None) not in (None, "step", "epoch")
            if getattr(saver, "save_top_k", 0)
        ]
        if self.weights == "best" and not savers:
            raise ValueError("There is no best checkpoint. Add a ModelCheckpoint with a monitor.")
        self._saver = savers[0] if savers and self.weights != "last" else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        record = self.record
        record.fits += 1
        record.tested = {}
        record.trained_unseen = False
        record.samples = {}
        monitor = monitored(pl_module, trainer.callbacks)  # type: ignore[attr-defined]
        record.monitor = list(monitor) if monitor else None
        record.obstacle = obstacle_to_riding(trainer, list(self.riders.values()))
        if record.fits > 1:
            record.obstacle = "there are several fits"
        self._since = time.perf_counter()

    @property
    def _riding(self) -> dict[str, Rider]:
        return {} if self.record.obstacle else self.riders

    def _tick(self) -> None:
        now = time.perf_counter()
        self._seconds += now - self._since
        self._since = now

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        self._tick()
        yield
        self._since = time.perf_counter()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_epoch(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._settle()
        if self._rates_at_validation and self._rates_at_validation != _rates(trainer):
            self.record.obstacle = self.record.obstacle or "the rate follows the validation"
        self._rates_at_validation = None

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        # A few steps, spread over a run of any length.
        step = trainer.global_step
        if math.isqrt(step) ** 2 == step and not pending_scaler(trainer, optimizer):
            gradients = [shards.local(p.grad) for p in pl_module.parameters() if p.grad is not None]
            dense = [gradient for gradient in gradients if not gradient.is_sparse]
            self._gradient_norms.append(get_total_norm(dense))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        if trainer.state.fn != "fit":
            self._watch_samples(trainer, "tested")
            return
        self._settle()
        if "validated" not in self.record.samples:
            self._watch_samples(trainer, "validated")
        if self._saver:
            with self._off_the_clock():
                self._pending = self._score_riders(trainer, pl_module)
        self._rates_at_validation = _rates(trainer)
        self._was_ending = is_ending(trainer)

    def _score_riders(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Metrics]:
        scores = {}
        for key, rider in self._riding.items():
            with rider.applied(pl_module):
                scores[key] = without_cumulative(validate(trainer, pl_module))
        return scores

    def _watch_samples(self, trainer: Trainer, source: str) -> None:
        split = "test" if trainer.testing else "val"
        limit = getattr(trainer, f"limit_{split}_batches")
        named = named_samples(getattr(trainer, "datamodule", None), split, limit)
        self.record.samples[source] = named
        self._watch = None if named else SampleWatch()

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._watch:
            self._watch.add(batch, dataloader_idx)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        is_fitting = trainer.state.fn == "fit"
        if self._watch:
            self.record.samples["validated" if is_fitting else "tested"] = self._watch.summary()
            self._watch = None
        if is_fitting:
            self._pending[OWN] = _logged(trainer)
            self._pending_epoch = trainer.current_epoch
            self._validated_step = trainer.global_step
        else:
            self.record.tested |= _logged(trainer)

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_end = on_validation_end

    def _close_epoch(self, trainer: Trainer) -> None:
        """Take in what was logged at the epoch's end, and let the checkpoint choose."""
        if OWN in self._pending or (not trainer.enable_validation and trainer.callback_metrics):
            self._pending[OWN] = self._pending.get(OWN, {}) | _logged(trainer)
            self._pending_epoch = trainer.current_epoch - 1
        self._settle()

    def _settle(self) -> None:
        pending = self._pending
        self._pending = {}
        saver = self._saver
        if not saver or (self._pending_epoch + 1) % (saver.every_n_epochs or 1):
            return
        sign = 1 if saver.mode == "max" else -1
        for key, metrics in pending.items():
            value = sign * metrics.get(saver.monitor, math.nan)
            best = sign * self._best[key][saver.monitor] if key in self._best else -math.inf
            if value > best:
                self._best[key] = metrics

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        record = self.record
        self._close_epoch(trainer)
        self._tick()
        record.seconds = self._seconds
        record.ending = checksum(pl_module)
        record.diverged = first_non_finite(pl_module) is not None
        if record.diverged:
            return
        if trainer.should_stop and not self._was_ending:
            record.obstacle = record.obstacle or "a validation ended the run"
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        riding = [rider.averager for rider in self.riders.values()]
        own = [callback for callback in callbacks if callback not in riding]
        record.validated = self._shipped(trainer, pl_module, OWN, own)
        record.riders = {}
        for key, rider in self._riding.items():
            with rider.applied(pl_module):
                scores = self._shipped(trainer, pl_module, key, [rider.averager])
            record.riders[key] = Scores(without_cumulative(scores.metrics), scores.weights)
        norms = [float(norm) for norm in self._gradient_norms]
        record.facts = {
            "steps": trainer.global_step,
            "gradient_norm": median(norms) if norms else None,
            "has_schedule": bool(trainer.lr_scheduler_configs),
            "has_average": any(averager not in riding for averager in averagers(trainer)),
            "has_clipping": bool(trainer.gradient_clip_val)
            or any(has_class(callback, "GradientClipping") for callback in own),
            "stops_early": any(has_class(callback, "EarlyStopping") for callback in own),
            "has_matrices": any(p.ndim > 1 and p.requires_grad for p in pl_module.parameters()),
            "has_length": (trainer.max_epochs or 0) > 0 or trainer.max_steps > 0,
        }

    def _shipped(
        self, trainer: Trainer, pl_module: LightningModule, key: str, callbacks: list[Any]
    ) -> Scores:
        can_validate = trainer.enable_validation and trainer.val_dataloaders is not None
        gatherer = next(filter(gathers_ensemble, callbacks), None)
        is_ensemble = gatherer and can_validate and self.weights is None
        if is_ensemble and (scores := score_ensemble(trainer, pl_module, gatherer)):
            return scores
        if self._saver:
            return Scores(self._best.get(key, {}), f"the best checkpoint by {self._saver.monitor}")
        if key != OWN:
            return Scores(validate(trainer, pl_module) if can_validate else {})
        # Lightning does not validate the last weights of a run that ends between two validations.
        is_stale = can_validate and self._validated_step != trainer.global_step
        return Scores(_logged(trainer) | (validate(trainer, pl_module) if is_stale else {}))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        record = self.record
        record.is_open = trainer.received_sigterm
        modes = {name: direction(name, pl_module) for name in record.names}
        record.directions |= {name: mode for name, mode in modes.items() if mode}

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, error: BaseException
    ) -> None:
        self.record.is_off_track = isinstance(error, OffTrackError)
        # Weights that are not finite break metrics and plots in many ways.
        if isinstance(error, ArithmeticError | RuntimeError | ValueError):
            is_spoilt = isinstance(error, FloatingPointError) or first_non_finite(pl_module)
            self.record.diverged = bool(is_spoilt)
            self.record.is_open = not is_spoilt

    def saved_state(self) -> dict[str, Any]:
        self._tick()
        return {
            "seconds": self._seconds,
            "best": self._best,
            "pending": self._pending,
            "pending_epoch": self._pending_epoch,
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self._seconds = state["seconds"]
        self._best = state.get("best", {})
        self._pending = state.get("pending", {})
        self._pending_epoch = state.get("pending_epoch", 0)
