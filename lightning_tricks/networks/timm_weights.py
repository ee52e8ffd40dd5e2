"""Weights that timm publishes, and how those of its normaliser-free networks become ours."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from lightning_tricks.layers import NFBlock, SqueezeExcite, StandardizedConv2d, activation_gain
from lightning_tricks.layers.standardized_conv import standardize_weight
from lightning_tricks.networks.skeleton import ResidualNetwork
from lightning_tricks.storage.weight_files import read_weights

# timm has sampled gains, which every convolution applies, and adds ε to a filter's variance.
GAINS = {nn.ReLU: 1.7139588594436646, nn.SiLU: 1.7881293296813965}
EPSILON = 1e-5
ALPHA = 0.2


def pretrained_weights(source: str) -> Mapping[str, Tensor]:
    """Return the state dict in a file, or that of one of timm's pretrained models."""
    if Path(source).expanduser().is_file():
        return read_weights(Path(source).expanduser())
    import timm  # It takes seconds to import.

    if ":" not in source and not timm.is_model(source):
        raise ValueError(f"pretrained is {source!r}, which is neither a file nor a model of timm.")
    return timm.create_model(source, pretrained=True).state_dict()


@torch.no_grad()
def load_normalizer_free(
    network: ResidualNetwork, theirs: Mapping[str, Tensor], activation: type[nn.Module]
) -> None:
    """Make a network compute what timm's does. A classifier of another size stays as it is.

    Args:
        network: An `NFResNet` or `NFRegNet` with the parts of timm's.
        theirs: The state dict of timm's.
        activation: The one that timm's has.
    """
    _require_parts(network, activation)
    layers = dict(_by_their_names(network, theirs))
    _require_same_layers(layers, theirs)
    ours = activation_gain(activation)
    for name, layer in layers.items():
        weight = theirs[f"{name}.weight"].to(layer.weight)
        if isinstance(layer, StandardizedConv2d):
            # Within a block, ours already applies its own gain of the activation.
            factor = GAINS[activation] / (ours if name.startswith("stages.") else 1)
            _load_convolution(layer, weight, theirs[f"{name}.gain"].to(weight) * factor)
        else:
            layer.weight.copy_(weight.flatten(1))
        layer.bias.copy_(theirs[f"{name}.bias"])  # type: ignore[union-attr]
    for block in network.blocks:
        block.get_parameter("skip_gain").fill_(1)
    classifier = network.head.get_submodule("classifier")
    head = theirs.get("head.fc.weight")
    if head is not None and head.shape == classifier.weight.shape:
        classifier.load_state_dict({"weight": head / ours, "bias": theirs["head.fc.bias"]})


def _load_convolution(conv: StandardizedConv2d, weight: Tensor, gain: Tensor) -> None:
    """Keep the raw filters, and choose the gains with which they act as timm's do."""
    variance, mean = torch.var_mean(weight, (1, 2, 3), correction=0, keepdim=True)
    wanted = gain * (weight - mean) * ((variance + EPSILON) * weight[0].numel()).rsqrt()
    if conv.weight.shape[1] == 1 < weight.shape[1]:
        weight = weight.sum(1, keepdim=True)
        wanted = wanted.sum(1, keepdim=True)
    conv.weight.copy_(weight)
    unit = standardize_weight(weight, torch.ones_like(conv.gain)).flatten(1)
    along = (wanted.flatten(1) * unit).sum(1)
    conv.gain.copy_(along / unit.square().sum(1).clamp(min=1e-20))


def _require_parts(network: ResidualNetwork, activation: type[nn.Module]) -> None:
    """Refuse the differences that no shape shows."""
    for block in network.blocks:
        if type(block) is not NFBlock or block.alpha != ALPHA or type(block.pre) is not activation:
            raise ValueError(
                f"timm's weights are for NFBlock, with alpha={ALPHA} and {activation.__name__}."
            )
        if isinstance(block.projection, nn.Conv2d) and max(block.projection.stride) > 1:
            raise ValueError("timm's weights are for shortcuts with downsample='average'.")


def _by_their_names(
    network: ResidualNetwork, theirs: Mapping[str, Tensor]
) -> Iterator[tuple[str, nn.Conv2d | nn.Linear]]:
    found = re.findall(r"stages\.(\d+)\.(\d+)\.conv1\.weight", " ".join(theirs))
    blocks = sorted((int(stage), int(index)) for stage, index in found)
    if len(blocks) != len(network.blocks):
        raise ValueError(
            f"These weights have {len(blocks)} of timm's normaliser-free blocks, and the network "
            f"has {len(network.blocks)}."
        )
    yield from zip(["stem.conv"], _convolutions(network.stem), strict=False)
    for (stage, index), block in zip(blocks, network.blocks, strict=True):
        prefix = f"stages.{stage}.{index}"
        assert isinstance(block, NFBlock)
        for number, conv in enumerate(_convolutions(block.branch), 1):
            yield f"{prefix}.conv{number}", conv
        for conv in _convolutions(block.projection or nn.Identity()):
            yield f"{prefix}.downsample.conv", conv
        parts = list(block.branch.children())
        for part in parts:
            if isinstance(part, SqueezeExcite):
                place = "attn_last" if part is parts[-1] else "attn"
                yield f"{prefix}.{place}.fc1", part.squeeze
                yield f"{prefix}.{place}.fc2", part.excite
    yield from zip(["final_conv"], _convolutions(network.neck), strict=False)


def _convolutions(module: nn.Module) -> list[StandardizedConv2d]:
    return [layer for layer in module.modules() if isinstance(layer, StandardizedConv2d)]


def _require_same_layers(
    layers: Mapping[str, nn.Conv2d | nn.Linear], theirs: Mapping[str, Tensor]
) -> None:
    there = {key.rpartition(".")[0] for key in theirs} - {"head.fc"}
    for name in sorted(there ^ layers.keys()):
        place = "the weights" if name in there else "the network"
        raise ValueError(f"timm's weights do not fit: only {place} has {name}.")
    for name, layer in layers.items():
        own = list(layer.weight.shape)
        saved = list(theirs[f"{name}.weight"].shape)[: len(own)]
        if name == "stem.conv" and own[1] == 1:
            saved[1] = 1
        if own != saved:
            raise ValueError(f"timm's weights do not fit: {name} is {saved} there and {own} here.")
