"""What a command takes over from the config in a checkpoint."""

import os
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_tricks.runs.outward import parted, with_services
from lightning_tricks.runs.ownership import were_chosen
from lightning_tricks.storage.checkpoints import Checkpoint, Config
from lightning_tricks.storage.described import Described
from lightning_tricks.storage.formats import CONFIG_KEY
from lightning_tricks.storage.reading import Reader, Reading, unmarked
from lightning_tricks.storage.run_folder import RunFolder
from lightning_tricks.storage.signatures import arguments_of
from lightning_tricks.storage.trust import Trust

SECTION_TYPES: dict[str, Any] = {"model": LightningModule, "data": LightningDataModule}
#: The ends of the arguments without which a checkpoint can still be scored.
TRAINING_ONLY = "optimizer", "scheduler", "train_transforms"
MAX_PROCESSES = 16


def read_section(reader: Reader, section: str, description: Any) -> Reading:
    """Check the `model` or the `data` of a config."""
    if not (isinstance(description, dict) and "class_path" in description):
        raise ValueError(f"its {section} names no class.")
    return reader.read(description, SECTION_TYPES[section])


def missing_arguments(
    checkpoint: Checkpoint, section: str, trust: Trust, training: bool = False
) -> list[str]:
    """Name the arguments that a run from Python did not store, and that cannot be guessed."""
    if CONFIG_KEY in checkpoint.content:
        return []
    target = trust.resolve(checkpoint.class_path(section))
    if isinstance(target, type) and issubclass(target, Described):
        names = checkpoint.unsaved(section)
    else:
        names = [name for name in arguments_of(target) if name not in checkpoint.arguments(section)]
    return [name for name in names if training or not name.endswith(TRAINING_ONLY)]


def inherit_section(checkpoint: Checkpoint, section: str, trust: Trust) -> Config:
    """Return the whole description of a checkpoint's `model` or `data`, or ask for the object."""
    remedy = f"Pass the object in Python, as in Run.open(path, {section}=...)."
    stored = checkpoint.config.get(section)
    if stored is None:
        raise ValueError(f"{checkpoint.path} does not say how to build its {section}. {remedy}")
    with checkpoint.blamed():
        description = read_section(checkpoint.reader(trust), section, stored).plain
        if missing := missing_arguments(checkpoint, section, trust):
            raise ValueError(f"it could not store {section}.{missing[0]}. {remedy}")
        config, left_out = _without_foreign_choices(
            checkpoint, {section: description}, trust, False
        )
    warn_of_left_out(checkpoint, left_out)
    return unmarked(config[section])


@dataclass
class Inheritance:
    """The checked part of a checkpoint's config that a command starts from.

    Attributes:
        config: Plain data, in which free text is marked as `Text`.
        refused: Why a section is absent. The command line may still give it.
        missing: The flags that the command line must give, since their values were not stored.
        left_out: The loggers and places that this user did not choose.
        root: The stored `default_root_dir`, which is only a record and chooses no folder.
    """

    config: Config = field(default_factory=dict)
    refused: dict[str, ValueError] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    root: str | None = None


def inherit(checkpoint: Checkpoint, trust: Trust, training: bool, in_place: bool) -> Inheritance:
    """Read a checkpoint's config for a command.

    Args:
        checkpoint: The checkpoint.
        trust: What it may name.
        training: Whether the command is a resumed fit. Only that takes over the Trainer, whose
            devices and callbacks were chosen for training.
        in_place: Whether the fit goes on in the checkpoint's own folder.
    """
    stored = checkpoint.config
    reader = checkpoint.reader(trust)
    heir = Inheritance()
    for section in [name for name in SECTION_TYPES if stored.get(name) is not None]:
        try:
            with checkpoint.blamed():
                heir.config[section] = read_section(reader, section, stored[section]).plain
                names = missing_arguments(checkpoint, section, trust, training)
                heir.missing += [f"{section}.{name}" for name in names]
        except ValueError as error:
            if CONFIG_KEY in checkpoint.content:
                raise
            heir.refused[section] = error
    with checkpoint.blamed():
        if checkpoint.seed is not None:
            heir.config["seed_everything"] = checkpoint.seed
        trainer = dict(stored.get("trainer") or {})
        heir.root = str(trainer.pop("default_root_dir", None) or "") or None
        if training:
            heir.config["trainer"] = trainer
        heir.config, heir.left_out = _without_foreign_choices(
            checkpoint, heir.config, trust, in_place
        )
        if training:
            heir.config["trainer"] = _read_trainer(reader, heir.config["trainer"])
    return heir


def _read_trainer(reader: Reader, settings: dict[str, Any]) -> dict[str, Any]:
    # A later Lightning may have dropped a setting.
    known = {key: value for key, value in settings.items() if key in arguments_of(Trainer)}
    devices = str(known.get("devices"))
    if devices.isdecimal() and int(devices) > max(MAX_PROCESSES, os.cpu_count() or 1):
        raise ValueError(f"it would start {devices} processes.")
    return reader.arguments(Trainer, known).plain


def _without_foreign_choices(
    checkpoint: Checkpoint, config: Config, trust: Trust, in_place: bool
) -> tuple[Config, list[str]]:
    """Keep loggers and paths only where this user chose them for this very run. Name the others."""
    parts = parted(config, trust)
    if were_chosen(RunFolder.around(checkpoint.path), parts.outward):
        return config if in_place else with_services(parts), []
    return parts.inward, list(parts.outward)


def warn_of_left_out(checkpoint: Checkpoint, settings: list[str]) -> None:
    if settings:
        rank_zero_warn(
            f"Left out what {checkpoint.path} says of {', '.join(settings)}: a checkpoint does not "
            "choose loggers or places outside its run, unless you started that run in this folder. "
            "Give them as flags if you want them."
        )
