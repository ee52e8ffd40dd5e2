"""Starting a network from the weights of one with other classes."""

from pathlib import Path

import torch
from torch import Tensor, nn

from lightning_tricks.core.head import resized_heads
from lightning_tricks.core.names import plain_name
from lightning_tricks.deploy.darknet_files import read_darknet_weights
from lightning_tricks.layers import CPConv2d
from lightning_tricks.layers.yolo_head import CLASSES
from lightning_tricks.networks import Darknet
from lightning_tricks.storage.weight_files import (
    TORCH_SUFFIXES,
    put_weights,
    read_weights,
    require_fit,
)


def start_from(network: Darknet, path: Path, backbone_only: bool = False) -> str:
    """Load Darknet weights or one of our checkpoints, and return what was loaded in words.

    With another number of classes, the heads keep their box and objectness filters.
    """
    if not path.is_file():
        raise FileNotFoundError(f"There is no weights file {path}.")
    own = network.state_dict()
    if path.suffix in TORCH_SUFFIXES:
        _require_same_names(saved := _network_weights(path), own, path)
    else:
        saved = read_darknet_weights(network, path, backbone_only, any_classes=True)

    classes = network.num_classes
    for index, head in zip(network.output_blocks, network.heads, strict=True):
        for name in f"layers.{index}.conv.weight", f"layers.{index}.conv.bias":
            if name in saved and saved[name].shape[1:] == own[name].shape[1:]:
                classes = len(saved[name]) // len(head.mask) - CLASSES
                if classes != network.num_classes and len(saved[name]) % len(head.mask) == 0:
                    saved[name] = _with_new_classes(saved[name], own[name], len(head.mask))
    _load(network, saved, path)

    loaded, total = (sum(t.ndim == 4 for t in state.values()) for state in (saved, own))
    message = f"Loaded {loaded} of {total} convolutions from {path}."
    if classes != network.num_classes:
        message += (
            f" It has {classes} classes, so the filters for these {network.num_classes} are new;"
            " those for boxes and objectness are kept."
        )
    return message


def _with_new_classes(saved: Tensor, fresh: Tensor, anchors: int) -> Tensor:
    merged = fresh.unflatten(0, (anchors, -1)).clone()
    merged[:, :CLASSES] = saved.unflatten(0, (anchors, -1))[:, :CLASSES]
    return merged.flatten(0, 1)


def start_classifier_from(network: nn.Module, path: Path) -> str:
    """Load one of our checkpoints or a state dict, and return what was loaded in words.

    A head of another size stays as it is, and a `CPConv2d` is fitted to a dense kernel.
    """
    saved = _network_weights(path)
    message = f"Loaded {path}."
    for name, layer in network.named_modules():
        if isinstance(layer, CPConv2d) and f"{name}.weight" in saved:
            layer.approximate(saved.pop(f"{name}.weight"), saved.pop(f"{name}.bias", None))
            saved |= layer.state_dict(prefix=f"{name}.")
            if len(layer) > 1:
                message += f" Decomposed {name}."
    _require_same_names(saved, network.state_dict(), path)
    for head in resized_heads(network, saved):
        for name in network.get_submodule(head).state_dict(prefix=f"{head}." if head else ""):
            del saved[name]
        message += f" It has other classes, so {head} is new."
    _load(network, saved, path)
    return message


def start_gan_from(generator: nn.Module, discriminator: nn.Module, path: Path) -> str:
    """Load one of our GANs or an exported generator, and return what was loaded in words.

    With another number of classes, each new class starts like a typical old one.
    """
    saved = {plain_name(name): tensor for name, tensor in read_weights(path).items()}
    message = f"Loaded {path}."
    networks = nn.ModuleDict({"generator": generator})
    if any(name.startswith("discriminator.") for name in saved):
        networks["discriminator"] = discriminator
        saved = {name: saved[name] for name in saved if name.partition(".")[0] in networks}
    else:
        saved = {f"generator.{name}": tensor for name, tensor in saved.items()}
        message += " It holds no discriminator, so that is new."
    _require_same_names(saved, networks.state_dict(), path)
    tables = {
        name: layer
        for name, layer in networks.named_modules()
        if isinstance(layer, nn.Embedding) and _has_other_rows(saved[f"{name}.weight"], layer)
    }
    for name, table in tables.items():
        spread, mean = torch.std_mean(saved[f"{name}.weight"], 0, correction=0)
        saved |= table.state_dict(prefix=f"{name}.")
        saved[f"{name}.weight"] = mean + spread * torch.randn(table.weight.shape)
    _load(networks, saved, path)
    return message + (" It has other classes, so their embeddings are new." if tables else "")


def _has_other_rows(saved: Tensor, table: nn.Embedding) -> bool:
    return saved.shape[1:] == table.weight.shape[1:] and len(saved) != table.num_embeddings


def _network_weights(path: Path) -> dict[str, Tensor]:
    """Return the weights of the network alone, if a file holds those of its task."""
    saved = {plain_name(name): tensor for name, tensor in read_weights(path).items()}
    inner = {k.removeprefix("network."): v for k, v in saved.items() if k.startswith("network.")}
    return inner or saved


def _require_same_names(saved: dict[str, Tensor], own: dict[str, Tensor], path: Path) -> None:
    try:
        require_fit(dict.fromkeys(own), dict.fromkeys(saved), path)
    except ValueError as error:
        raise ValueError(f"{error} Give the recipe and the network's flags of its run.") from None


def _load(network: nn.Module, saved: dict[str, Tensor], path: Path) -> None:
    require_fit(network.state_dict(), saved, path, strict=False)
    put_weights(network, saved)
