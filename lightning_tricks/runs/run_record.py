"""The callback that keeps a run folder's config and summary."""

import time
from typing import Any

import yaml
from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks.base import Stateful
from lightning_tricks.reporting import run_folder
from lightning_tricks.reporting.panels import wandb_loggers
from lightning_tricks.runs.checkpoints import CONFIG_KEY
from lightning_tricks.runs.run_logger import RunLogger
from lightning_tricks.storage.files import write_json, write_text
from lightning_tricks.tasks.task import FORMAT_KEY, FORMAT_VERSION


class RunRecord(Stateful):
    """Write `config.yaml` and `summary.json`, and put the config into every checkpoint.

    It also makes sure that the last step is validated, so that the summary is of the final weights.

    Args:
        config: The run's whole config as plain data.
        started: The `time.time()` at which the command began.
    """

    def __init__(self, config: dict[str, Any], started: float) -> None:
        self.config, self.started = config, started
        self.earlier_seconds = 0.0
        self.metrics: dict[str, float] = {}

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.time() - self.started

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.resuming = stage == "fit"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write_config(trainer)
        if isinstance(trainer.logger, RunLogger):
            trainer.logger.forget_from(trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if 0 < trainer.max_steps <= trainer.global_step:
            # Lightning validates when it is asked to stop, but not when it reaches max_steps.
            trainer.should_stop = True
        last_batch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if last_batch or (
            trainer.should_stop and trainer.current_epoch >= (trainer.min_epochs or 0)
        ):
            trainer.should_stop = True
            trainer.check_val_every_n_epoch = 1

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._keep_metrics(trainer)
        if trainer.state.fn != "fit":
            self._write_config(trainer)
            self._write_summary(trainer)

    on_test_end = on_validation_end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep_metrics(trainer)
        self._write_summary(trainer)

    def _keep_metrics(self, trainer: Trainer) -> None:
        self.metrics |= {name: float(value) for name, value in trainer.callback_metrics.items()}

    def _write_config(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            text = yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True)
            write_text(run_folder(trainer) / "config.yaml", text)
        for logger in wandb_loggers(trainer):
            logger.log_hyperparams(self.config)

    def _write_summary(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            write_json(
                run_folder(trainer) / "summary.json", self.metrics | {"seconds": self.seconds}
            )

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint |= {CONFIG_KEY: self.config, FORMAT_KEY: FORMAT_VERSION}

    def saved_state(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "metrics": self.metrics}

    def restore_state(self, state: dict[str, Any]) -> None:
        if self.resuming:
            self.earlier_seconds, self.metrics = state["seconds"], state["metrics"]
