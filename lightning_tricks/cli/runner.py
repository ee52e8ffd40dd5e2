"""Many fits in one process, which then pays for imports and for decoding the data only once."""

import json
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_tricks.cli.arguments import flag_values, with_config_paths
from lightning_tricks.cli.lightning_cli import TricksCLI
from lightning_tricks.cli.run_folder import run_name
from lightning_tricks.core.namespaces import LIGHTNING_PACKAGES
from lightning_tricks.experiments.outcomes import Built, Config
from lightning_tricks.runs.building import DataCache

QUIET = "--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"


class _DoneError(Exception):
    """Leaves LightningCLI, which does all its work in its constructor, with a result."""


class _Parsing(TricksCLI):
    def before_instantiate_classes(self) -> None:
        raise _DoneError(self.run_config())


class _Building(TricksCLI):
    def _claim_folder(self, trainer: Any) -> None:
        trainer.logger = False

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        raise _DoneError(Built(self.model, self.datamodule, self.trainer_options()))


class _Fitting(TricksCLI):
    def after_fit(self) -> None:
        """Print nothing."""


class ConfigRunner:
    """Runs the configs that `fit` would, with the flags `args` and then any overlay."""

    def __init__(self, args: Sequence[str]) -> None:
        self.args, self.cache = with_config_paths(args), DataCache()
        if not self.args:
            raise ValueError("Name what to run with --config.")
        if flag_values(self.args, "--ckpt_path"):
            raise ValueError("This command starts its own runs, so leave out --ckpt_path.")
        configs = flag_values(self.args, "--config")
        self.name = run_name(configs[0]) if configs else "run"
        for package in LIGHTNING_PACKAGES:
            logging.getLogger(package).setLevel(logging.WARNING)

    def _result(self, cli: type[TricksCLI], args: Sequence[str]) -> Any:
        try:
            cli("fit", args, time.time(), cache=self.cache)
        except _DoneError as done:
            return done.args[0]

    def resolve(self, overlay: Sequence[str] = ()) -> Config:
        config = self._result(_Parsing, ["--seed_everything=0", *self.args, *overlay])
        trainer = config["trainer"]
        # Lightning would start this whole command again in each further process.
        if trainer["devices"] == "auto":
            trainer["devices"] = 1
        devices = trainer["devices"]
        if (len(devices) if isinstance(devices, list) else devices) not in (1, "1"):
            raise ValueError("This command runs on one device. Set --trainer.devices 1.")
        return config

    def build(self, config: Config) -> Built:
        return self._result(_Building, [_as_flag(config)])

    def fit(self, config: Config, folder: Path, callbacks: Sequence[Callback]) -> None:
        args, last = [_as_flag(config), *QUIET], folder / "checkpoints" / "last.ckpt"
        if last.exists():
            args.append(f"--ckpt_path={last}")
        _Fitting("fit", args, time.time(), folder, callbacks, self.cache)


def _as_flag(config: Config) -> str:
    return f"--config={json.dumps(config, ensure_ascii=False)}"
