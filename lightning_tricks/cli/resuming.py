"""Combining a checkpoint's config with the flags of a new command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_tricks.cli.arguments import flag_values
from lightning_tricks.runs.checkpoints import TRAINING_ONLY

# A checkpoint's state overwrites these, whatever the flags say: when resuming, and otherwise.
RESTORED_BY_FIT = ("optimizer", "scheduler", "gate_lr_factor")
RESTORED_OTHERWISE = ("target_rate",)


def inherited_config(saved: dict[str, Any], command: str) -> dict[str, Any]:
    """Return the part of a saved config that a command starts from.

    Only a resumed fit takes over the Trainer: its devices and callbacks were chosen for training.
    """
    config: dict[str, Any] = {
        key: saved[key] for key in ("seed_everything", "model", "data") if key in saved
    }
    trainer = saved.get("trainer", {})
    config["trainer"] = trainer if command == "fit" else {"precision": trainer.get("precision")}
    return config


def refuse_ignored_changes(saved: dict[str, Any], wanted: dict[str, Any], command: str) -> None:
    """Raise if a command was given a setting that the checkpoint would overwrite."""
    before, after = (config["model"].get("init_args", {}) for config in (saved, wanted))
    restored = RESTORED_BY_FIT if command == "fit" else RESTORED_OTHERWISE
    for name in before:
        if name.endswith(restored) and before[name] != after.get(name):
            raise ValueError(
                f"model.{name} differs from the checkpoint's, whose state would overwrite it. "
                "Leave out that change, or start a new run."
            )


def require_unsaved(unsaved: list[str], args: Sequence[str], command: str, path: Path) -> None:
    """Raise unless the command line makes up for what a checkpoint could not store."""
    for key in unsaved:
        needed = command == "fit" or not key.endswith(TRAINING_ONLY)
        if needed and not (flag_values(args, f"--{key}") or flag_values(args, "--config")):
            raise ValueError(f"{path} could not store {key}. Give it with --{key}.")
