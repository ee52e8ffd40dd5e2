"""Many fits in one process, which then pays for imports and for decoding the data only once."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from lightning_tricks.cli.arguments import flag_values, with_config_paths
from lightning_tricks.cli.config_parser import ConfigParser
from lightning_tricks.cli.process import prepare_process
from lightning_tricks.cli.requests import Request, run_name
from lightning_tricks.core.namespaces import LIGHTNING_PACKAGES
from lightning_tricks.experiments.outcomes import Built
from lightning_tricks.runs.building import DataCache
from lightning_tricks.runs.folders import DEFAULT_ROOT
from lightning_tricks.storage.checkpoints import Checkpoint, Config
from lightning_tricks.storage.run_folder import RunFolder
from lightning_tricks.storage.trust import Trust, names_in

QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


class ConfigRunner:
    """Runs the configs that `fit` would, with the flags `args` and then any overlay."""

    def __init__(self, args: Sequence[str]) -> None:
        self.args = with_config_paths(args)
        if not self.args:
            raise ValueError("Name what to run, with --config.")
        if flag_values(self.args, "--ckpt_path"):
            raise ValueError("This command starts its own runs, so leave out --ckpt_path.")
        self.name = run_name(self.args)
        self.parser = ConfigParser("fit")
        self.cache = DataCache()
        for package in LIGHTNING_PACKAGES:
            logging.getLogger(package).setLevel(logging.WARNING)

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_new_process, (self.args,)

    def resolve(self, overlay: Sequence[str] = ()) -> Config:
        args = ["--seed_everything=0", *self.args, *with_config_paths(overlay)]
        config, _ = self.parser.parse(args)
        if "model" not in config:
            raise ValueError("Name a model, with --config or --model.")
        if isinstance(config["seed_everything"], bool):
            config["seed_everything"] = 0
        trainer = config["trainer"]
        trainer["default_root_dir"] = trainer["default_root_dir"] or DEFAULT_ROOT
        # Lightning would start this whole command again in each further process.
        if trainer["devices"] == "auto":
            trainer["devices"] = 1
        devices = trainer["devices"]
        if (len(devices) if isinstance(devices, list) else devices) not in (1, "1"):
            raise ValueError(
                "Each run takes one device. Set --trainer.devices 1; ablate has --workers."
            )
        return config

    def build(self, config: Config) -> Built:
        request = Request(self.parser, copy.deepcopy(config))
        request.config["trainer"]["logger"] = False
        launch = request.launch(self.cache)
        return Built(launch.model, launch.data, launch.trainer_options())

    def callbacks(self, descriptions: list[Config]) -> list[Callback]:
        return self.parser.trainer_options({"callbacks": descriptions})["callbacks"]

    def fit(
        self, config: Config, folder: Path, callbacks: Sequence[Callback], resumed: Path | None
    ) -> None:
        request = Request(self.parser, copy.deepcopy(config))
        request.config["trainer"] |= QUIET
        run = RunFolder(folder)
        if resumed:
            # The folder is named after this very config, which is the user's own.
            request.checkpoint = Checkpoint.read(resumed)
            request.trust = Trust.of(names=names_in(config))
        launch = request.launch(self.cache)
        with launch.trainer(run, callbacks) as trainer:
            launch.fit(trainer)


def _in_new_process(args: Sequence[str]) -> ConfigRunner:
    prepare_process()
    return ConfigRunner(args)
