"""Checking that a checkpoint's config would build only networks, optimizers and their parts.

jsonargparse imports any dotted name that stands where a class or a function may, and reads any
text there as YAML. So every text is checked before the parser sees it, not only `class_path`s.
"""

import importlib.util
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

TRUST_VARIABLE = "LIGHTNING_TRICKS_TRUST"
KNOWN_PACKAGES = (
    *("lightning_tricks.", "torch.nn.", "torch.optim.", "timm."),
    *("torchvision.models.", "torchvision.ops.", "torchvision.transforms."),
    *("lightning.pytorch.", "lightning.fabric."),
)
KNOWN_KINDS = {
    *("Module", "Optimizer", "LRScheduler", "LightningDataModule", "Callback", "Logger"),
    *("Strategy", "Accelerator", "Precision", "ClusterEnvironment", "CheckpointIO", "Profiler"),
}
# In every class of the known packages, these arguments are plain text: paths, names and patterns.
TEXT_KEYS = {
    *("root", "test_root", "download_dir", "annotations", "images", "names", "lists", "cfg"),
    *("part", "exclude", "blocks", "branches", "monitor", "weights", "pretrained", "extractor"),
    *("default_root_dir", "dirpath", "filename", "save_dir", "name", "project", "group", "tags"),
    *("max_time", "train_time_interval", "val_check_interval", "device", "model_name", "backbone"),
}
# These would have timm fetch or read something of the checkpoint's choosing.
FETCHING_KEYS = {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay"}
DOTTED = re.compile(r"[^\W\d]\w*(\.\w+)+")
HARMLESS = re.compile(r"[\w.,*?/+= -]*")


def require_trusted(config: Mapping[str, Any], source: str, trust: Collection[str] = ()) -> None:
    """Raise unless all that a config names is known, or lies in one of the `trust` packages."""
    trusted = [*trust, *filter(None, os.environ.get(TRUST_VARIABLE, "").split(","))]
    texts = list(_texts("", config))
    # The arguments of a class that the user vouches for are theirs to judge.
    vouched = any(key.endswith("class_path") and _within(text, trusted) for key, text in texts)
    for key, text in texts:
        names_class = key.endswith("class_path")
        if key in FETCHING_KEYS or (key in ("model_name", "backbone") and ":" in text):
            raise ValueError(f"{source} asks for the file {text!r}, which a checkpoint may not.")
        if (key in TEXT_KEYS and not names_class) or _within(text, trusted):
            continue
        if names_class or (DOTTED.fullmatch(text) and _is_importable(text.partition(".")[0])):
            if not _is_known(text):
                raise ValueError(
                    f"{source} would import {text}, which is no network, optimizer or part of a "
                    f"known package. If you trust it, pass --trust {text.partition('.')[0]}, or "
                    "trust=[...] in Python."
                )
        elif not vouched and (
            not HARMLESS.fullmatch(text) or text.startswith("- ") or Path(text).is_file()
        ):
            raise ValueError(
                f"{source} has {key}={text[:60]!r}, which could hide a further config."
            )


def _texts(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value.strip()
    elif isinstance(value, Mapping):
        for name, item in value.items():
            by_split = key in TEXT_KEYS and name in ("train", "val", "test")
            yield from _texts(
                key if by_split or key in FETCHING_KEYS else str(name).rpartition(".")[2], item
            )
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _texts(key, item)


def _within(path: str, packages: Collection[str]) -> bool:
    return bool(DOTTED.fullmatch(path)) and any(f"{path}.".startswith(f"{p}.") for p in packages)


def _is_importable(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


def _is_known(path: str) -> bool:
    if not (DOTTED.fullmatch(path) and path.startswith(KNOWN_PACKAGES)) or ".__" in path:
        return False
    try:
        target = pkgutil.resolve_name(path)
    except (AttributeError, ImportError, ValueError):
        return False
    home = f"{getattr(target, '__module__', '')}."
    if inspect.isclass(target):
        kinds = {parent.__name__ for parent in target.__mro__}
        return home.startswith(KNOWN_PACKAGES) and bool(kinds & KNOWN_KINDS)
    if home.startswith("torchvision.models."):
        return target.__name__ in sys.modules["torchvision.models"].list_models()
    return home.startswith("timm.") and target.__name__ == "create_model"
