"""Taking one of timm's ResNets apart into a stem, branches and shortcuts."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from lightning_tricks.storage.weight_files import read_weights, require_fit

# The layers of each part, in the order in which timm runs them.
STEM = "conv1", "bn1", "act1", "maxpool"
BASIC = "conv1", "bn1", "drop_block", "act1", "aa", "conv2", "bn2", "se", "drop_path"
BOTTLENECK = (
    *("conv1", "bn1", "act1"),
    *("conv2", "bn2", "drop_block", "act2", "aa"),
    *("conv3", "bn3", "se", "drop_path"),
)


class BlockParts(NamedTuple):
    """What a block adds up before its last ReLU."""

    in_channels: int
    branch: nn.Module
    projection: nn.Module | None


class ResNetParts(NamedTuple):
    stem: list[nn.Module]
    blocks: list[BlockParts]
    classifier: nn.Linear


def is_timm_name(source: object) -> bool:
    """Tell whether this names one of timm's models, and no file."""
    if not isinstance(source, str) or Path(source).expanduser().is_file():
        return False
    import timm  # It takes seconds to import.

    return timm.is_model(source)


def timm_resnet(name: str, pretrained: bool | str, in_channels: int) -> ResNetParts:
    """Return timm's own layers, with random weights, the published ones or those in a file."""
    import timm

    if not timm.is_model(name):
        resnets = timm.list_models(module="resnet")
        similar = ", ".join(get_close_matches(name.partition(".")[0], resnets, 3, cutoff=0))
        raise ValueError(f"timm has no model {name!r}. Its nearest ResNets are {similar}.")
    # A refusal should cost no download.
    if not timm.models.is_model_in_modules(name, ["resnet"]):
        raise _refusal(name, "it is not of timm's ResNet family")
    try:
        model: Any = timm.create_model(name, pretrained=pretrained is True, in_chans=in_channels)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"Cannot load {name!r} from timm: {error}") from error
    if isinstance(pretrained, str):
        _load_file(model, Path(pretrained).expanduser(), in_channels)
    stages = model.layer1, model.layer2, model.layer3, model.layer4
    blocks = [_block_parts(block, name) for stage in stages for block in stage]
    return ResNetParts(_layers(model, STEM), blocks, model.fc)


def _block_parts(block: Any, name: str) -> BlockParts:
    from timm.models.resnet import BasicBlock, Bottleneck

    if type(block) is BasicBlock:
        layers = _layers(block, BASIC)
        last = block.act2
    elif type(block) is Bottleneck:
        layers = _layers(block, BOTTLENECK)
        last = block.act3
    else:
        raise _refusal(name, f"its blocks are of the class {type(block).__name__}")
    # A skipped block hands its input on, which only a second ReLU leaves as it is.
    if type(last) is not nn.ReLU:
        raise _refusal(name, f"its blocks end in {type(last).__name__}, and not in ReLU")
    return BlockParts(block.conv1.in_channels, nn.Sequential(*layers), block.downsample)


def _layers(module: nn.Module, names: Iterable[str]) -> list[nn.Module]:
    found = [getattr(module, name) for name in names]
    return [layer for layer in found if layer is not None and type(layer) is not nn.Identity]


def _load_file(model: Any, path: Path, in_channels: int) -> None:
    from timm.models import adapt_input_conv

    weights = dict(read_weights(path))
    first = f"{model.pretrained_cfg['first_conv']}.weight"
    if first in weights and weights[first].shape[1] == 3 != in_channels:
        weights[first] = adapt_input_conv(in_channels, weights[first])
    # The file may have any number of classes, or no classifier.
    if "fc.weight" in weights:
        model.reset_classifier(len(weights["fc.weight"]))
    else:
        weights |= model.fc.state_dict(prefix="fc.")
    for key, value in model.state_dict().items():
        if key.endswith("num_batches_tracked"):
            weights.setdefault(key, value)
    require_fit(model.state_dict(), weights, path)
    model.load_state_dict(weights)


def _refusal(name: str, reason: str) -> ValueError:
    return ValueError(
        f"{name} cannot be gated: {reason}. Choose one such as resnet18, resnet50d, "
        "resnext50_32x4d, wide_resnet50_2 or seresnet50."
    )
