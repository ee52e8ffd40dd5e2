"""`fit`, `validate`, `test` and `predict`."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Number
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from jsonargparse.typing import register_type
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_warn

from lightning_tricks.callbacks import ExactResume
from lightning_tricks.cli.arguments import flag_values, with_config_paths
from lightning_tricks.cli.config_texts import decoded, named_classes
from lightning_tricks.cli.resuming import (
    inherited_config,
    refuse_ignored_changes,
    require_unsaved,
)
from lightning_tricks.cli.run_folder import (
    checkpoint_callbacks,
    choose_folder,
    occupied,
    requeued_checkpoint,
)
from lightning_tricks.cli.tracking import tie_to_folder
from lightning_tricks.core.hardware import fastest_precision
from lightning_tricks.data import DetectionData, ImageData
from lightning_tricks.reporting.panels import wandb_loggers
from lightning_tricks.runs.building import DataCache, build_model_and_data
from lightning_tricks.runs.checkpoint_io import AtomicCheckpointIO
from lightning_tricks.runs.checkpoints import read_checkpoint, saved_config
from lightning_tricks.runs.predictions import ClassWriter, DetectionWriter, Freezing
from lightning_tricks.runs.run_logger import RunLogger
from lightning_tricks.runs.run_record import RunRecord
from lightning_tricks.storage.trust import require_trusted
from lightning_tricks.tasks import GAN, MetricLearner

DEFAULT_CLASSES = {
    "model": "lightning_tricks.tasks.Classifier",
    "data": "lightning_tricks.data.ImageData",
}


class TricksCLI(LightningCLI):
    """LightningCLI with shipped configs, run folders, and checkpoints that are enough alone."""

    def __init__(
        self,
        command: str,
        args: Sequence[str],
        started: float,
        folder: Path | None = None,
        callbacks: Sequence[Callback] = (),
        cache: DataCache | None = None,
    ) -> None:
        self.command, self.args, self.started = command, with_config_paths(args), started
        self.checkpoint: dict[str, Any] | None = None
        self.folder, self.added_callbacks, self.cache = folder, callbacks, cache
        # torchvision's transforms take a `Number`, which would be saved as an error message.
        register_type(Number, lambda number: number, float, fail_already_registered=False)
        with ExitStack() as self._held:
            super().__init__(
                save_config_callback=None,
                trainer_defaults={"default_root_dir": "runs"},
                parser_kwargs={"prog": "lightning-tricks", "exit_on_error": False},
                auto_configure_optimizers=False,
            )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        # Building the parsers of the other three would only cost time.
        return {self.command: LightningCLI.subcommands()[self.command]}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self.command == "predict":
            parser.add_argument("--input", type=str | None, help="An image or a folder.")
            parser.add_argument("--output", type=str | None, help="A .csv, or a detector's .json.")
            parser.add_argument("--pictures", type=str | None, help="A folder for drawn boxes.")

    @property
    def settings(self) -> Namespace:
        return self.config[self.command]

    def dumped(self, config: Namespace) -> dict[str, Any]:
        """Return a parsed config as plain data."""
        dump = yaml.safe_load(self.parser.dump(config, skip_none=False, skip_validation=True))
        return dump.get(self.command, dump)

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        defaults = [
            f"--{section}={path}"
            for section, path in DEFAULT_CLASSES.items()
            if any(arg.startswith(f"--{section}.") for arg in self.args)
        ]
        paths = flag_values(self.args, "--ckpt_path")
        if not paths and self.command == "predict" and not {"-h", "--help"} & set(self.args):
            raise ValueError("predict needs trained weights. Give them with --ckpt_path.")
        if not paths:
            self.config = parser.parse_args([self.command, *defaults, *decoded(self.args)])
            paths = list(filter(None, [self.settings.ckpt_path]))
            root = Path(self.settings.trainer.default_root_dir or "runs")
            if (
                self.command == "fit"
                and not self.folder
                and (last := requeued_checkpoint(root, self.args))
            ):
                self.folder, paths = last[0], [str(last[1])]
                self.args = [*self.args, f"--ckpt_path={last[1]}"]
        if paths:
            self._parse_over_checkpoint(parser, Path(paths[-1]), defaults)
        elif self.command != "fit" and not self.settings.get("model.init_args.weights"):
            rank_zero_warn("There is no --ckpt_path, so the model's initial weights are scored.")

    def _parse_over_checkpoint(
        self, parser: LightningArgumentParser, path: Path, defaults: list[str]
    ) -> None:
        """Parse the flags as an overlay on the checkpoint's config, so that they take effect."""
        self.checkpoint = read_checkpoint(path)
        saved, unsaved = saved_config(self.checkpoint)
        require_unsaved(unsaved, self.args, self.command, path)
        if self.command == "fit" and "optimizer_states" not in self.checkpoint:
            raise ValueError(f"{path} holds only weights, so training cannot resume from it.")
        inherited = inherited_config(saved, self.command)
        require_trusted(inherited, str(path), named_classes(self.args))
        base = f"--config={json.dumps(inherited, ensure_ascii=False)}"
        self.config = parser.parse_args([self.command, *defaults, base, *decoded(self.args)])
        if "model" in saved and not unsaved:
            as_saved = self.dumped(parser.parse_args([self.command, base]))
            refuse_ignored_changes(as_saved, self.dumped(self.config), self.command)
        # Repeating the first command with --ckpt_path appends its callbacks and loggers again.
        for key in ("callbacks", "logger"):
            if isinstance(items := self.settings.trainer[key], list):
                self.settings.trainer[key] = [x for i, x in enumerate(items) if x not in items[:i]]

    def _parse_ckpt_path(self) -> None:
        """Do nothing: Lightning would let the checkpoint beat the flags."""

    def instantiate_classes(self) -> None:
        parser = self._parser(self.command)
        self.model, self.datamodule = build_model_and_data(
            parser, self.settings, self.checkpoint, self.cache
        )
        rest = self.settings.clone()
        self._claim_folder(rest.trainer)
        del rest["model"]
        rest.pop("data", None)
        self.config_init = Namespace({self.command: parser.instantiate_classes(rest)})
        self.trainer = self.instantiate_trainer()

    def _claim_folder(self, trainer: Namespace) -> None:
        if self.command == "predict" or trainer.fast_dev_run or trainer.barebones:
            self.folder = None
            return
        root = Path(trainer.default_root_dir or "runs")
        self.folder = self.folder or choose_folder(
            self.command, self.args, root, self.settings.ckpt_path
        )
        self._held.enter_context(occupied(self.folder, self.args))
        # Lightning puts a pre-empted job's checkpoint there, and any later job would resume it.
        trainer.default_root_dir = str(self.folder)
        tie_to_folder(trainer.logger, self.folder)

    def trainer_options(self) -> dict[str, Any]:
        options = dict(self.config_init[self.command].trainer.items(nested=False))
        if options["precision"] is None and not options["plugins"]:
            options["precision"] = fastest_precision(options["accelerator"])
        return options | {key: _as_list(options[key]) for key in ("callbacks", "logger")}

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options = self.trainer_options()
        callbacks, loggers = [*options["callbacks"], *self.added_callbacks], options["logger"]
        if self.command != "fit":
            options["enable_checkpointing"] = False
        if self.folder:
            loggers.insert(0, RunLogger(self.folder))
            callbacks.append(RunRecord(self.run_config(), self.started))
            if not any(isinstance(callback, ExactResume) for callback in callbacks):
                callbacks.append(ExactResume())
            if options["enable_checkpointing"] is not False:
                callbacks += checkpoint_callbacks(self.model, callbacks)
        options.update(callbacks=callbacks, logger=loggers or False, **kwargs)
        trainer = Trainer(**options)
        if (
            isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy)
            and type(trainer.strategy.checkpoint_io) is TorchCheckpointIO
        ):
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        self._held.push(partial(_finish_wandb, trainer))
        return trainer

    def run_config(self) -> dict[str, Any]:
        config = self.dumped(self.config)
        return {
            key: config[key]
            for key in ("seed_everything", "trainer", "model", "data")
            if config.get(key) is not None
        }

    def after_fit(self) -> None:
        if self.folder and self.trainer.is_global_zero and (self.folder / "summary.json").exists():
            summary = json.loads((self.folder / "summary.json").read_text(encoding="utf-8"))
            for name, value in summary.items():
                if name.startswith("val/"):
                    print(f"{name:<28} {float('nan') if value is None else value:.4f}")
            print(f"{'seconds':<28} {summary['seconds']:.0f}")
            print(f"{'checkpoints':<28} {self.folder / 'checkpoints'}")
            print(f"{'figures':<28} {self.folder / 'figures'}")

    def predict(self, model: Any, datamodule: Any = None, **kwargs: Any) -> None:
        if isinstance(model, GAN):
            raise ValueError("A GAN takes no images. Draw some with `lightning-tricks sample`.")
        if isinstance(model, MetricLearner):
            raise ValueError("This model names no class. Call it in Python for its embeddings.")
        if not isinstance(datamodule, ImageData | DetectionData):
            raise ValueError("predict needs a checkpoint of a run on ImageData or DetectionData.")
        if self.settings.input is None:
            raise ValueError("predict needs images. Give a file or a folder with --input.")
        suffix = (DetectionWriter if isinstance(datamodule, DetectionData) else ClassWriter).suffix
        output = Path(self.settings.output or f"predictions{suffix}").expanduser()
        if output.suffix.lower() != suffix or output.is_dir():
            raise ValueError(f"--output must name a {suffix} file, not {output}.")
        pictures = self.settings.pictures and Path(self.settings.pictures).expanduser()
        datamodule.trainer = self.trainer
        files, loader = datamodule.unlabelled_dataloader(self.settings.input)
        if isinstance(datamodule, DetectionData):
            writer: Callback = DetectionWriter(files, output, datamodule, pictures)
        elif pictures:
            raise ValueError("--pictures draws boxes, and a classifier finds none.")
        else:
            writer = ClassWriter(files, output, datamodule.class_names)
        self.trainer.callbacks.extend([Freezing(), writer])  # type: ignore[attr-defined]
        self.trainer.predict(model, loader, return_predictions=False, ckpt_path=kwargs["ckpt_path"])
        if self.trainer.is_global_zero:
            print(f"Wrote the predictions for {len(files):,} image(s) to {output}")


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, Sequence) else [value]


def _finish_wandb(trainer: Trainer, kind: type[BaseException] | None, *_: Any) -> None:
    """End the run, or the next fit of this process would log into it."""
    if wandb_loggers(trainer):
        import wandb

        wandb.finish(exit_code=int(kind is not None))
