"""AdaNet, also known as ConvNet-AIG (Veit and Belongie, arXiv 1711.11503)."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from lightning_tricks.layers.branches import ConvShape
from lightning_tricks.layers.gating import Gate, GatedBlock, Inference, find_gates
from lightning_tricks.layers.parts import Conv
from lightning_tricks.networks.resnet import PostActivation
from lightning_tricks.networks.skeleton import (
    BRANCHES,
    STAGE_DEPTHS,
    BlockPlan,
    Branch,
    ResidualNetwork,
    Stem,
    plan_resnet,
    stem_pool,
    stem_shape,
)
from lightning_tricks.networks.timm_resnet import BlockParts, is_timm_name, timm_resnet
from lightning_tricks.networks.timm_weights import pretrained_weights

IMAGENET_LAYOUTS: dict[int, tuple[Sequence[int], Branch]] = {
    18: ((2, 2, 2, 2), "basic"),
    34: ((3, 4, 6, 3), "basic"),
    **{depth: (STAGE_DEPTHS[depth], "bottleneck") for depth in (50, 101, 152)},
}


class AdaNet(ResidualNetwork):
    """A ResNet in which a small gate decides, for each image, whether each block runs.

    >>> sum(p.numel() for p in AdaNet(depth=110).parameters())
    1766630

    Args:
        depth: 18, 34, 50, 101 or 152 for an ImageNet network. For a CIFAR one, any other 6n + 2,
            such as 110, or the number of blocks in each stage.
        num_classes: Number of logits.
        in_channels: Channels of the images.
        width: Factor on the channels of all stages, for a wide network.
        stem: Another stem than the depth's own.
        gate_width: Hidden units of each gate.
        temperature: Of the Gumbel-softmax. It shapes the gradient, not the decisions.
        inference: In evaluation mode, compare each gate with its threshold, sample it as training
            does, or run every block.
        pretrained: Download the backbone's weights, or read them from a file with a timm or
            torchvision state dict. Without a backbone, the file must fit `depth`, `width` and
            `stem`. A timm name here is the same as in `backbone`.
        conv: Makes a convolution from the arguments of `nn.Conv2d`.
        backbone: One of timm's ResNets, such as `resnet50.a1_in1k`, whose layers take the place
            of those that `depth`, `width` and `stem` describe.
    """

    #: Only with a backbone. It is a buffer, so that a resumed run knows how it started.
    is_pretrained: Tensor

    def __init__(
        self,
        depth: int | Sequence[int] = 110,
        num_classes: int = 10,
        in_channels: int = 3,
        width: float = 1.0,
        stem: Stem | None = None,
        gate_width: int = 16,
        temperature: float = 1.0,
        inference: Inference = "deterministic",
        pretrained: bool | str | None = True,
        conv: Conv = nn.Conv2d,
        backbone: str | None = None,
    ) -> None:
        if min(temperature, width, gate_width) <= 0:
            raise ValueError("temperature, width and gate_width must be positive")
        start = starting_point(backbone, pretrained)
        backbone = start["backbone"]
        weights = start["pretrained"]
        if backbone:
            if type(ConvShape(1, 1, 1).build(conv)) is not nn.Conv2d:
                raise ValueError(f"{backbone} brings its own convolutions, so leave out conv.")
            stem_layers, blocks, classifier = timm_resnet(backbone, weights, in_channels)
            features = classifier.in_features
            gated = [_gated(block, gate_width, temperature) for block in blocks]
        else:
            depths, branch, usual_stem, stem_width = _layout(depth)
            first_width = BRANCHES[branch][1] if usual_stem == "imagenet" else stem_width
            widths = [round(width * first_width * 2**stage) for stage in range(len(depths))]
            plans = plan_resnet(stem_width, depths, widths, None, branch, stochastic_depth=0)
            build = PostActivation(conv, nn.BatchNorm2d, partial(nn.ReLU, inplace=True))
            stem = stem or usual_stem
            stem_layers = build.stem(stem_shape(stem, in_channels, stem_width)) + stem_pool(stem)
            features = widths[-1]
            gated = [_gated(_planned(build, plan), gate_width, temperature) for plan in plans]
        super().__init__(stem_layers, gated, [], features, num_classes, dropout=0.0)
        self.inference = inference
        if backbone:
            self.register_buffer("is_pretrained", torch.tensor(bool(weights)))
            if weights and classifier.out_features == num_classes:
                self.head.get_submodule("classifier").load_state_dict(classifier.state_dict())
        elif weights:
            self.load_resnet(pretrained_weights(weights))
        # A checkpoint brings its own weights.
        self.init_args.update(backbone=backbone, pretrained=None)

    @property
    def inference(self) -> Inference:
        return next(iter(find_gates(self).values())).inference

    @inference.setter
    def inference(self, mode: Inference) -> None:
        if mode not in get_args(Inference):
            raise ValueError(f"inference must be one of {get_args(Inference)}, not {mode!r}")
        for gate in find_gates(self).values():
            gate.inference = mode

    def load_resnet(self, state_dict: Mapping[str, Tensor]) -> None:
        """Take the weights of a timm or torchvision ResNet of the same depth.

        The gates stay as they are, and so does the classifier if the class count differs.
        """
        blocks = list(dict.fromkeys(re.findall(r"layer\d+\.\d+(?=\.)", " ".join(state_dict))))
        blocks.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
        layers = {"conv1": "stem.0", "bn1": "stem.1", "fc": "head.classifier"}
        for index, block in enumerate(blocks):
            for step in range(3):
                layers[f"{block}.conv{step + 1}"] = f"blocks.{index}.branch.{3 * step}"
                layers[f"{block}.bn{step + 1}"] = f"blocks.{index}.branch.{3 * step + 1}"
                layers[f"{block}.downsample.{step}"] = f"blocks.{index}.projection.{step}"
        theirs = {}
        for key, tensor in state_dict.items():
            layer, _, name = key.rpartition(".")
            theirs[f"{layers.get(layer, layer)}.{name}"] = tensor

        ours = self.state_dict()
        optional = re.compile(r"\.gate\.|^head\.|num_batches_tracked")
        if ours["stem.0.weight"].shape[1] == 1 and "stem.0.weight" in theirs:
            theirs["stem.0.weight"] = theirs["stem.0.weight"].sum(1, keepdim=True)
        fitting = {
            key for key in ours.keys() & theirs.keys() if ours[key].shape == theirs[key].shape
        }
        if odd := [
            key for key in {**ours, **theirs} if key not in fitting and not optional.search(key)
        ]:
            raise ValueError(
                f"These are not the weights of a plain ResNet of this size: see {odd[0]}."
            )
        self.load_state_dict({key: theirs[key] for key in fitting}, strict=False)


def starting_point(backbone: str | None, pretrained: bool | str | None) -> dict[str, Any]:
    """Return these two arguments of `AdaNet` as a config must store them.

    A checkpoint opens with `pretrained` switched off, so that cannot name the architecture.

    >>> starting_point(None, "resnet18.a1_in1k")
    {'backbone': 'resnet18.a1_in1k', 'pretrained': True}
    >>> starting_point(None, True)
    {'backbone': None, 'pretrained': False}
    """
    if is_timm_name(pretrained):
        if backbone not in (None, pretrained):
            raise ValueError(f"backbone names {backbone}, but pretrained {pretrained}. Give one.")
        return {"backbone": pretrained, "pretrained": True}
    if not isinstance(pretrained, str):
        pretrained = bool(backbone and pretrained)
    return {"backbone": backbone, "pretrained": pretrained}


def _planned(build: PostActivation, plan: BlockPlan) -> BlockParts:
    block = build.block(plan)
    return BlockParts(plan.convs[0].in_channels, block.branch, block.projection)


def _gated(block: BlockParts, gate_width: int, temperature: float) -> GatedBlock:
    gate = Gate(block.in_channels, gate_width, temperature)
    return GatedBlock(block.branch, block.projection, gate)


def _layout(depth: int | Sequence[int]) -> tuple[Sequence[int], Branch, Stem, int]:
    """Return the blocks in each stage, the branch, the stem and the stem's width."""
    if not isinstance(depth, int):
        return depth, "basic", "small", 16
    if depth in IMAGENET_LAYOUTS:
        return *IMAGENET_LAYOUTS[depth], "imagenet", 64
    if depth < 8 or depth % 6 != 2:
        raise ValueError(f"depth must be one of {list(IMAGENET_LAYOUTS)} or 6n + 2, not {depth}")
    return [depth // 6] * 3, "basic", "small", 16
