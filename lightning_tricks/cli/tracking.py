"""Tying the loggers to a run folder."""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.utilities import rank_zero_only

from lightning_tricks.storage.files import write_text

ID_FILE = "wandb_id"


def logger_configs(loggers: Any, kind: str) -> Iterator[Any]:
    """Yield the entries of one class in a Trainer's `logger` setting, parsed or as plain data."""
    for logger in loggers if isinstance(loggers, list) else [loggers]:
        if isinstance(logger, Namespace | dict) and logger["class_path"].endswith(kind):
            yield logger


@rank_zero_only
def tie_to_folder(loggers: Any, folder: Path) -> None:
    """Make loggers write into the folder, and give W&B the id that it had there before."""
    for logger in logger_configs(loggers, "TensorBoardLogger"):
        if str(logger.init_args.save_dir) == ".":
            logger.init_args.update(Namespace(save_dir=str(folder), name="tensorboard", version=""))
    for logger in logger_configs(loggers, "WandbLogger"):
        if not (saved := folder / ID_FILE).exists():
            write_text(saved, uuid.uuid4().hex[:12])
        arguments = logger.init_args
        arguments.id = arguments.id or arguments.version or saved.read_text(encoding="utf-8")
        arguments.name = arguments.name or f"{folder.parent.name}/{folder.name}"
        arguments.save_dir = str(folder) if str(arguments.save_dir) == "." else arguments.save_dir
        if "group" in arguments:
            arguments.group = arguments.group or folder.parent.name
        else:
            others = logger.get("dict_kwargs") or {}
            logger["dict_kwargs"] = {"group": folder.parent.name} | others
