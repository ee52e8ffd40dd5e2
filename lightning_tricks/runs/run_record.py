"""The callback that keeps a run folder's config and summary."""

import time
from typing import Any

import yaml
from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks.base import Stateful
from lightning_tricks.callbacks.checkpoint_editing import CheckpointEditor
from lightning_tricks.reporting.panels import wandb_loggers
from lightning_tricks.runs.run_logger import RunLogger
from lightning_tricks.storage.checkpoints import Config
from lightning_tricks.storage.files import write_json, write_text
from lightning_tricks.storage.formats import CONFIG_KEY, FORMAT_KEY, FORMAT_VERSION
from lightning_tricks.storage.run_folder import RunFolder


class RunRecord(CheckpointEditor, Stateful):
    """Write `config.yaml` and `summary.json`, and put the config into every checkpoint.

    It also makes sure that the last step is validated, so that the summary is of the final weights.
    The summary is written last, so a folder that has one holds a finished run.

    Args:
        folder: Where to write.
        config: The run's whole config as plain data.
        started: The `time.time()` at which the command began.
    """

    def __init__(self, folder: RunFolder, config: Config, started: float) -> None:
        self.folder = folder
        self.config = config
        self.started = started
        self.earlier_seconds = 0.0
        self.metrics: dict[str, float] = {}
        self._fitting = False
        self._trained = False

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.time() - self.started

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._fitting |= stage == "fit"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trained = True
        self._write_config(trainer)
        if isinstance(trainer.logger, RunLogger):
            trainer.logger.forget_from(trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if 0 < trainer.max_steps <= trainer.global_step:
            # Lightning validates when it is asked to stop, but not when it reaches max_steps.
            trainer.should_stop = True
        last_batch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        may_stop = trainer.current_epoch >= (trainer.min_epochs or 0)
        if last_batch or (trainer.should_stop and may_stop):
            trainer.should_stop = True
            trainer.check_val_every_n_epoch = 1

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._keep_metrics(trainer)
        if not self._fitting:
            self.finish(trainer)

    on_test_end = on_validation_end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep_metrics(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_end(trainer, pl_module)
        if self._trained:
            self.finish(trainer)

    def finish(self, trainer: Trainer) -> None:
        if not self._trained:
            self._write_config(trainer)
        if trainer.is_global_zero:
            write_json(self.folder.summary, self.metrics | {"seconds": self.seconds})

    def _keep_metrics(self, trainer: Trainer) -> None:
        self.metrics |= {name: float(value) for name, value in trainer.callback_metrics.items()}

    def _write_config(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            text = yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True)
            write_text(self.folder.config, text)
        for logger in wandb_loggers(trainer):
            logger.log_hyperparams(self.config)
            # Within a sweep, W&B gives the run another id than the one that it was asked for.
            write_text(self.folder.wandb_id, logger.experiment.id)

    def edit_checkpoint(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {CONFIG_KEY: self.config, FORMAT_KEY: FORMAT_VERSION}
        if isinstance(trainer.logger, RunLogger):
            trainer.logger.flush()
        if trainer.is_global_zero:
            # It is of weights that this checkpoint replaces.
            self.folder.summary.unlink(missing_ok=True)

    def saved_state(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "metrics": self.metrics}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep_metrics(trainer)

    def restore_state(self, state: dict[str, Any]) -> None:
        if self._fitting:
            self.earlier_seconds = float(state["seconds"])
            self.metrics = {str(name): float(value) for name, value in state["metrics"].items()}
