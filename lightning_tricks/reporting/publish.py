"""Sending a figure to the run folder and to the loggers."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from lightning_tricks.core.namespaces import has_class
from lightning_tricks.storage.files import SOFTWARE, replacing
from lightning_tricks.storage.paths import as_path, is_remote
from lightning_tricks.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_IS_PUBLISHING = ContextVar("is_publishing", default=True)


def run_folder(trainer: "Trainer") -> Path:
    """Return the folder that holds a run's `checkpoints`. Only rank 0 knows it for sure.

    Unlike `trainer.log_dir`, this waits for no other rank, and tells W&B runs apart.
    """
    logger = trainer.logger
    if logger is None:
        return as_path(trainer.default_root_dir)
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return as_path(logger.save_dir or trainer.default_root_dir) / str(logger.name) / version


def is_publishing() -> bool:
    return _IS_PUBLISHING.get()


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png", metadata={"Software": SOFTWARE})


@contextmanager
def publishing_nothing() -> Iterator[None]:
    """Drop the figures of a block, whose Trainer only measures and has no folder."""
    token = _IS_PUBLISHING.set(False)
    try:
        yield
    finally:
        _IS_PUBLISHING.reset(token)


def publish_figure(trainer: "Trainer", name: str, figure: Figure, key: str | None = None) -> None:
    """Write `figures/<name>.png` in the run folder, and log it to W&B and TensorBoard.

    Figures of one `key`, by default their name, share a panel there.
    """
    if not (trainer.is_global_zero and is_publishing()) or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    path = RunFolder(run_folder(trainer)).figures / f"{name}.png"
    save_figure(figure, path)
    for logger in trainer.loggers:
        if has_class(logger, "WandbLogger"):
            picture = _pixels(path) if is_remote(path) else str(path)
            logger.log_image(f"figures/{key or name}", [picture])  # type: ignore[attr-defined]
        elif has_class(logger, "TensorBoardLogger"):
            logger.experiment.add_image(  # type: ignore[attr-defined]
                f"figures/{key or name}", _pixels(path), trainer.global_step, dataformats="HWC"
            )


def _pixels(path: Path) -> np.ndarray:
    with path.open("rb") as file, Image.open(file) as image:
        return np.asarray(image.convert("RGB"))
