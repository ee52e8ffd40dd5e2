"""The settings of a config that reach outside its run: loggers, and places to write."""

import copy
import os
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from lightning_tricks.runs.tracking import as_list
from lightning_tricks.storage.checkpoints import Config
from lightning_tricks.storage.signatures import NO_DEFAULT, Argument, alternatives, arguments_of
from lightning_tricks.storage.trust import Trust, is_known

SERVICES = "logger", "profiler", "model_registry"
#: What a DataModule takes from the machine, and where it downloads to.
DATA_SETTINGS = "download_dir", "num_workers", "memory_limit_gb"
DATA_PACKAGE = "lightning_tricks.data."


@dataclass
class Parted:
    """A config in two parts.

    Attributes:
        inward: The config without the settings below.
        services: Those that a new run may share with this one, such as loggers, by their flag.
        places: Where callbacks write, which is for this run alone.
    """

    inward: Config
    services: dict[str, Any]
    places: dict[str, Any]

    @property
    def outward(self) -> dict[str, Any]:
        return self.services | self.places


def parted(config: Config, trust: Trust) -> Parted:
    """Set apart what a checkpoint may not choose."""
    inward = copy.deepcopy(config)
    trainer = inward.get("trainer", {})
    services = {}
    for key in SERVICES:
        if not isinstance(trainer.get(key), bool | None):
            services[f"trainer.{key}"] = trainer.pop(key)
    data = inward.get("data", {})
    if str(data.get("class_path")).startswith(DATA_PACKAGE):
        declared = arguments_of(trust.resolve(data["class_path"]))
        for group in data.get("init_args", {}), data.get("dict_kwargs", {}):
            for key in DATA_SETTINGS:
                if key in group and key in declared and _exceeds(group[key], declared[key].default):
                    services[f"data.{key}"] = group.pop(key)
    places: dict[str, Any] = {}
    if callbacks := as_list(trainer.get("callbacks")):
        trainer["callbacks"] = [item for item in callbacks if _keeps_inside(item, trust, places)]
    return Parted(inward, services, places)


def with_services(parts: Parted) -> Config:
    """Return the config with its services, but without its places."""
    config = copy.deepcopy(parts.inward)
    for flag, value in parts.services.items():
        section, _, key = flag.partition(".")
        holder = config[section] if section == "trainer" else config[section]["init_args"]
        holder[key] = value
    return config


def _exceeds(value: Any, default: Any) -> bool:
    """Tell whether a setting asks for more than the machine's cores, or than its default."""
    if isinstance(value, int | float):
        return value > (default if default is not None else os.cpu_count() or 1)
    return value is not None and value != default


def _keeps_inside(callback: dict[str, Any], trust: Trust, places: dict[str, Any]) -> bool:
    """Move a callback's paths into `places`, and tell whether it works without them."""
    target = trust.resolve(callback["class_path"])
    declared = arguments_of(target)
    is_complete = True
    for group in callback.get("init_args", {}), callback.get("dict_kwargs", {}):
        for name in list(group):
            argument = declared.get(name, Argument())
            if is_known(argument.home) and _is_place(name, argument, group[name]):
                places.setdefault(f"{target.__name__}.{name}", []).append(group.pop(name))
                is_complete &= argument.default is not NO_DEFAULT
    return is_complete


def _is_place(name: str, argument: Argument, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    if name == "filename":
        # Windows's rules cover both kinds of slash.
        return ".." in value or bool(PureWindowsPath(value).anchor)
    kinds = [kind for kind in alternatives(argument.annotation) if isinstance(kind, type)]
    return any(issubclass(kind, os.PathLike) for kind in kinds)
