"""Filling in what a config's data and networks decide for each other."""

from pathlib import Path
from typing import Any

from lightning_tricks.storage.checkpoints import Config
from lightning_tricks.storage.files import read_text

PART_ARGUMENTS = "network", "generator", "discriminator", "preprocess"
#: What a recipe puts where the user must give a value, as in OmegaConf.
MISSING = "???"
CLASSIFIER = "lightning_tricks.tasks.Classifier"
CLASSIFIER_AT_HOME = "lightning_tricks.tasks.classifier.Classifier"


def parts_of(config: Config) -> dict[str, Config]:
    """Return the descriptions of the model's networks, by their argument."""
    arguments = config["model"].get("init_args", {})
    found = {name: arguments.get(name) for name in PART_ARGUMENTS}
    return {
        name: part
        for name, part in found.items()
        if isinstance(part, dict) and "class_path" in part
    }


def is_ours(description: Config) -> bool:
    return description["class_path"].startswith("lightning_tricks.")


def is_timm_model(description: Config) -> bool:
    path = description["class_path"]
    return path.startswith("timm.") and path.endswith(".create_model")


def link_data(config: Config) -> None:
    """Give one of our DataModules what the networks and the seed decide, and absolute folders."""
    if not is_ours(config["data"]):
        return
    arguments = config["data"].setdefault("init_args", {})
    if arguments.get("root") == MISSING:
        raise ValueError("This recipe has no data of its own. Name your folder, with --data.root.")
    parts = parts_of(config)
    for name in "root", "test_root":
        given = arguments.get(name)
        if (
            given
            and isinstance(given, str | Path)
            and (folder := Path(given).expanduser()).is_dir()
        ):
            arguments[name] = str(folder.absolute())
    if "label_column" in arguments:
        _anchor_label_files(arguments)
    if arguments.get("train_fraction", 1) < 1 and arguments.get("subset_seed") is None:
        arguments["subset_seed"] = int(config.get("seed_everything") or 0)
    # torchvision's networks take only RGB.
    rgb_only = any(part["class_path"].startswith("torchvision.") for part in parts.values())
    if rgb_only and arguments.get("channels", 3) is None:
        arguments["channels"] = 3
    if "generator" in parts:
        _link_generator(arguments, parts)


def _anchor_label_files(arguments: dict[str, Any]) -> None:
    """Make paths absolute that start here and not at the root, so that the run opens elsewhere."""
    root = Path(str(arguments.get("root"))).expanduser()

    def anchored(path: Any) -> Any:
        if isinstance(path, dict):
            return {split: anchored(each) for split, each in path.items()}
        starts_here = path and Path(path).exists() and not (root / path).exists()
        return str(Path(path).absolute()) if starts_here else path

    for name in arguments.keys() & {"labels", "images", "names"}:
        arguments[name] = anchored(arguments[name])


def link_task(config: Config, data: Any) -> None:
    """Let a recipe for one label an image serve data with several."""
    is_plain = config["model"]["class_path"] in (CLASSIFIER, CLASSIFIER_AT_HOME)
    if is_plain and getattr(data, "multi_label", False):
        config["model"]["class_path"] = "lightning_tricks.tasks.MultiLabelClassifier"


def _link_generator(data: dict[str, Any], parts: dict[str, Config]) -> None:
    if "allow_unlabelled" in data:
        data["allow_unlabelled"] = True
    if side := parts["generator"].get("init_args", {}).get("resolution"):
        if data.get("image_size", side) is None:
            data["image_size"] = side
        if "resolution" in (critic := parts.get("discriminator", {}).get("init_args", {})):
            critic["resolution"] = side


def link_networks(config: Config, decided: dict[str, Any]) -> None:
    """Set each of the data's `network_arguments` in the networks that take it."""
    for part in parts_of(config).values():
        if is_timm_model(part):
            sizes = {"num_classes": "num_classes", "in_chans": "in_channels"}
            given = {theirs: decided[ours] for theirs, ours in sizes.items() if ours in decided}
            part["dict_kwargs"] = part.get("dict_kwargs", {}) | given
        arguments = part.get("init_args", {})
        for name, value in decided.items():
            for key in _names_in(part, name):
                if key in arguments:
                    arguments[key] = value


def size_torchvision_heads(config: Config, decided: dict[str, Any]) -> None:
    """Give the class count to those of torchvision's builders that take it only in `**kwargs`."""
    for part in parts_of(config).values():
        arguments = part.get("init_args", {})
        is_builder = part["class_path"].startswith("torchvision.models.") and "weights" in arguments
        # With its weights, a builder insists on their classes.
        if (
            is_builder
            and not arguments["weights"]
            and "num_classes" in decided.keys() - arguments.keys()
        ):
            part.setdefault("dict_kwargs", {})["num_classes"] = decided["num_classes"]


def _names_in(part: Config, name: str) -> list[str]:
    if name != "in_channels":
        return [name]
    # In another's network, `channels` may well be a width.
    return [name, "channels" if is_ours(part) else "in_chans"]


def inline_cfg_files(config: Config) -> None:
    """Put the text of a Darknet `.cfg` in place of its path, so that the config is enough alone."""
    for part in filter(is_ours, parts_of(config).values()):
        cfg = part.get("init_args", {}).get("cfg")
        if isinstance(cfg, str) and "\n" not in cfg:
            part["init_args"]["cfg"] = read_text(cfg)
