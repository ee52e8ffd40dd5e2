"""A study of a config of `fit`."""

import copy
import json
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks.base import Callback
from lightning_tricks.experiments.engine.plan import Plan
from lightning_tricks.experiments.engine.record import Record
from lightning_tricks.experiments.engine.subject import Subject, Variant, texts_in
from lightning_tricks.experiments.outcomes import Runner
from lightning_tricks.runs.tracking import as_list
from lightning_tricks.storage.checkpoints import Config
from lightning_tricks.storage.files import copy_file
from lightning_tricks.storage.run_folder import RunFolder

# Trainer settings that cannot change a result.
COSMETIC = "default_root_dir", "enable_progress_bar", "enable_model_summary", "logger"
OUTPUTS = "dirpath", "directory", "download_dir", "save_dir", "class_path"


class ConfigSubject(Subject):
    """Fits a config with overlays, each run in a folder like that of `fit`."""

    resumes = True

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.name = runner.name
        self.config = runner.resolve()
        self.first_seed = self.config["seed_everything"]

    def base(self) -> Variant:
        return Variant("base", settings=self.config)

    def variant(self, name: str, overlay: Sequence[str]) -> Variant:
        """Lay flags over the base, and find out whether they only add to it."""
        config = self.runner.resolve(overlay)
        if config["seed_everything"] != self.first_seed:
            raise ValueError(f"{name} sets the seed, which the study does.")
        rest = copy.deepcopy(config)
        own = as_list(self.config["trainer"]["callbacks"])
        callbacks = as_list(config["trainer"]["callbacks"])
        if callbacks[: len(own)] == own:
            rest["trainer"]["callbacks"] = self.config["trainer"]["callbacks"]
        switches = self._take_switches(rest["model"])
        if _decisive(rest) != _decisive(self.config):
            return Variant(name, settings=config)
        return Variant(name, (), config, self.runner.callbacks(callbacks[len(own) :]), switches)

    def _take_switches(self, model: Config) -> dict[str, Any]:
        """Put back the base's values of the arguments that only evaluation reads."""
        if model["class_path"] != self.config["model"]["class_path"]:
            return {}
        module, _, name = model["class_path"].rpartition(".")
        # A subclass may read them in training, or refuse them.
        names = vars(getattr(import_module(module), name)).get("evaluation_arguments", ())
        arguments = model.get("init_args", {})
        original = self.config["model"].get("init_args", {})
        switches = {key: arguments[key] for key in names if arguments[key] != original[key]}
        arguments.update({key: original[key] for key in switches})
        return switches

    def with_callbacks(self, name: str, callbacks: dict[type, dict[str, Any]]) -> Variant:
        added = [
            {"class_path": f"lightning_tricks.callbacks.{cls.__name__}", "init_args": arguments}
            for cls, arguments in callbacks.items()
        ]
        return self.variant(name, [f"--trainer.callbacks+={json.dumps(added)}"])

    def with_settings(self, values: dict[str, Any]) -> Variant:
        flags = [f"--{key}={value}" for key, value in values.items()]
        return Variant(" ".join(flags), settings=self.runner.resolve(flags))

    def takes_fractions(self, key: str, example: float) -> bool:
        """Tell whether a key of the config takes a number that is not whole."""
        try:
            self.with_settings({key: example})
        except ValueError:
            return False
        return True

    def identity(self, variant: Variant) -> Any:
        return json.dumps(_decisive(variant.settings), sort_keys=True)

    def named_paths(self, variant: Variant) -> list[str]:
        return texts_in(_decisive(variant.settings), OUTPUTS)

    def train(self, variant: Variant, seed: int, plan: Plan, spool: Path | None) -> Record:
        assert plan.folder is not None
        record = Record()
        run = RunFolder(plan.folder)
        # A run that resumed from its last epoch would train nothing, and so score nothing.
        resumable = run.checkpoints / "before_last.ckpt"
        callbacks = [*plan.new_callbacks(record), _KeepEarlier(run.last, resumable)]
        config = variant.settings | {"seed_everything": seed}
        with record.of_a_run():
            self.runner.fit(config, run.path, callbacks, resumable if resumable.exists() else None)
        resumable.unlink(missing_ok=True)
        return record


def _decisive(config: Config) -> Config:
    trainer = {key: value for key, value in config["trainer"].items() if key not in COSMETIC}
    return config | {"trainer": trainer, "seed_everything": None}


class _KeepEarlier(Callback):
    """Copies the last checkpoint once it is certain that more training follows it."""

    def __init__(self, last: Path, copied: Path) -> None:
        self.last = last
        self.copied = copied
        self._has_saved = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_saved = True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_saved and self.last.exists():
            copy_file(self.last, self.copied)
