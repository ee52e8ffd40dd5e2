"""Filling in what a config's pretrained network decides: its input, and the length of the run."""

from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from lightning_tricks.data.amounts import fine_tuning_epochs
from lightning_tricks.data.image_format import read_format
from lightning_tricks.networks.adanet import starting_point
from lightning_tricks.runs.linking import is_ours, is_timm_model, parts_of
from lightning_tricks.runs.tracking import as_list
from lightning_tricks.storage.checkpoints import Checkpoint, Config
from lightning_tricks.storage.paths import as_path
from lightning_tricks.storage.run_folder import RunFolder
from lightning_tricks.storage.torch_files import read_torch_file
from lightning_tricks.storage.weight_files import TORCH_SUFFIXES, read_weights

#: What `YOLOv3(backbone="auto")` starts from when no weights are given.
DETECTOR_BACKBONE = "resnet18.a1_in1k"
# DINOv2 states 518 pixels, and its authors classify at 224, for a seventh of the work.
LARGEST_OWN_SIDE = 512
USUAL_SIDE = 224


def settle_start(config: Config) -> None:
    """Write out what one of our tasks starts from: its `weights`, a timm model or nothing."""
    if not is_ours(config["model"]):
        return
    task = config["model"].get("init_args", {})
    weights = task.get("weights")
    if isinstance(weights, str) and as_path(weights).is_dir():
        weights = str(RunFolder(as_path(weights)).default_checkpoint())
        task["weights"] = weights
    network = parts_of(config).get("network")
    if network and is_ours(network):
        _choose_backbone(network, weights)
    elif network and is_timm_model(network) and weights:
        # The download would be overwritten.
        network["init_args"]["pretrained"] = False
    if network and not (weights or _starts_pretrained(config)):
        _give_random_weights_the_full_rate(config, network)


def _give_random_weights_the_full_rate(config: Config, network: Config) -> None:
    task = config["model"]["init_args"]
    if task.get("backbone_lr_factor") == "auto":
        task["backbone_lr_factor"] = 1.0
    # Another network may have loaded weights of its own.
    for callback in _probing_callbacks(config) if is_timm_model(network) else ():
        arguments = callback.setdefault("init_args", {})
        arguments["lr_factor"] = arguments.get("lr_factor") or 1.0


def _probing_callbacks(config: Config) -> list[Config]:
    callbacks = as_list(config["trainer"].get("callbacks"))
    return [each for each in callbacks if each["class_path"].endswith(".LinearProbeFineTuning")]


def _choose_backbone(network: Config, weights: str | None) -> None:
    arguments = network.get("init_args", {})
    if network["class_path"].endswith(".AdaNet"):
        arguments |= starting_point(arguments.get("backbone"), arguments.get("pretrained", True))
    if arguments.get("backbone") != "auto":
        return
    if weights:
        arguments["backbone"] = _backbone_in(weights)
        arguments["pretrained"] = False
        return
    arguments["backbone"] = DETECTOR_BACKBONE
    if arguments.get("pretrained", True):
        rank_zero_info(
            f"The detector starts from timm's {DETECTOR_BACKBONE}. --model.network.backbone names "
            "another or, with null, none; --model.weights starts from Darknet's weights."
        )


def _backbone_in(weights: str) -> str | None:
    """Return the backbone of the network that a file was saved from."""
    path = Path(weights).expanduser()
    if path.suffix not in TORCH_SUFFIXES or not as_path(path).is_file():
        return None
    if not any("backbone" in name.split(".") for name in read_weights(path)):
        return None
    network = Checkpoint.read(path).arguments("model").get("network") or {}
    name = network.get("init_args", {}).get("backbone")
    # A file may not send us to a folder or a hub of its choosing.
    if not isinstance(name, str) or ":" in name:
        raise ValueError(f"{path} holds a backbone. Name that, with --model.network.backbone.")
    return name


def link_pretrained_input(config: Config) -> None:
    """Give `ImageData` the size, channels and statistics of the weights, where it has none."""
    data = config["data"].get("init_args", {})
    if not (is_ours(config["data"]) and "mean" in data and _starts_pretrained(config)):
        return
    found = _input_of_earlier_run(config) or _published_input(config)
    if not found:
        return
    transforms = str([data.get("train_transforms"), data.get("eval_transforms")])
    channels = 1 if "Grayscale" in transforms else data.get("channels") or found["channels"]
    if channels != found["channels"]:
        del found["channels"]
        for name in "mean", "std":
            found[name] = [sum(found[name]) / len(found[name])]
    if "Normalize" in transforms:
        del found["mean"], found["std"]
    taken = {name: value for name, value in found.items() if data.get(name) is None}
    data |= taken
    if taken:
        shown = ", ".join(f"{name} {value}" for name, value in taken.items())
        rank_zero_info(f"For the pretrained weights, the data takes {shown}.")


def _input_of_earlier_run(config: Config) -> dict[str, Any]:
    weights = config["model"]["init_args"].get("weights")
    if not (isinstance(weights, str) and weights.endswith(".ckpt") and as_path(weights).is_file()):
        return {}
    state = read_torch_file(as_path(weights))[0].get("ImageData")
    if not isinstance(state, dict):
        return {}
    stored = read_format(state)
    found = {name: stored[name] for name in ("channels", "mean", "std")}
    return {"image_size": list(stored["size"])} | found if stored["size"] else found


def _published_input(config: Config) -> dict[str, Any]:
    stated = _timm_input(config)
    if not stated:
        return {}
    channels, height, width = stated["input_size"]
    size = height if height == width else [height, width]
    if max(height, width) > LARGEST_OWN_SIDE and stated.get("fixed_input_size"):
        size = USUAL_SIDE
    statistics = {name: list(stated[name]) for name in ("mean", "std")}
    return {"image_size": size, "channels": channels} | statistics


def link_image_size(config: Config, data: Any) -> None:
    """Build a timm model of one fixed size, such as a ViT, for the size that the data has."""
    network = parts_of(config).get("network")
    if not (network and is_timm_model(network) and hasattr(data, "input_size")):
        return
    stated = _timm_input(config)
    size = list(data.input_size)
    if stated.get("fixed_input_size") and size != list(stated["input_size"][1:]):
        network.setdefault("dict_kwargs", {}).setdefault("img_size", size)


def link_length(config: Config, data: Any) -> None:
    """Give a pretrained classifier's run that has no length one that suits the data."""
    trainer = config["trainer"]
    has_length = trainer.get("max_epochs") is not None or trainer.get("max_steps", -1) != -1
    if has_length or not (hasattr(data, "input_size") and _is_probed_or_pretrained(config)):
        return
    images = len(data.listed("train"))
    trainer["max_epochs"] = fine_tuning_epochs(images)
    rank_zero_info(
        f"{images:,} training images get {trainer['max_epochs']} epochs. "
        "--trainer.max_epochs sets another length."
    )


def _is_probed_or_pretrained(config: Config) -> bool:
    return bool(_probing_callbacks(config)) or _starts_pretrained(config)


def _starts_pretrained(config: Config) -> bool:
    network = parts_of(config).get("network", {})
    arguments = network.get("init_args", {})
    if network and is_timm_model(network):
        files = arguments.get("checkpoint_path"), config["model"]["init_args"].get("weights")
        return bool(arguments.get("pretrained") or any(files))
    return bool(arguments.get("backbone") and arguments.get("pretrained"))


def _timm_input(config: Config) -> dict[str, Any]:
    """Return timm's `pretrained_cfg` of the network, or nothing if building it will say why not."""
    from timm.models import get_pretrained_cfg, is_model, parse_model_name
    from timm.models._hub import load_model_config_from_hf, load_model_config_from_path

    network = parts_of(config)["network"]
    arguments = network["init_args"]
    name = arguments["model_name"] if is_timm_model(network) else arguments["backbone"]
    if not (is_timm_model(network) or is_ours(network)):
        return {}
    source, name = parse_model_name(name)
    if source:
        load = load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
        stated = load(name)[0]
    elif is_model(name) and (known := get_pretrained_cfg(name)):
        stated = known.to_dict()
    else:
        return {}
    return stated | (arguments.get("pretrained_cfg_overlay") or {})
