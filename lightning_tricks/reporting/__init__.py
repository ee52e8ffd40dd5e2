"""Plots, and the one path by which results reach the disk and the loggers."""

from typing import TYPE_CHECKING

from lightning_tricks.core.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_tricks.reporting.publish import publish_figure, run_folder

__all__ = ["publish_figure", "run_folder"]

__getattr__ = lazy_names(__name__, {"publish_figure": "publish", "run_folder": "publish"})
