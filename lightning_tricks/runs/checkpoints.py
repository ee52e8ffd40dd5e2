"""Recovering the config of a run from one of its checkpoints."""

from pathlib import Path
from typing import Any

from lightning_tricks.storage.specs import UNSAVED
from lightning_tricks.storage.weight_files import read_file
from lightning_tricks.tasks.task import FORMAT_KEY, FORMAT_VERSION

CONFIG_KEY = "run_config"
# The ends of the config keys without which a checkpoint can still be scored.
TRAINING_ONLY = ("optimizer", "scheduler", "train_transforms")


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Open a Lightning checkpoint. Its tensors are read only when they are used."""
    checkpoint = read_file(path)
    if "state_dict" not in checkpoint:
        raise ValueError(f"{path} is not a Lightning checkpoint: it has no state_dict.")
    if checkpoint.get(FORMAT_KEY, 0) > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer lightning_tricks. Upgrade to open it.")
    return checkpoint


def saved_config(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the config that a checkpoint holds, and the keys that it could not hold.

    A run from the command line stores all of it. One from Python has only its hyperparameters.
    """
    if CONFIG_KEY in checkpoint:
        return dict(checkpoint[CONFIG_KEY]), []
    config: dict[str, Any] = {}
    unsaved: list[str] = []
    for section, key in (("model", "hyper_parameters"), ("data", "datamodule_hyper_parameters")):
        saved = checkpoint.get(key, {})
        if "_class_path" in saved:
            arguments = {name: value for name, value in saved.items() if not name.startswith("_")}
            config[section] = {"class_path": saved["_class_path"], "init_args": arguments}
            unsaved += [f"{section}.{name}" for name in saved.get(UNSAVED, [])]
    return config, unsaved
