"""Raw and averaged validation scores from one run."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_tricks.callbacks.averaging.extra_validation import (
    ExtraValidation,
    Score,
    log_arguments,
    logged_name,
)
from lightning_tricks.callbacks.averaging.serving import averagers, raw_weights
from lightning_tricks.callbacks.base import Callback
from lightning_tricks.callbacks.replay import needs_one_iterator

RAW = "raw"


class SideBySide(Callback):
    """At each validation of a fit, also log `<metric>/raw` and `<metric>/<label>` of each average.

    The scores come from the module's own validation hooks. The plain `<metric>` stays that of
    the weights that serve, and training goes as it would without this callback. Until an average
    has begun, its scores are the raw ones, so that they can be monitored from the first epoch.
    Each average that has begun costs one more pass over the validation data.
    """

    def __init__(self) -> None:
        self._extra: dict[str, tuple[Tensor, Score]] = {}
        self._echo: _Echo | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not averagers(trainer):
            rank_zero_warn("SideBySide has no average to compare. Add EMA, SWA or SWAG.")
        elif not trainer.enable_validation:
            rank_zero_warn("SideBySide logs nothing, since this run does not validate.")
        elif needs_one_iterator(pl_module.validation_step, trainer.val_dataloaders):
            raise ValueError(
                "SideBySide passes over the validation data several times, which a generator or "
                "a step that takes dataloader_iter does not allow. Use a DataLoader."
            )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        for averager in averagers(trainer):
            # It may be listed later. A second call changes nothing.
            averager.on_validation_start(trainer, pl_module)
        begun = [averager for averager in averagers(trainer) if averager.count]
        waiting = [averager.label for averager in averagers(trainer) if not averager.count]
        rows = {None: [RAW, *waiting]} | {averager: [averager.label] for averager in begun}
        serving = [averager for averager in begun if averager.serves] or [None]
        # Lightning's own pass gives one row, unless it mixes averages of different parts.
        echoed = rows.pop(serving[0]) if len(serving) == 1 else []
        with raw_weights(trainer):
            for averager, labels in rows.items():
                validation = ExtraValidation(trainer, pl_module)
                with averager.applied() if averager else nullcontext():
                    results = validation.run()
                for name, result in results.items():
                    for label in labels:
                        self._extra[f"{name}/{label}"] = result, validation.scores[name]
        self._echo = _Echo(pl_module, echoed)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        if self._echo:
            self._echo.loader = dataloader_idx

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_extra(from_epoch_end=True)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._echo:
            self._echo.loader = None
        self._log_extra(from_epoch_end=False)

    def _log_extra(self, from_epoch_end: bool) -> None:
        """Log scores in another hook than the module did.

        A row that was echoed becomes an extra one when an average begins, and Lightning refuses a
        name that one hook logs in two ways.
        """
        for name, (result, score) in self._extra.items():
            if self._echo and score.is_from_epoch_end == from_epoch_end:
                self._echo.log(
                    name,
                    result,
                    logger=score.arguments["logger"],
                    add_dataloader_idx=False,
                    batch_size=1,
                    sync_dist=score.is_synchronised,
                    rank_zero_only=score.arguments["rank_zero_only"],
                )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._echo:
            self._echo.remove()
            self._echo = None
        self._extra = {}

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.on_validation_end(trainer, pl_module)


class _Echo:
    """Stands in for a module's `log`, and logs each score again under some labels."""

    def __init__(self, pl_module: LightningModule, labels: list[str]) -> None:
        self.pl_module = pl_module
        self.labels = labels
        self.loader: int | None = None
        self.log: Callable[..., None] = pl_module.log
        self._shadowed = vars(pl_module).get("log")
        vars(pl_module)["log"] = self

    def remove(self) -> None:
        del vars(self.pl_module)["log"]
        if self._shadowed:
            vars(self.pl_module)["log"] = self._shadowed

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.log(*args, **kwargs)
        if arguments := log_arguments(*args, **kwargs):
            name = logged_name(arguments, self.loader)
            quietly = {"on_step": False, "prog_bar": False, "add_dataloader_idx": False}
            for label in self.labels:
                self.log(**arguments | quietly | {"name": f"{name}/{label}"})
