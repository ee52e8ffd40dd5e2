"""Building a model and its data from a config. The data decides the network's size."""

from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser

from lightning_tricks.data import DetectionData, ImageData
from lightning_tricks.networks import Darknet
from lightning_tricks.runs.checkpoints import TRAINING_ONLY, saved_config
from lightning_tricks.storage.trust import require_trusted
from lightning_tricks.tasks.task import Task

NETWORK_ARGUMENTS = ("network", "generator", "discriminator")
CHANNEL_ARGUMENTS = ("in_channels", "in_chans", "channels")
SHAPE_KEYS = [f"model.init_args.{part}.init_args.image_shape" for part in ("network", "preprocess")]


class DataCache:
    """Keeps the last of our DataModules for the next run that asks for the same."""

    key: str | None = None
    data: Any = None


def build_model_and_data(
    parser: ArgumentParser,
    config: Namespace,
    checkpoint: dict[str, Any] | None = None,
    cache: DataCache | None = None,
) -> tuple[LightningModule, LightningDataModule | None]:
    """Build the `model` and `data` of a parsed config, and write back what the data decided.

    With a checkpoint, the data takes its format from there and the model must fit its weights.
    """
    found = {name: config.get(f"model.init_args.{name}") for name in NETWORK_ARGUMENTS}
    networks = {name: value for name, value in found.items() if isinstance(value, Namespace)}
    for network in networks.values():
        if checkpoint and (pretrained := network.get("init_args.pretrained")):
            # The checkpoint replaces those weights, so do not fetch them.
            network.init_args.pretrained = False if pretrained is True else None
    if checkpoint and _is_ours(config.model) and config.get("model.init_args.weights"):
        config.model.init_args.weights = None
    data = None
    if config.get("data"):
        arguments = config.data.get("init_args", Namespace())
        _link_data_to_networks(arguments, networks)
        data = _data(parser, config, cache or DataCache())
        if isinstance(data, ImageData | DetectionData):
            for name in ("root", "test_root"):
                if arguments.get(name) and (folder := Path(arguments[name]).expanduser()).is_dir():
                    arguments[name] = str(folder.absolute())
            if checkpoint and (state := checkpoint.get(type(data).__qualname__)):
                data.load_state_dict(state)
            for network in networks.values():
                _link_network_to_data(network, data)
            for key in filter(config.get, SHAPE_KEYS):
                if isinstance(data, ImageData) and data.format.size:
                    config[key] = [data.format.channels, *data.format.size]

    model = _build(parser, config, "model")
    for name, network in networks.items():
        if isinstance(built := getattr(model, name, None), Darknet) and "cfg" in built.init_args:
            # The checkpoint must do without that file.
            network.init_args.cfg = built.init_args["cfg"]
    if isinstance(model, Task):
        described = yaml.safe_load(parser.dump(config, skip_validation=True))
        model.adopt_arguments(described["model"].get("init_args", {}))
        if checkpoint:
            _check_weights_fit(model, checkpoint)
    return model, data


def rebuild(
    checkpoint: dict[str, Any], path: Path, root: str | None = None
) -> tuple[LightningModule, LightningDataModule | None]:
    """Build the model and data that a checkpoint describes. Its weights are left to the caller."""
    config, unsaved = saved_config(checkpoint)
    needed = [key for key in unsaved if not key.endswith(TRAINING_ONLY)]
    if needed or "model" not in config:
        lost = needed[0] if needed else "its arguments"
        raise ValueError(f"{path} could not store {lost}, so its model cannot be rebuilt.")
    config = {key: config[key] for key in ("model", "data") if key in config}
    require_trusted(config, str(path))
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True)
    parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)
    parsed = parser.parse_object(config)
    if root is not None and parsed.get("data"):
        parsed.data.init_args.root = root
    return build_model_and_data(parser, parsed, checkpoint)


def _data(parser: ArgumentParser, config: Namespace, cache: DataCache) -> Any:
    arguments = config.data.get("init_args", Namespace())
    if (
        _is_ours(config.data)
        and arguments.get("train_fraction", 1) < 1
        and arguments.subset_seed is None
    ):
        arguments.subset_seed = int(config.get("seed_everything") or 0)
    if not _is_ours(config.data) or cache.key != repr(config.data):
        # Free the old images before the new ones come.
        cache.key = cache.data = None
        cache.data, cache.key = _build(parser, config, "data"), repr(config.data)
    return cache.data


def _is_ours(section: Namespace) -> bool:
    return section.class_path.startswith("lightning_tricks.")


def _link_data_to_networks(arguments: Namespace, networks: dict[str, Namespace]) -> None:
    # torchvision's networks take only RGB.
    rgb_only = any(network.class_path.startswith("torchvision.") for network in networks.values())
    if rgb_only and arguments.get("channels", 3) is None:
        arguments.channels = 3
    if "generator" not in networks:
        return
    if "allow_unlabelled" in arguments:
        arguments.allow_unlabelled = True
    if side := networks["generator"].get("init_args.resolution"):
        if arguments.get("image_size", side) is None:
            arguments.image_size = side
        if "init_args.resolution" in networks.get("discriminator", ()):
            networks["discriminator"].init_args.resolution = side


def _build(parser: ArgumentParser, config: Namespace, section: str) -> Any:
    try:
        return parser.instantiate_classes(Namespace({section: config[section]}))[section]
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"Cannot build the {section}: {error}") from error


def _link_network_to_data(network: Namespace, data: ImageData | DetectionData) -> None:
    classes = len(data.class_names)
    channels = data.format.channels if isinstance(data, ImageData) else data.channels
    if network.class_path.startswith("timm.") and network.class_path.endswith(".create_model"):
        extra = network.get("dict_kwargs") or {}
        network["dict_kwargs"] = extra | {"num_classes": classes, "in_chans": channels}
    values = {"num_classes": classes} | dict.fromkeys(CHANNEL_ARGUMENTS, channels)
    for name, value in values.items():
        if name in network.get("init_args", ()):
            network.init_args[name] = value


def _check_weights_fit(model: LightningModule, checkpoint: dict[str, Any]) -> None:
    wanted, saved = (
        {name: tuple(getattr(tensor, "shape", ())) for name, tensor in state.items()}
        for state in (model.state_dict(), checkpoint["state_dict"])
    )
    for name in [*wanted, *saved]:
        if wanted.get(name) != saved.get(name):
            raise ValueError(
                f"The checkpoint does not fit this model: {name} is {saved.get(name, 'absent')} "
                f"there and {wanted.get(name, 'absent')} here. Leave out the flags that change it."
            )
