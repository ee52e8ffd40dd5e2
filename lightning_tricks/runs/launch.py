"""A built config on its way through a Trainer, in its run folder."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_tricks.callbacks import ExactResume, base
from lightning_tricks.callbacks.finite_weights import FiniteWeights
from lightning_tricks.core.hardware import preferred_precision
from lightning_tricks.core.metrics import is_validated
from lightning_tricks.core.namespaces import has_class
from lightning_tricks.runs.building import Builder
from lightning_tricks.runs.checkpoint_io import RunCheckpointIO
from lightning_tricks.runs.checkpointing import checkpoint_callbacks
from lightning_tricks.runs.folders import occupied
from lightning_tricks.runs.outward import parted
from lightning_tricks.runs.ownership import remember_choices, were_chosen
from lightning_tricks.runs.resuming import Resumption
from lightning_tricks.runs.run_bar import RunBar
from lightning_tricks.runs.run_logger import RunLogger
from lightning_tricks.runs.run_record import RunRecord
from lightning_tricks.runs.tracking import as_list, finish_wandb, tied_to_folder
from lightning_tricks.storage.checkpoints import Checkpoint, Config
from lightning_tricks.storage.run_folder import RunFolder
from lightning_tricks.storage.trust import Trust, names_in
from lightning_tricks.storage.weight_files import require_fit


@dataclass
class Launch:
    """A config with its model and data built.

    Attributes:
        command: The Trainer's method that is to run.
        config: The whole config, which ends up in `config.yaml` and the checkpoints.
        builder: Builds the Trainer's parts.
        model: The model, without the checkpoint's weights as yet.
        data: Its DataModule, unless it has loaders of its own.
        checkpoint: Where the Trainer takes weights and state from.
        changed: The flags that differ from the checkpoint's config.
        started: The `time.time()` at which the command began.
    """

    command: str
    config: Config
    builder: Builder
    model: LightningModule
    data: LightningDataModule | None
    checkpoint: Checkpoint | None = None
    changed: tuple[str, ...] = ()
    started: float = field(default_factory=time.time)

    def __post_init__(self) -> None:
        settings = self.config["trainer"]
        if settings["precision"] is None and not settings["plugins"]:
            recorded = self.checkpoint.precision if self.checkpoint else None
            settings["precision"] = recorded or preferred_precision(
                self.model, settings["accelerator"]
            )

    @property
    def ckpt_path(self) -> str | None:
        return str(self.checkpoint.path) if self.checkpoint else None

    def trainer_options(self, folder: RunFolder | None = None) -> dict[str, Any]:
        """Build the config's arguments of the Trainer, with lists of callbacks and loggers."""
        settings = dict(self.config["trainer"])
        if folder:
            settings["logger"] = tied_to_folder(settings["logger"], folder)
            # Lightning puts a pre-empted job's checkpoint there, and any later job would resume it.
            settings["default_root_dir"] = str(folder.path)
        options = self.builder.trainer_options(settings)
        options["logger"] = as_list(options["logger"])
        options["callbacks"] = as_list(options["callbacks"])
        if self.checkpoint:
            self._drop_repeats(options)
        return options

    def _drop_repeats(self, options: dict[str, Any]) -> None:
        """Let a callback or logger that is given again take the place of the stored one.

        Repeating the first command with --ckpt_path appends all of them once more.
        """
        for key in "callbacks", "logger":
            kept = {}
            for description, built in zip(
                as_list(self.config["trainer"][key]), options[key], strict=True
            ):
                # Lightning takes only one callback with a state under each key.
                has_state = key == "callbacks" and type(built).state_dict is not Callback.state_dict
                kept[built.state_key if has_state else repr(description)] = description, built
            if kept:
                self.config["trainer"][key] = [description for description, _ in kept.values()]
                options[key] = [built for _, built in kept.values()]

    @contextmanager
    def trainer(
        self, folder: RunFolder | None, callbacks: Sequence[Callback] = (), mark: str | None = None
    ) -> Iterator[Trainer]:
        """Yield the Trainer, which has the folder to itself. Without one, nothing is recorded."""
        with ExitStack() as held:
            if folder:
                held.enter_context(occupied(folder, mark))
            trainer = self._new_trainer(folder, callbacks)
            held.push(lambda failure, *_: finish_wandb(trainer, failure is not None))
            if self.checkpoint:
                held.enter_context(
                    self.model.register_load_state_dict_pre_hook(_FitCheck(self.ckpt_path))
                )
            yield trainer
            if trainer.received_sigterm:
                raise SIGTERMException

    def _new_trainer(self, folder: RunFolder | None, added: Sequence[Callback]) -> Trainer:
        options = self.trainer_options(folder)
        callbacks = [*options["callbacks"], *added]
        defaults = [FiniteWeights(), ExactResume()] if folder else [FiniteWeights()]
        has_bar = any(has_class(callback, "ProgressBar") for callback in callbacks)
        wants_bar = options["enable_progress_bar"] is not False and not options["barebones"]
        if self.command == "fit" and wants_bar and not has_bar:
            callbacks.append(RunBar())
        callbacks += [
            new for new in defaults if not any(isinstance(old, type(new)) for old in callbacks)
        ]
        if self.command != "fit":
            options["enable_checkpointing"] = False
        elif options["benchmark"] is None and not options["deterministic"]:
            options["benchmark"] = getattr(self.model, "has_steady_shapes", None)
        if folder:
            options["logger"].insert(0, RunLogger(folder))
            callbacks.append(RunRecord(folder, self.config, self.started))
        if folder and self.command == "fit":
            callbacks.append(self._resumption(folder))
            if options["enable_checkpointing"] is not False:
                callbacks += checkpoint_callbacks(self.model, callbacks)
        options.update(callbacks=callbacks, logger=options["logger"] or False)
        trainer = Trainer(**options)
        # Lightning puts the timer of `max_time` last. The others must see that it ends the run.
        attached = trainer.callbacks  # type: ignore[attr-defined]
        attached.sort(key=lambda callback: not has_class(callback, "Timer"))
        is_plain = isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy)
        if is_plain and type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = RunCheckpointIO()
        return trainer

    def _resumption(self, folder: RunFolder) -> Resumption:
        parts = parted(self.config, Trust.of(names=names_in(self.config)))
        in_place = self.checkpoint is not None and RunFolder.around(self.checkpoint.path) == folder
        # A copy of a run has no claim to the files that the original keeps outside its folder.
        resumption = Resumption(
            folder if in_place else None, were_chosen(folder, parts.places), self.changed
        )
        rank_zero_only(remember_choices)(folder, parts.outward)
        return resumption

    def fit(self, trainer: Trainer) -> None:
        """Train or resume. A run with nothing left to train still gets its summary and figures."""
        records = base.callbacks_of(trainer, RunRecord)
        was_finished = all(record.folder.summary.exists() for record in records)
        trainer.fit(self.model, datamodule=self.data, ckpt_path=self.ckpt_path, weights_only=True)
        if not self.checkpoint or trainer.global_step != self.checkpoint.content["global_step"]:
            return
        rank_zero_info("Nothing was left to train: the run had reached its limit or stopped early.")
        if not trainer.strategy.broadcast(was_finished):
            self._finish(trainer, records[0])

    def _finish(self, trainer: Trainer, record: RunRecord) -> None:
        # The history already has these scores. The figures need them in memory.
        loggers = trainer.loggers
        trainer.loggers = []
        if any(map(is_validated, record.metrics)):
            trainer.validate(self.model, datamodule=self.data, verbose=False)
        for monitor in base.callbacks_of(trainer, base.Callback):
            if ".monitors." in type(monitor).__module__:
                monitor.on_train_end(trainer, self.model)
        self.model.on_train_end()
        trainer.loggers = loggers
        record.finish(trainer)


class _FitCheck:
    """Turns a mismatch into a message. It waits for the load, as `setup` may still add layers."""

    def __init__(self, source: object) -> None:
        self.source = source
        self.pending = True

    def __call__(self, model: LightningModule, saved: dict[str, Any], *_: Any) -> None:
        if self.pending:
            self.pending = False
            require_fit(model.state_dict(), saved, self.source, model.strict_loading)
