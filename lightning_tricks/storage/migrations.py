"""Bringing a checkpoint of an earlier format to the current one, in memory."""

from typing import Any

from lightning_tricks.core.hardware import fastest_precision
from lightning_tricks.storage.formats import (
    ARGUMENT_KEYS,
    AVERAGED_KEY,
    CLASSES_KEY,
    CONFIG_KEY,
    FORMAT_KEY,
)


def migrate(checkpoint: dict[str, Any], written_at: float | None) -> None:
    """Change a checkpoint in place. `written_at` is when its file was last modified."""
    _describe_old_split(checkpoint, written_at)
    if checkpoint.get(FORMAT_KEY) == 1:
        _from_format_1(checkpoint)


def _describe_old_split(checkpoint: dict[str, Any], written_at: float | None) -> None:
    """Give our DataModules what they need to work out a split that was not recorded.

    That is also needed beside a user's module, whose checkpoint states no format.
    """
    arguments = checkpoint.get(ARGUMENT_KEYS["data"], {})
    if not str(arguments.get("_class_path")).startswith("lightning_tricks.data."):
        return
    for key, state in checkpoint.items():
        is_data_state = isinstance(state, dict) and key not in ARGUMENT_KEYS.values()
        if is_data_state and "classes" in state and "split" not in state:
            state["split"] = {"format_1": {"arguments": dict(arguments), "written_at": written_at}}


def _from_format_1(checkpoint: dict[str, Any]) -> None:
    checkpoint.pop("calibration_images", None)
    checkpoint[CLASSES_KEY] = {}
    for section, key in ARGUMENT_KEYS.items():
        arguments = checkpoint.get(key, {})
        if str(arguments.get("_class_path")).startswith("lightning_tricks."):
            checkpoint[CLASSES_KEY][section] = arguments.pop("_class_path")
            arguments.pop("_instantiator", None)
    if "callbacks" not in checkpoint:
        # Nothing says whether these weights are an average.
        checkpoint[AVERAGED_KEY] = None
    trainer = checkpoint.get(CONFIG_KEY, {}).get("trainer")
    if isinstance(trainer, dict) and not (trainer.get("precision") or trainer.get("plugins")):
        # The command chose this for every module, and did not write it down.
        trainer["precision"] = fastest_precision(trainer.get("accelerator", "auto"))
