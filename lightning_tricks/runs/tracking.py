"""Tying the loggers of a config to a run folder."""

import copy
import re
import uuid
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only

from lightning_tricks.reporting.panels import wandb_loggers
from lightning_tricks.storage.paths import is_remote
from lightning_tricks.storage.run_folder import RunFolder


def as_list(value: Any) -> list[Any]:
    """Return a Trainer's `logger` or `callbacks` setting, which may be one, many or a boolean."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def logger_configs(loggers: Any, kind: str) -> list[dict[str, Any]]:
    """Return the entries of one class in a config's `logger` setting."""
    return [logger for logger in as_list(loggers) if logger["class_path"].endswith(kind)]


def tied_to_folder(loggers: Any, folder: RunFolder) -> Any:
    """Return loggers that write into the folder, W&B with the id that it had there before."""
    if rank_zero_only.rank:  # type: ignore[attr-defined]
        return loggers
    loggers = copy.deepcopy(loggers)
    for logger in logger_configs(loggers, "TensorBoardLogger"):
        if logger["init_args"]["save_dir"] == ".":
            logger["init_args"].update(save_dir=str(folder.path), name="tensorboard", version="")
    for logger in logger_configs(loggers, "WandbLogger"):
        arguments = logger["init_args"]
        group = folder.path.parent.name
        arguments["id"] = arguments["id"] or arguments["version"] or _wandb_id(folder)
        arguments["name"] = arguments["name"] or f"{group}/{folder.path.name}"
        # W&B's own files need a local disk.
        if arguments["save_dir"] == "." and not is_remote(folder.path):
            arguments["save_dir"] = str(folder.path)
        if "group" in arguments:
            arguments["group"] = arguments["group"] or group
        else:
            logger["dict_kwargs"] = {"group": group} | logger.get("dict_kwargs", {})
    return loggers


def _wandb_id(folder: RunFolder) -> str:
    saved = folder.wandb_id.read_text(encoding="utf-8").strip() if folder.wandb_id.exists() else ""
    return saved if re.fullmatch(r"[\w-]{1,128}", saved) else uuid.uuid4().hex[:12]


def finish_wandb(trainer: Trainer, failed: bool) -> None:
    """End the run, or the next fit of this process would log into it."""
    if wandb_loggers(trainer):
        import wandb

        wandb.finish(exit_code=int(failed))
